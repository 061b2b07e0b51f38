// Every crossover and tile size of the CUDA backend.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>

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
  static constexpr bool kTensorCores = false;
};

template <class S>
struct OnTensorCores : S {
  static constexpr bool kTensorCores = true;
};

using Warp16 = Shape<8, 4, 16>;
using Warp32 = Shape<8, 4, 32>;
template <int Order>
using Pair = Shape<8, 8, Order>;
template <int Order>
using Block = Shape<16, 16, Order>;

// Calls f(S{}) with the first of these shapes that holds `order`, or else with the last.
template <class S, class... Larger>
struct Tiers {
  static constexpr int kLargestOrder = std::max({S::kOrder, Larger::kOrder...});

  // `f` is a host lambda on the host, and a device lambda on the device.
#pragma nv_exec_check_disable
  template <class F>
  __host__ __device__ __forceinline__ static void pick(Index order, F f) {
    if constexpr (sizeof...(Larger) > 0) {
      if (order > S::kOrder) return Tiers<Larger...>::pick(order, f);
    }
    f(S{});
  }
};

using WarpTiers = Tiers<Warp16, Warp32>;
using FusedTiers = Tiers<Block<48>, Block<64>, Block<96>, Block<112>, Block<128>>;
using FactorTiers = Tiers<Warp32, Block<64>, Block<128>, Block<160>>;
using RedoTiers = Tiers<Block<64>, Block<160>>;
using DecoderTiers = Tiers<Pair<24>, Pair<48>, Pair<64>>;

// Fused kernel.
constexpr Index kFusedLength = kSumBlock * kSumBlock;
constexpr int kChunkBytes = 256;  // of each row, staged at a time

// Staged kernels.
using SmallTile = Block<64>;
using LargeTile = Block<128>;  // float only, where it fills the device and fits shared memory
constexpr int kSmallTileBytes = 128, kLargeTileBytes = 256;  // of each row, staged at a time
constexpr int kRegisterOrder = FactorTiers::kLargestOrder;   // larger orders are swept by panels
constexpr int kPanel = SmallTile::kOrder;
constexpr int kPatch = 32;  // side of the squares of elementwise passes
constexpr Index kShortestSplit = 2 * kSumBlock, kLongestSplit = kSumBlock * kSumBlock;

// One block probes a term of this length, or of this many times its share of all rows. For a longer
// one, a redo on the whole device should be quicker.
constexpr Index kProbedLength = 8192, kProbedShares = 4;

constexpr Index kStripParts = 32;  // a sum of more partial Grams is shared among a block's warps

// Blocks per multiprocessor, and turns per block in each stage of a redo.
constexpr int kGridBlocks = 16, kRedoTurns = 4;

// Sorting by class.
constexpr Index kOnChipSortClasses = 512;
constexpr Index kSegmentRows = 1024, kMostSegments = 512;

// Decoder loop.
constexpr int kDecoderTeams = 6;
constexpr int kDecoderRowsPerThread = 3;
using DecoderTile = Block<32>;

// The crossovers, which each device may set at run time. Every value in range gives right results.
struct Settings {
  // A term gets one warp, rather than a block, once there are this many terms per multiprocessor.
  Index warp_terms = 4;
  // The fused kernel takes a term whose order² × length is at most `fused_work`, and a longer one
  // where the batch is this percentage of the multiprocessors.
  Index fused_work = 64 * 64 * 384, fused_batch_percent = 50;
  // A fused term of at most this many elements per thread stays on chip for its gradient.
  Index held_cells = 96;
  // Large tiles must number this percentage of the multiprocessors, and pad the order to less than
  // this percentage of what small ones do.
  Index large_tile_percent = 75, large_tile_padding_percent = 133;
  // Blocks per multiprocessor that splitting a sum aims for.
  Index split_items = 2;
  // The factor kernel sums a Gram of at most this many parts, which saves a launch.
  Index factor_parts = 8;
  // All kinds of term write gradients in one launch, to arrays that are then added, while there are
  // at most this many elements of input per multiprocessor.
  Index one_round_elements = 8192;
  // Long classes share work with the pooled term once batch × n × d² per multiprocessor is this
  // much. Below it, the launch that folds the operators costs more than it saves.
  Index sharing_work = 250000;
  // One block sorts a source of at most this many rows.
  Index one_block_sort_rows = 4096;
  // Whether the decoder loop runs in one block where it fits.
  Index resident_decoder = 1;
  // Off until a device has confirmed the layouts in mma.cuh.
  Index tensor_cores_float32 = 0, tensor_cores_float64 = 0;
};

struct SettingRange {
  using Field = Index Settings::*;
  const char* name;
  Field field;
  Index least, most;
  bool needs_tensor_cores = false;
};

// Beyond any job, and small enough to multiply by the multiprocessors.
constexpr Index kNever = Index{1} << 48;

constexpr SettingRange kSettingRanges[] = {
    {"warp_terms", &Settings::warp_terms, 0, kNever},
    {"fused_work", &Settings::fused_work, 0, kNever},
    {"fused_batch_percent", &Settings::fused_batch_percent, 0, kNever},
    {"held_cells", &Settings::held_cells, 0, 4096},
    {"large_tile_percent", &Settings::large_tile_percent, 0, kNever},
    {"large_tile_padding_percent", &Settings::large_tile_padding_percent, 100, 201},
    {"split_items", &Settings::split_items, 1, 8},
    {"factor_parts", &Settings::factor_parts, 0, 8},
    {"one_round_elements", &Settings::one_round_elements, 0, kNever},
    {"sharing_work", &Settings::sharing_work, 1, kNever},
    {"one_block_sort_rows", &Settings::one_block_sort_rows, 0, kNever},
    {"resident_decoder", &Settings::resident_decoder, 0, 1},
    {"tensor_cores_float32", &Settings::tensor_cores_float32, 0, 1, true},
    {"tensor_cores_float64", &Settings::tensor_cores_float64, 0, 1, true},
};

}  // namespace ctrlfast::cuda
