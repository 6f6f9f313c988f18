// Views of memory that Python owns.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/kernels.h"
#include "runtime/device.h"

namespace tokenmill {

// Activations: a row for each token. An absent operand has no data.
struct Rows {
  float* data = nullptr;
  ptrdiff_t stride = 0;
  int capacity = 0;
  int width = 0;

  float* operator[](int row) const { return data + row * stride; }
};

struct PackedMatrix {
  WeightFormat format;
  int rows;
  int columns;
  const uint8_t* data;
  size_t bytes;

  int blocks() const { return ceil_div(columns, kBlockColumns); }
  int panels() const { return ceil_div(rows, kPanelRows); }
  const MatrixKernels& kernels(const Device& device) const {
    return device.kernels.matrix[static_cast<int>(format)];
  }
  size_t tile_bytes(const Device& device) const {
    return size_t(blocks()) * kernels(device).block_bytes;
  }
};

// One layer's part of every cache page.
struct CacheLayer {
  uint16_t* data;
  ptrdiff_t page_stride;
  int pages;
  size_t width;
};

}  // namespace tokenmill
