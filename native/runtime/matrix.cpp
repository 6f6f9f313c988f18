#include "runtime/matrix.h"

#include <algorithm>

#include "runtime/require.h"

namespace tokenmill {
namespace {

constexpr int kLargestSide = 1 << 28;

int bits_of(FieldType type) {
  // In the order of FieldType.
  constexpr int kBits[] = {32, 16, 16, 8, 4, 6, 8, 6, 8};
  return kBits[static_cast<int>(type)];
}

Field checked_field(FieldRole role, FieldType type, int group, int step) {
  require(step > 0, "floats of 16 or 32 bits have no scales");
  require(group > 0 && group <= kLargestSide && group % step == 0, "a group of ", group,
          " inputs is not a multiple of ", step);
  const bool is_super = role == kSuperscale || role == kSuperoffset;
  require(!is_super || (type == FieldType::f16 && group == kStretchColumns),
          "a superscale is a half float for ", kStretchColumns, " inputs");
  return {type, group, kStretchColumns % group != 0 && group % kStretchColumns != 0};
}

StretchLayout lay_out_stretch(const TileLayout& tile, int blocks, int block_bytes) {
  StretchLayout stretch{};
  stretch.blocks = blocks;
  for (int role = 0; role < kFieldRoles; ++role) {
    const Field& field = tile.fields[role];
    stretch.field_starts[role] = stretch.codes_start;
    if (field.group == 0) continue;
    const int values = ceil_div(blocks * kBlockColumns, field.group) + field.crosses_stretches;
    stretch.codes_start += ceil_div(values * bits_of(field.type), 16) * 2 * kTileRows;
  }
  stretch.bytes = stretch.codes_start + blocks * block_bytes;
  return stretch;
}

}  // namespace

PackedMatrix::PackedMatrix(const Device& device, const MatrixFormat& format, int rows, int columns,
                           const uint8_t* data, size_t bytes)
    : kernels(device.kernels.matrix[static_cast<int>(format.coding)]), rows(rows), data(data) {
  require(std::min(rows, columns) > 0 && std::max(rows, columns) <= kLargestSide,
          "a matrix cannot be ", rows, " x ", columns);
  require(kernels.step == 0 || format.fields.contains(kScale), "these codes need scales");
  layout.columns = columns;
  layout.stretches = ceil_div(columns, kStretchColumns);
  for (const auto& [role, field] : format.fields) {
    layout.fields[role] = checked_field(role, field.first, field.second, kernels.step);
  }
  if (format.coding == Coding::levels) {
    require(format.levels && format.levels->size() == 16, "these codes need 16 levels");
    for (int code = 0; code < 16; ++code) layout.levels[code] = (*format.levels)[code] + 128;
  }

  const int last_blocks = blocks() - (layout.stretches - 1) * kStretchBlocks;
  layout.whole = lay_out_stretch(layout, kStretchBlocks, kernels.block_bytes);
  layout.last = lay_out_stretch(layout, last_blocks, kernels.block_bytes);
  layout.bytes = size_t(layout.stretches - 1) * layout.whole.bytes + layout.last.bytes;
  const size_t expected = 2 * panels() * layout.bytes;
  require(bytes == expected, "a packed ", rows, " x ", columns, " matrix takes ", expected,
          " bytes, not ", bytes);
}

}  // namespace tokenmill
