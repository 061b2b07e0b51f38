// Every block size and crossover of the CPU backend. Register tiles are in simd/.
#pragma once

#include "common/problem.h"

namespace ctrlfast::cpu {

// A product keeps this many rows of its right factor in L1, and this many of its left in L2.
constexpr Index kProductDepth = 128, kProductRows = 256;

// The Gram of a term's rows keeps about this much of them in L1.
constexpr Index kRowGramBytes = 16 << 10;

// A result of this size has left L2 by the time that a product comes back to it.
constexpr Index kPrefetchElements = 1 << 18;

// An input of this size comes from memory. Products then fetch its next rows as they go.
constexpr double kColdBytes = 4 << 20;

// A term's rows are copied in panels of about this size, so that a panel stays in L2.
constexpr Index kPanelBytes = 512 << 10;
constexpr Index kShortestPanel = 256;

// Passes over whole rows take about this many numbers at a time, which then stay in L1.
constexpr Index kBlockElements = 4096;

// Such a pass takes a multiple of this many rows, so that their norms fill a vector. It takes fewer
// only where these would outgrow a panel.
constexpr Index kBlockRows = 16;

// A float sum of squares is accurate up to this many columns. Longer rows are summed in double.
constexpr Index kLongestFloatNorm = 1 << 16;

// Folding the projection into an operator multiplies the inverse's rounding by 1/α.
constexpr double kLeastFoldedAlpha = 1;

// Packed rows up to this wide are read where they lie.
constexpr std::size_t kWidestInPlaceBytes = 256;

// A float Gram takes this many blocks of kSumBlock products before it is emptied into a double one.
constexpr Index kBlocksPerFlush = 32;

// From this order on, the sweep gathers kWidePanel pivots per update instead of one vector's worth.
constexpr Index kWidePanelOrder = 192, kWidePanel = 64;

// Unlabelled batches this long, of terms with at most this order and size, get one term in each
// lane.
constexpr Index kLaneBatch = 8, kLaneOrder = 16, kLaneElements = 1024;

// The decoder loop keeps an inverse per class, and inverts in lanes, up to these sizes.
constexpr Index kSmallClassRows = 32, kSmallClassWidth = 64;

// Soft classes are solved in the span of their rows if these are this many times fewer than
// columns.
constexpr Index kSpanAspect = 2;

// A class shares its Gram with other terms from this many rows on, and d at least. Below that, the
// padding of a kept Gram would outgrow its rows.
constexpr Index kShortestLongClass = 16;

// The least work, in floating-point operations, that is worth handing to another thread.
constexpr double kWorkPerThread = 4e6;

// What a term costs however small it is, in the same unit.
constexpr double kWorkPerTerm = 3e4;

// What a pass over memory costs for each number, in the same unit.
constexpr double kWorkPerElement = 20;

// Work between two looks at whether a job must stop, in the same unit.
constexpr double kWorkPerLook = 1e7;

// This much work is first tried on a sample of its rows, to spare a float attempt that must fail.
// The sample may cost this share of it.
constexpr double kSampledWork = 2e7, kSampleShare = 0.02;
constexpr Index kShortestSample = 8, kSampledClasses = 3;

// A thread is started only while this much address space is free. glibc takes up to 72 MB of it.
constexpr std::size_t kThreadHeadroomBytes = 128 << 20;

// Outputs and scratch of this size ask for huge pages.
constexpr std::size_t kHugePagesFromBytes = 4 << 20;

// Scratch that a thread keeps between calls.
constexpr std::size_t kKeptScratchBytes = 32 << 20;

}  // namespace ctrlfast::cpu
