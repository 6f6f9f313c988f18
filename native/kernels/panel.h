// The walk along a tile's stretches, which is the same for every coding.
#pragma once

#include "kernels/kernels.h"
#include "kernels/scales.h"

namespace tokenmill::TOKENMILL_ISA {

// A walk along the stretch takes one or two vectors of rows from each tile, with a sum for each.
template <class Matrix, int kTokens>
void multiply_group(const Stretch& stretch, const void* prepared, bool is_first, float* products) {
  constexpr int kVectors = Matrix::vectors_a_walk(kTokens);
  for (int row = 0; row < kTileRows; row += kVectors * kLanes) {
    const auto at = [&](int token, int sum) {
      return products + token * kPanelRows + sum / kVectors * kTileRows + row +
             sum % kVectors * kLanes;
    };
    F32 sums[kTokens][2 * kVectors];
    TOKENMILL_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      for (int sum = 0; sum < 2 * kVectors; ++sum)
        sums[t][sum] = is_first ? F32{} : load<F32>(at(t, sum));
    }
    Matrix::template multiply_lanes<kTokens>(stretch, row, prepared, sums);
    TOKENMILL_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      for (int sum = 0; sum < 2 * kVectors; ++sum) store(at(t, sum), sums[t][sum]);
    }
  }
}

// A stretch is expanded once, and stays in the first-level cache for all the groups.
template <class Matrix>
void multiply(const TileLayout& tile, const uint8_t* first_tile, const uint8_t* second_tile,
              const TokenGroups& groups, float* products) {
  Stretch stretch;
  for (int index = 0; index < tile.stretches; ++index) {
    open_stretch<Matrix>(tile, first_tile, second_tile, index, stretch);
    for (int group = 0; group < groups.count; ++group) {
      const int first = groups.starts[group];
      const int tokens = groups.starts[group + 1] - first;
      const uint8_t* prepared = groups.prepared + first * groups.token_bytes +
                                index * tokens * (kStretchBlocks * Matrix::kPreparedBlockBytes);
      float* sums = products + (first - groups.starts[0]) * kPanelRows;
      with_constant<Matrix::kGroupTokens>(tokens, [&](auto count) {
        multiply_group<Matrix, count.value>(stretch, prepared, index == 0, sums);
      });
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
