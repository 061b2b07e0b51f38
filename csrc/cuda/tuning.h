// Every crossover and tile size of the CUDA backend.
#pragma once

#include "common/precision.h"

namespace ctrlfast::cuda {

constexpr int kWarp = 32;
constexpr int kBlock = 256;

// Height × Width threads that hold a matrix of at most Order rows and columns in registers.
template <int Height, int Width, int Order>
struct Shape {
  static constexpr int kHeight = Height, kWidth = Width, kOrder = Order;
  static constexpr int kThreads = Height * Width;
  static constexpr int kRows = Order / Height, kCols = Order / Width, kRatio = Height / Width;
};

using Warp16 = Shape<8, 4, 16>;
using Warp32 = Shape<8, 4, 32>;
using Pair64 = Shape<8, 8, 64>;
using Block32 = Shape<16, 16, 32>;
using Block64 = Shape<16, 16, 64>;
using Block128 = Shape<16, 16, 128>;
using Block192 = Shape<16, 16, 192>;

// A term gets one warp, rather than a block, once there are this many terms per multiprocessor.
constexpr int kCrowdedTerms = 4;

// Fused kernel. One block may always take a term whose order² × length is at most kFusedWork. It
// takes a longer one only where the batch alone occupies half of the multiprocessors.
constexpr Index kFusedWork = 64 * 64 * 384;
constexpr Index kFusedLength = kSumBlock * kSumBlock;
constexpr int kChunkBytes = 256;          // of each row, staged at a time
constexpr int kHeldBytesPerThread = 384;  // a term within this stays on chip for its gradient

// Staged kernels.
using SmallTile = Block64;
using LargeTile = Block128;  // float only, where it fills the device and fits shared memory
constexpr int kSmallTileBytes = 128, kLargeTileBytes = 256;  // of each row, staged at a time
constexpr int kRegisterOrder = Block192::kOrder;             // larger orders are swept by panels
constexpr int kPanel = SmallTile::kOrder;
constexpr int kPatch = 32;  // side of the squares of elementwise passes
constexpr Index kShortestSplit = 2 * kSumBlock, kLongestSplit = kSumBlock * kSumBlock;
constexpr int kItemsPerProcessor = 2;  // what splitting a sum over blocks aims for

// Blocks per multiprocessor. A redo is usually idle, and idle blocks are not free.
constexpr int kGridBlocks = 64, kRedoGridBlocks = 4;

// Sorting by class.
constexpr Index kOneBlockSortRows = 4096;
constexpr Index kOnChipSortClasses = 512;
constexpr Index kSegmentRows = 1024, kMostSegments = 512;

// Decoder loop.
using DecoderTeam = Pair64;
constexpr int kDecoderTeams = 6;
constexpr int kDecoderRowsPerThread = 3;
using DecoderTile = Block32;

}  // namespace ctrlfast::cuda
