// The walk along a tile's stretches, which is the same for every coding.
#pragma once

#include "kernels/kernels.h"
#include "kernels/scales.h"

namespace tokenmill::TOKENMILL_ISA {

// A walk along the stretch takes one or two vectors of rows from each tile, with a sum for each.
// This calls body(token, sum, place), where `place` is the sum's first row, from the walk's.
template <int kTokens, int kSums, class Body>
TOKENMILL_INLINE void for_each_sum(Body body) {
  constexpr int kVectors = kSums / 2;
  TOKENMILL_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    TOKENMILL_UNROLL
    for (int sum = 0; sum < kSums; ++sum) {
      body(t, sum, sum / kVectors * kTileRows + sum % kVectors * kLanes);
    }
  }
}

template <class Matrix, int kTokens>
__attribute__((noinline, flatten)) void multiply_group(Stretch& stretch, const void* prepared,
                                                       float* products) {
  constexpr int kVectors = Matrix::vectors_a_walk(kTokens);
  _Pragma("GCC unroll 1") for (int row = 0; row < kTileRows; row += kVectors * kLanes) {
    Matrix::template multiply_lanes<kTokens, 2 * kVectors>(stretch, row, prepared, products);
  }
}

// Multiplies an open stretch with every group, each of kFewestTokens to kMostTokens.
template <class Matrix, int kFewestTokens, int kMostTokens>
TOKENMILL_INLINE void multiply_groups(Stretch& stretch, int index, const TokenGroups& groups,
                                      float* products) {
  for (int group = 0; group < groups.count; ++group) {
    const int first = groups.starts[group];
    const int tokens = groups.starts[group + 1] - first;
    const uint8_t* prepared = groups.prepared + first * groups.token_bytes +
                              index * tokens * (kStretchBlocks * Matrix::kPreparedBlockBytes);
    float* sums = products + (first - groups.starts[0]) * kPanelRows;
    constexpr int kSkipped = kFewestTokens - 1;
    with_constant<kMostTokens - kSkipped>(tokens - kSkipped, [&](auto count) {
      multiply_group<Matrix, kSkipped + count.value>(stretch, prepared, sums);
    });
  }
}

// A stretch is expanded once, and stays in the first-level cache for all the groups.
template <class Matrix>
void multiply(const TileLayout& tile, const uint8_t* first_tile, const uint8_t* second_tile,
              const TokenGroups& groups, float* products) {
  const int tokens = groups.starts[groups.count] - groups.starts[0];
  __builtin_memset(products, 0, tokens * kPanelRows * sizeof(float));
  const int walks = groups.count * kTileRows / (Matrix::vectors_a_walk(tokens) * kLanes);
  const int step_bytes = tile.whole.bytes / (walks * kStretchBlocks);
  Stretch stretch;
  stretch.prefetcher = {first_tile, first_tile, second_tile - first_tile, step_bytes};
  for (int index = 0; index < tile.stretches; ++index) {
    stretch.prefetcher.goal = first_tile + size_t(index) * tile.whole.bytes + step_bytes;
    open_stretch<Matrix>(tile, first_tile, second_tile, index, stretch);
    constexpr int kPacked = Matrix::kPackedTokens, kGroup = Matrix::kGroupTokens;
    if (tokens <= kPacked) {
      constexpr int kMost = kPacked < kGroup ? kPacked : kGroup;
      multiply_groups<Matrix, 1, kMost>(stretch, index, groups, products);
    } else {
      // A lone group has all the tokens. Several are even, so each is about half full or more.
      constexpr int kHalf = (kGroup + 1) / 2, kFewest = kPacked < kHalf ? kPacked + 1 : kHalf;
      Matrix::unpack(stretch);
      multiply_groups<typename Matrix::Unpacked, kFewest, kGroup>(stretch, index, groups, products);
    }
  }
}

template <class Matrix>
void read_row(const TileLayout& tile, const uint8_t* data, int row, float* out) {
  Stretch stretch;
  for (int column = 0; column < tile.columns; ++column) {
    const int within = column % kStretchColumns;
    if (within == 0) open_stretch<Matrix>(tile, data, data, column / kStretchColumns, stretch);
    out[column] = Matrix::read_column(stretch, row / kLanes * kLanes, within)[row % kLanes];
  }
}

}  // namespace tokenmill::TOKENMILL_ISA
