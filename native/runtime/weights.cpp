#include "runtime/weights.h"

#include <string>

namespace tokenmill {

void Weights::add_format(Record& record) {
  MatrixFormat& format = formats_.emplace_back();
  format.coding = record.choice<Coding>(
      "coding", {"f32", "f16", "bf16", "e4m3", "e5m2", "u2_by_16", "u3_by_16", "u3_by_8", "u4",
                 "u5", "u6_by_16", "u8", "levels", "levels_by_16", "small_levels"});
  // In the order of FieldRole.
  const std::string roles[kFieldRoles] = {"superscale", "scale", "superoffset", "offset", "zero"};
  for (int role = 0; role < kFieldRoles; ++role) {
    if (!record.has(roles[role])) continue;
    const auto type = record.choice<FieldType>(
        roles[role], {"f32", "f16", "bf16", "e8m0", "u4", "u6", "u8", "i6", "i8", "odd4", "ue4m3"});
    format.fields[FieldRole(role)] = {type, record.integer(roles[role] + "_group")};
  }
  if (record.has("levels")) {
    const std::vector<int32_t> levels = record.integers("levels", INT8_MIN, INT8_MAX);
    format.levels.emplace(levels.begin(), levels.end());
  }
  if (record.has("factor")) format.factor = record.number("factor");
  format.has_top_bits = record.has("top_bits") && record.flag("top_bits");
  if (record.has("codebook")) {
    const std::vector<int32_t> words = record.integers("codebook", INT32_MIN, INT32_MAX);
    format.codebook.assign(words.begin(), words.end());
    format.entry_group = record.integer("entry_group", 1);
  }
}

void Weights::add_order(Record& record) {
  const std::vector<int32_t>& order = orders_.emplace_back(record.integers("inputs"));
  require_within(order, 0, static_cast<int>(order.size()), "column");
}

void Weights::add_vector(Record& record) {
  const auto bytes = bytes_at(record.integer("block"), record.size("offset"));
  const size_t size = record.integer("size", 1, kLargestSide);
  require(size * sizeof(float) <= bytes.size(), "the vector ends beyond its block");
  vectors_.emplace_back(reinterpret_cast<const float*>(bytes.data()), size);
}

void Weights::add_stack(Record& record) {
  const int block = record.integer("block");
  // A table of n-gram embeddings has more rows than a value may have columns.
  const int rows = record.integer("rows", 1, 2 * kLargestSide);
  const int columns = record.integer("columns", 1, kLargestSide);
  const std::vector<int32_t> part_rows = record.integers("part_rows", 1, rows);
  const std::vector<int32_t> formats = record.integers("part_formats");
  const std::vector<int32_t> orders = record.integers("part_orders", -1);
  const std::vector<int64_t> offsets = record.wide_integers("part_offsets");
  const size_t parts = part_rows.size();
  require(parts > 0 && formats.size() == parts && orders.size() == parts && offsets.size() == parts,
          "each part needs its rows, format, order and offset");

  Stack& stack = stacks_.emplace_back();
  int first_row = 0;
  for (size_t part = 0; part < parts; ++part) {
    if (first_row == 0) stack.push_back({rows, columns, {}});
    std::span<const int32_t> order;
    if (orders[part] >= 0) {
      order = entry_of(orders_, orders[part], "order");
      require(order.size() == size_t(columns), "an order of ", order.size(), " does not fit ",
              columns, " columns");
    }
    const auto bytes = bytes_at(block, offsets[part]);
    const PackedMatrix packed(device_, entry_of(formats_, formats[part], "format"), part_rows[part],
                              columns, bytes.data(), bytes.size());
    stack.back().parts.push_back({packed, first_row, order});
    first_row += packed.rows;
    if (first_row == rows) first_row = 0;
    require(first_row < rows, "a part ends beyond its matrix");
  }
  require(first_row == 0, "the parts do not fill the last matrix");
}

const Matrix& Weights::matrix(int index) const {
  require(stack(index).size() == 1, "a stack cannot stand for a single matrix");
  return stack(index).front();
}

std::span<const uint8_t> Weights::bytes_at(int block, int64_t offset) const {
  const std::span<const uint8_t> bytes = entry_of(blocks_.bytes, block, "block");
  require_index(offset, 0, bytes.size(), "offset");
  require(reinterpret_cast<uintptr_t>(bytes.data() + offset) % sizeof(float) == 0,
          "weights must be aligned");
  return bytes.subspan(offset);
}

}  // namespace tokenmill
