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
using DecoderTiers = Tiers<Pair<24>, Pair<48>, Pair<64>>;

// A term gets one warp, rather than a block, once there are this many terms per multiprocessor.
constexpr int kCrowdedTerms = 4;

// Fused kernel. One block may always take a term whose order² × length is at most kFusedWork. It
// takes a longer one only where the batch alone occupies half of the multiprocessors.
constexpr Index kFusedWork = 64 * 64 * 384;
constexpr Index kFusedLength = kSumBlock * kSumBlock;
constexpr int kChunkBytes = 256;         // of each row, staged at a time
constexpr int kHeldCellsPerThread = 96;  // a term within this stays on chip for its gradient

// Staged kernels.
using SmallTile = Block<64>;
using LargeTile = Block<128>;  // float only, where it fills the device and fits shared memory
constexpr double kLargeTileGain = 1.33;  // the extra padding that a large tile is worth
constexpr int kSmallTileBytes = 128, kLargeTileBytes = 256;  // of each row, staged at a time
constexpr int kRegisterOrder = FactorTiers::kLargestOrder;   // larger orders are swept by panels
constexpr int kPanel = SmallTile::kOrder;
constexpr int kPatch = 32;  // side of the squares of elementwise passes
constexpr Index kShortestSplit = 2 * kSumBlock, kLongestSplit = kSumBlock * kSumBlock;
constexpr int kItemsPerProcessor = 2;  // what splitting a sum over blocks aims for

// Long classes share work with the pooled term once batch × n × d² per multiprocessor is this much.
// Below it, the launch that folds the operators costs more than it saves.
constexpr double kSharingWork = 250000;

// Blocks per multiprocessor. A redo is usually idle, and idle blocks are not free.
constexpr int kGridBlocks = 16, kRedoGridBlocks = 4;

// Sorting by class.
constexpr Index kOneBlockSortRows = 4096;
constexpr Index kOnChipSortClasses = 512;
constexpr Index kSegmentRows = 1024, kMostSegments = 512;

// Decoder loop.
constexpr int kDecoderTeams = 6;
constexpr int kDecoderRowsPerThread = 3;
using DecoderTile = Block<32>;

}  // namespace ctrlfast::cuda
