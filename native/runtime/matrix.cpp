#include "runtime/matrix.h"

#include <algorithm>
#include <bit>

#include "runtime/operands.h"
#include "runtime/require.h"

namespace tokenmill {
namespace {

int bits_of(FieldType type) {
  // In the order of FieldType.
  constexpr int kBits[] = {32, 16, 16, 8, 4, 6, 8, 6, 8, 4, 8};
  return kBits[static_cast<int>(type)];
}

Field checked_field(FieldRole role, FieldType type, int group, int step) {
  require(step > 0, "floats of 16 or 32 bits have no scales");
  require(group > 0 && group <= kLargestSide && group % step == 0, "a group of ", group,
          " inputs is not a multiple of ", step);
  const bool is_super = role == kSuperscale || role == kSuperoffset;
  constexpr uint32_t kTypes[] = {types_of(kSuperscale), types_of(kScale), types_of(kSuperoffset),
                                 types_of(kOffset), types_of(kZero)};
  const bool is_known = kTypes[role] >> static_cast<int>(type) & 1;
  require(!is_super || (is_known && group == kStretchColumns),
          "a superscale is a float or a half float for ", kStretchColumns, " inputs");
  require(is_known, "an offset or a zero point cannot have this type");
  return {type, group, kStretchColumns % group != 0 && group % kStretchColumns != 0};
}

// Whether each step has a sub-scale, as ScaleExpander::expand_integers reads them: unsigned beside
// offsets of the same kind, or else signed or odd.
bool has_subscales(const MatrixFormat& format, int step) {
  using enum FieldType;
  const auto& fields = format.fields;
  if (!fields.contains(kSuperscale) || !fields.contains(kScale) || fields.contains(kZero))
    return false;
  const auto [type, group] = fields.at(kScale);
  if (group != step) return false;
  if (fields.contains(kOffset))
    return (type == u4 || type == u6) && fields.at(kOffset) == fields.at(kScale);
  // The kernel for 4 bits counts from zero, which is right only beside offsets.
  return format.coding != Coding::u4 && (type == i6 || type == i8 || type == odd4);
}

const MatrixKernels& kernels_for(const Kernels& kernels, const MatrixFormat& format) {
  const MatrixKernels& plain = kernels.matrix[static_cast<int>(format.coding)];
  const auto found = std::ranges::find(kSubscaledCodings, format.coding);
  if (found == std::end(kSubscaledCodings) || !has_subscales(format, plain.step)) return plain;
  return kernels.matrix[kCodings + (found - kSubscaledCodings)];
}

void set_levels(const MatrixFormat& format, TileLayout& layout) {
  require(format.levels && format.levels->size() == 16, "these codes need 16 levels");
  for (int code = 0; code < 16; ++code) {
    const int level = (*format.levels)[code];
    require(format.coding != Coding::small_levels || (level >= -16 && level < 16), "the level ",
            level, " is not small");
    layout.levels[code] = level + 128;
  }
}

void set_compact_codes(const MatrixFormat& format, TileLayout& layout) {
  require(format.coding >= Coding::levels, "only levels can have a codebook or top bits");
  layout.is_compact = true;
  layout.has_top_bits = format.has_top_bits;
  if (format.entry_group == 0) return;
  require(format.entry_group == 4 || format.entry_group == 8, "an entry has 4 or 8 inputs");
  const size_t entries = format.codebook.size();
  require(std::has_single_bit(entries) && entries > 1 && entries <= 1 << 16,
          "a codebook cannot have ", entries, " entries");
  layout.entry_group = format.entry_group;
  layout.entry_bits = std::countr_zero(entries);
  layout.codebook = format.codebook.data();
}

int field_bytes(int values, int bits) { return ceil_div(values * bits, 16) * 2 * kTileRows; }

StretchLayout lay_out_stretch(const TileLayout& tile, int blocks, int block_bytes) {
  StretchLayout stretch{};
  stretch.blocks = blocks;
  for (int role = 0; role < kFieldRoles; ++role) {
    const Field& field = tile.fields[role];
    stretch.field_starts[role] = stretch.codes_start;
    if (field.group == 0) continue;
    const int values = ceil_div(blocks * kBlockColumns, field.group) + field.crosses_stretches;
    stretch.codes_start += field_bytes(values, bits_of(field.type));
  }
  stretch.entries_start = stretch.codes_start;
  if (tile.entry_group) {
    stretch.codes_start += field_bytes(blocks * kBlockColumns / tile.entry_group, tile.entry_bits);
  }
  if (tile.is_compact) block_bytes = tile.has_top_bits ? kBlockColumns * kTileRows / 8 : 0;
  stretch.bytes = stretch.codes_start + blocks * block_bytes;
  return stretch;
}

}  // namespace

PackedMatrix::PackedMatrix(const Device& device, const MatrixFormat& format, int rows, int columns,
                           const uint8_t* data, size_t bytes)
    : kernels(kernels_for(device.kernels, format)),
      has_integer_codes(format.coding > Coding::e5m2),
      rows(rows),
      data(data) {
  require(std::min(rows, columns) > 0 && rows <= 2 * kLargestSide && columns <= kLargestSide,
          "a matrix cannot be ", rows, " x ", columns);
  require(kernels.step == 0 || format.fields.contains(kScale), "these codes need scales");
  layout.columns = columns;
  layout.stretches = ceil_div(columns, kStretchColumns);
  for (const auto& [role, field] : format.fields) {
    layout.fields[role] = checked_field(role, field.first, field.second, kernels.step);
  }
  require(kernels.step > 0 || format.factor == 1, "floats of 16 or 32 bits have no factor");
  layout.factor = format.factor;
  if (format.coding >= Coding::levels) set_levels(format, layout);
  if (format.has_top_bits || format.entry_group) set_compact_codes(format, layout);

  const int last_blocks = blocks() - (layout.stretches - 1) * kStretchBlocks;
  layout.whole = lay_out_stretch(layout, kStretchBlocks, kernels.block_bytes);
  layout.last = lay_out_stretch(layout, last_blocks, kernels.block_bytes);
  layout.bytes = size_t(layout.stretches - 1) * layout.whole.bytes + layout.last.bytes;
  const size_t expected = 2 * panels() * layout.bytes;
  require(bytes >= expected, "a packed ", rows, " x ", columns, " matrix takes ", expected,
          " bytes, but only ", bytes, " are there");
}

}  // namespace tokenmill
