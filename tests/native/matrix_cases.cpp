// Products with random matrices of every coding and every kind of scale.
#include <cstring>

#include "kernel_cases.h"
#include "runtime/matrix.h"
#include "runtime/require.h"

namespace tokenmill {
namespace {

// A whole stretch, and then an odd number of blocks of which the last is not full.
constexpr int kColumns = kStretchColumns + 2 * kBlockColumns + 11;
// Each size of a group, and both sides of the counts at which another kernel takes over.
constexpr int kTokenCounts[] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 15, 16, 17, 24, 33, 67};
constexpr int kMostTokens = 67, kComparedTokens = 5;

// Gives floats of this many bytes a moderate exponent.
void tame(uint8_t* begin, uint8_t* end, int width) {
  for (uint8_t* top = begin + width - 1; top < end; top += width) *top = (*top & 0x81) | 0x3c;
}

void tame_stretch(const PackedMatrix& matrix, const StretchLayout& stretch, uint8_t* data) {
  for (int role = 0; role < kFieldRoles; ++role) {
    uint8_t* begin = data + stretch.field_starts[role];
    const bool is_last = role + 1 == kFieldRoles;
    uint8_t* end = data + (is_last ? stretch.entries_start : stretch.field_starts[role + 1]);
    const FieldType type = matrix.layout.fields[role].type;
    if (type <= FieldType::bf16) tame(begin, end, type == FieldType::f32 ? 4 : 2);
    for (; type == FieldType::e8m0 && begin < end; ++begin) *begin = 124 + *begin % 4;
  }
  if (matrix.has_integer_codes) return;
  tame(data + stretch.codes_start, data + stretch.bytes,
       matrix.kernels.block_bytes / (kBlockColumns * kTileRows));
}

// One panel of random weights.
class RandomPanel {
 public:
  RandomPanel(const Device& device, const MatrixFormat& format)
      : matrix_(device, format, kPanelRows, kColumns, nullptr, SIZE_MAX),
        data_(2 * matrix_.layout.bytes) {
    std::mt19937 generator(1);
    for (uint8_t& byte : data_) byte = generator();
    const TileLayout& layout = matrix_.layout;
    for (uint8_t* tile : {data_.data(), data_.data() + layout.bytes}) {
      tame_stretch(matrix_, layout.whole, tile);
      tame_stretch(matrix_, layout.last, tile + layout.whole.bytes);
    }
  }

  // Buffers have no room to spare, so that a sanitizer sees any step beyond them.
  Floats times(const float* input, int tokens) const {
    const MatrixKernels& kernels = matrix_.kernels;
    const size_t token_bytes = matrix_.token_bytes();
    // As in a later pass, the first token is not token 0.
    constexpr int kFirst = 3;
    Bytes prepared((kFirst + tokens) * token_bytes);
    const int groups = ceil_div(tokens, kernels.group_tokens);
    std::vector<int> starts = {kFirst};
    for (int group = 1; group <= groups; ++group) {
      const int first = starts.back();
      starts.push_back(kFirst + tokens * group / groups);
      kernels.prepare(input + (first - kFirst) * kColumns, kColumns, starts.back() - first,
                      kColumns, &prepared[first * token_bytes]);
    }
    Floats products(tokens * kPanelRows, 1e9f);
    kernels.multiply(matrix_.layout, data_.data(), &data_[matrix_.layout.bytes],
                     {starts.data(), groups, prepared.data(), token_bytes}, products.data());
    return products;
  }

  Floats row(int index) const {
    Floats values(kColumns);
    matrix_.kernels.read_row(matrix_.layout, data_.data(), index, values.data());
    return values;
  }

 private:
  PackedMatrix matrix_;
  Bytes data_;
};

void check_batches(const RandomPanel& panel, const Floats& input) {
  Floats alone;
  for (int token = 0; token < kMostTokens; ++token) {
    for (float product : panel.times(&input[token * kColumns], 1)) alone.push_back(product);
  }
  for (const int tokens : kTokenCounts) {
    const int first = kMostTokens - tokens;
    const Floats together = panel.times(&input[first * kColumns], tokens);
    require(!std::memcmp(together.data(), &alone[first * kPanelRows], 4 * together.size()), tokens,
            " tokens together get other bits than each alone");
  }
}

MatrixFormat format_of(Coding coding, decltype(MatrixFormat::fields) fields) {
  MatrixFormat format{coding, fields, std::vector<int8_t>(16)};
  for (int code = 0; code < 16; ++code) {
    (*format.levels)[code] = coding == Coding::small_levels ? 2 * code - 16 : code * code - 127;
  }
  return format;
}

// Codes from a codebook of entries of `entry_bits`, from top bits, or from both.
MatrixFormat compact_format(int entry_group, int entry_bits, bool has_top_bits) {
  const FieldType scale = has_top_bits ? FieldType::odd4 : FieldType::ue4m3;
  MatrixFormat format = format_of(Coding::levels_by_16, {{kScale, {scale, 16}}});
  if (entry_group == 4) format.fields[kSuperscale] = {FieldType::f16, kStretchColumns};
  format.factor = 0.125f;
  format.has_top_bits = has_top_bits;
  format.entry_group = entry_group;
  std::mt19937 generator(1);
  format.codebook.resize(1 << entry_bits);
  for (uint32_t& word : format.codebook) {
    word = generator() & (entry_group == 4 ? 0x07070707 : 0x77777777);
  }
  return format;
}

std::vector<std::pair<std::string, MatrixFormat>> formats(const Kernels& kernels) {
  using enum FieldType;
  std::vector<std::pair<std::string, MatrixFormat>> all;
  for (int coding = 0; coding < kCodings; ++coding) {
    MatrixFormat format = format_of(Coding(coding), {});
    if (const int step = kernels.matrix[coding].step) format.fields[kScale] = {f16, step};
    all.emplace_back("coding " + std::to_string(coding), format);
  }

  const auto add_subscaled = [&](const char* name, Coding coding, FieldType type) {
    const std::pair super{f16, kStretchColumns};
    const std::pair sub{type, kernels.matrix[static_cast<int>(coding)].step};
    MatrixFormat format = format_of(coding, {{kSuperscale, super}, {kScale, sub}});
    if (type == u4 || type == u6) format.fields.insert({{kSuperoffset, super}, {kOffset, sub}});
    all.emplace_back(name, format);
  };
  add_subscaled("Q2_K", Coding::u2_by_16, u4);
  add_subscaled("Q3_K", Coding::u3_by_16, i6);
  add_subscaled("Q4_K", Coding::u4, u6);
  add_subscaled("Q5_K", Coding::u5, u6);
  add_subscaled("Q6_K", Coding::u6_by_16, i8);
  add_subscaled("IQ4_XS", Coding::levels, i6);
  add_subscaled("small levels with sub-scales", Coding::small_levels, odd4);
  add_subscaled("4 bits with signed sub-scales", Coding::u4, i8);

  all.emplace_back("offsets", format_of(Coding::u5, {{kScale, {f16, 32}}, {kOffset, {f16, 32}}}));
  all.emplace_back("zeros", format_of(Coding::u4, {{kScale, {bf16, 128}}, {kZero, {u4, 128}}}));
  all.emplace_back("powers of two", format_of(Coding::small_levels, {{kScale, {e8m0, 32}}}));
  all.emplace_back("entries of 4 inputs", compact_format(4, 9, true));
  all.emplace_back("fewer entries of 4 inputs", compact_format(4, 8, true));
  all.emplace_back("more entries of 4 inputs", compact_format(4, 10, true));
  all.emplace_back("entries of 8 inputs", compact_format(8, 8, true));
  all.emplace_back("entries alone", compact_format(8, 13, false));
  all.emplace_back("top bits alone", compact_format(0, 0, true));
  return all;
}

}  // namespace

Cases matrix_cases(const Kernels& kernels, bool checks_batches) {
  static const Floats input = normal(kMostTokens * kColumns, 2);
  Cases all;
  for (const auto& [name, format] : formats(kernels)) {
    all.emplace_back("product of " + name, [=, format = format](Device& device) {
      const RandomPanel panel(device, format);
      if (checks_batches) check_batches(panel, input);
      return panel.times(input.data(), kComparedTokens);
    });
    all.emplace_back("row of " + name, [format = format](Device& device) {
      return RandomPanel(device, format).row(13);
    });
  }
  return all;
}

}  // namespace tokenmill
