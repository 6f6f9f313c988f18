// Kernels for keys that all heads share, and that are read in any order.
#pragma once

#include "kernels/attention.h"

namespace tokenmill::TOKENMILL_ISA {

template <int kRows>
void add_product_tile(const SmallProduct& product, int first_row, int column) {
  constexpr int kVectors = kHeadPadding / kLanes;
  const auto sum_at = [&](int row, int v) {
    return product.sums + (first_row + row) * product.columns + column + v * kLanes;
  };
  F32 sums[kRows][kVectors];
  const uint8_t* vectors[kVectors];
  TOKENMILL_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    vectors[v] = reinterpret_cast<const uint8_t*>(product.right + column + v * kLanes);
    TOKENMILL_UNROLL
    for (int row = 0; row < kRows; ++row) sums[row][v] = load<F32>(sum_at(row, v));
  }
  const float* left = product.left + first_row * product.row_stride;
  for (ptrdiff_t i = 0; i < product.depth; ++i) {
    add_outer_product<Float32>(left + i * product.depth_stride, product.row_stride, vectors,
                               i * product.columns, sums);
  }
  TOKENMILL_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    TOKENMILL_UNROLL
    for (int row = 0; row < kRows; ++row) store(sum_at(row, v), sums[row][v]);
  }
}

inline void add_small_product(const SmallProduct& product) {
  // Eight sums hide the latency of the multiplications.
  constexpr int kRows = 8 * kLanes / kHeadPadding;
  for (int column = 0; column < product.columns; column += kHeadPadding) {
    int row = 0;
    for (; row + kRows <= product.rows; row += kRows) add_product_tile<kRows>(product, row, column);
    for (; row < product.rows; ++row) add_product_tile<1>(product, row, column);
  }
}

}  // namespace tokenmill::TOKENMILL_ISA
