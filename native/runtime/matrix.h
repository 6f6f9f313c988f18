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
};

// Packed weights that Python owns. Creating one checks that the kernels stay within them.
struct PackedMatrix {
  PackedMatrix(const Device& device, const MatrixFormat& format, int rows, int columns,
               const uint8_t* data, size_t bytes);

  int blocks() const { return ceil_div(layout.columns, kBlockColumns); }
  int panels() const { return ceil_div(rows, kPanelRows); }
  const uint8_t* tile(int index) const { return data + index * layout.bytes; }

  const MatrixKernels& kernels;
  TileLayout layout{};
  int rows;
  const uint8_t* data;
};

}  // namespace tokenmill
