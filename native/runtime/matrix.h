#pragma once

#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "runtime/device.h"

namespace tokenmill {

struct MatrixFormat {
  Coding coding;
  std::map<FieldRole, std::pair<FieldType, int>> fields;  // each with its group
  std::optional<std::vector<int8_t>> levels;
  float factor = 1;
  // As in TileLayout. The codebook's size is a power of two, which gives the bits of an entry.
  bool has_top_bits = false;
  int entry_group = 0;
  std::vector<uint32_t> codebook = {};
};

// A view of packed weights. Creating one checks that the kernels stay within `bytes`. A
// format with a codebook must outlive it.
struct PackedMatrix {
  PackedMatrix(const Device& device, const MatrixFormat& format, int rows, int columns,
               const uint8_t* data, size_t bytes);

  int blocks() const { return ceil_div(layout.columns, kBlockColumns); }
  int panels() const { return ceil_div(rows, kPanelRows); }
  // Bytes of one token's inputs, once `kernels.prepare` has laid them out.
  size_t token_bytes() const { return size_t(blocks()) * kernels.prepared_block_bytes; }
  const uint8_t* tile(int index) const { return data + index * layout.bytes; }

  const MatrixKernels& kernels;
  TileLayout layout{};
  bool has_integer_codes;
  int rows;
  const uint8_t* data;
};

}  // namespace tokenmill
