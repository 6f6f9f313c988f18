// Compares an instruction set's kernels with the portable ones, where Python is not at hand, as
// under an emulator. tests/conformance checks the portable ones against the reference back end.
//
// The argument names the set that the processor is expected to get.
#include <cmath>
#include <cstdio>
#include <functional>
#include <random>
#include <tuple>

#include "ops/linear.h"

namespace tokenmill {
namespace {

using Floats = std::vector<float>;
using Bytes = std::vector<uint8_t>;
using Case = std::function<Floats(Device&)>;

Floats normal(size_t count, unsigned seed) {
  std::mt19937 generator(seed);
  std::normal_distribution<float> distribution;
  Floats values(count);
  for (float& value : values) value = distribution(generator);
  return values;
}

// Gives floats of this many bytes a moderate exponent.
void tame(uint8_t* data, size_t bytes, int width) {
  for (size_t top = width - 1; top < bytes; top += width) data[top] = (data[top] & 0x81) | 0x3c;
}

Floats product(Device& device, Coding coding, int tokens) {
  constexpr int kRows = 50, kColumns = 320, kTiles = 4;
  const MatrixKernels& kernels = device.kernels.matrix[static_cast<int>(coding)];
  MatrixFormat format{coding, {}, std::vector<int8_t>(16)};
  for (int code = 0; code < 16; ++code) {
    (*format.levels)[code] = coding == Coding::small_levels ? 2 * code - 16 : code * code - 127;
  }
  if (kernels.step) format.fields[kScale] = {FieldType::f16, kernels.step};
  const int scale_bytes = kernels.step ? kColumns / kernels.step * 2 * kTileRows : 0;
  Bytes data(kTiles * (scale_bytes + kColumns / kBlockColumns * kernels.block_bytes));
  std::mt19937 generator(1);
  for (uint8_t& byte : data) byte = generator();

  const PackedMatrix matrix(device, format, kRows, kColumns, data.data(), data.size());
  if (coding <= Coding::e5m2)
    tame(data.data(), data.size(), kernels.block_bytes / (kBlockColumns * kTileRows));
  for (int tile = 0; tile < kTiles; ++tile) {
    uint8_t* start = data.data() + tile * matrix.layout.bytes;
    tame(start, matrix.layout.whole.codes_start, 2);
    tame(start + matrix.layout.whole.bytes, matrix.layout.last.codes_start, 2);
  }
  Floats input = normal(tokens * kColumns, 2), bias = normal(kRows, 3),
         out(tokens * kRows + kColumns);
  const Rows in_rows{input.data(), kColumns, tokens, kColumns},
      out_rows{out.data(), kRows, tokens, kRows};
  Linear{in_rows, matrix, {}, bias.data(), Activation::identity, false, {}, out_rows}.run(device,
                                                                                          tokens);
  kernels.read_row(matrix.layout, matrix.tile(1), 5, &out[tokens * kRows]);
  return out;
}

// One stretch of 4-bit codes with these fields, whose gated product is the result.
Floats scaled_product(Device& device, const MatrixFormat& format, int field_bits) {
  constexpr int kTokens = 3, kColumns = kStretchColumns;
  Bytes data(kPanelRows * (field_bits + 4 * kColumns) / 8);
  std::mt19937 generator(1);
  for (uint8_t& byte : data) byte = generator();
  const PackedMatrix matrix(device, format, kPanelRows, kColumns, data.data(), data.size());
  for (uint8_t* tile : {data.data(), data.data() + matrix.layout.bytes}) {
    tame(tile, matrix.layout.last.codes_start,
         format.fields.at(kScale).first == FieldType::e8m0 ? 1 : 2);
  }
  Floats input = normal(kTokens * kColumns, 2), out(kTokens * kTileRows);
  // The larger powers of two would overflow.
  if (format.fields.at(kScale).first == FieldType::e8m0) {
    for (float& value : input) value *= 0x1p-40f;
  }
  const Rows in_rows{input.data(), kColumns, kTokens, kColumns};
  const Rows out_rows{out.data(), kTileRows, kTokens, kTileRows};
  Linear{in_rows, matrix, {}, nullptr, Activation::identity, true, {}, out_rows}.run(device,
                                                                                     kTokens);
  return out;
}

// Codes from a codebook of entries of `entry_bits`, from top bits, or from both.
Floats compact_product(Device& device, int entry_group, int entry_bits, bool has_top_bits) {
  constexpr int kTokens = 3, kColumns = 320;
  MatrixFormat format{
      Coding::levels_by_16, {{kScale, {FieldType::odd4, 16}}}, std::vector<int8_t>()};
  if (!has_top_bits) format.fields[kScale].first = FieldType::ue4m3;
  for (int code = 0; code < 16; ++code) format.levels->push_back(code * code - 127);
  format.factor = 0.125f;
  format.has_top_bits = has_top_bits;
  format.entry_group = entry_group;
  std::mt19937 generator(1);
  format.codebook.resize(1 << entry_bits);
  for (uint32_t& word : format.codebook) {
    word = generator() & (entry_group == 4 ? 0x07070707 : 0x77777777);
  }
  Bytes data(kPanelRows * kColumns);
  for (uint8_t& byte : data) byte = generator();
  const PackedMatrix matrix(device, format, kPanelRows, kColumns, data.data(), data.size());
  Floats input = normal(kTokens * kColumns, 2), out(kTokens * kPanelRows);
  const Rows in_rows{input.data(), kColumns, kTokens, kColumns};
  const Rows out_rows{out.data(), kPanelRows, kTokens, kPanelRows};
  Linear{in_rows, matrix, {}, nullptr, Activation::identity, false, {}, out_rows}.run(device,
                                                                                      kTokens);
  return out;
}

Floats attention(Device& device, CacheFormat format, bool has_records) {
  constexpr int kHead = 72, kDim = padded(kHead), kTokens = 77, kQueries = 7;
  constexpr int kRecordBytes = 4 * kDim + 8, kPageBytes = kPageTokens * kRecordBytes;
  constexpr int kPartial = kDim + kPartialExtra;
  const CacheKernels& kernels = device.kernels.cache[static_cast<int>(format)];
  const Floats keys = normal(kTokens * kHead, 4), values = normal(kTokens * kHead, 5);
  Bytes cache(kSegmentPages * kPageBytes);
  const uint8_t* pages[kSegmentPages];
  for (int page = 0; page < kSegmentPages; ++page) pages[page] = &cache[page * kPageBytes];
  constexpr HeadShape kShape = {kHead, kHead, kDim, kDim, false};
  Bytes record_bytes(kSegmentTokens * kRecordBytes);
  uint8_t* records[kSegmentTokens];
  for (int t = 0; t < kSegmentTokens; ++t) records[t] = &record_bytes[t * kRecordBytes];
  for (int t = 0; t < kTokens; ++t) {
    uint8_t* page = &cache[t / kPageTokens * kPageBytes];
    if (has_records) {
      kernels.cache_record(&keys[t * kHead], &values[t * kHead], kShape, records[t]);
      kernels.gather_page(records + t / kPageTokens * kPageTokens, kShape, page);
    } else {
      kernels.cache_token(&keys[t * kHead], &values[t * kHead], kShape, t % kPageTokens, page);
    }
  }
  std::vector<AttentionRow> views;
  for (int row = 0; row < kQueries; ++row)
    views.push_back({row, 70 + row, 69 + row, 0.01f, nullptr});
  const Floats queries = normal(kQueries * kHead, 6);
  Floats partials(kQueries * kPartial), out(kQueries * kHead);
  alignas(64) float prepared[kQueries * kPartial];
  for (int row = 0; row < kQueries; ++row) {
    kernels.prepare_query(&queries[row * kHead], 0.5f, kShape, row, prepared);
  }
  kernels.attend({kQueries,
                  kDim,
                  kDim,
                  prepared,
                  views.data(),
                  pages,
                  5.0f,
                  0,
                  {pages, 3, kPageBytes},
                  partials.data()});
  device.kernels.merge_partial(&partials[kPartial], kDim, partials.data());
  for (int row = 0; row < kQueries; ++row) {
    kernels.finish(&partials[row * kPartial], kShape, &out[row * kHead]);
  }
  return out;
}

// Caches keys, reads them again, and multiplies them.
Floats block_keys(Device& device, CacheFormat format) {
  constexpr int kKeys = 11, kSize = 40, kDim = padded(kSize), kColumns = 32;
  const CacheKernels& cache = device.kernels.cache[static_cast<int>(format)];
  const Floats given = normal(kKeys * kSize, 10), queries = normal(kSize * kColumns, 11);
  Floats keys(kKeys * kDim), scores(kKeys * kColumns);
  Bytes record(stored_bytes(format, kDim));
  constexpr HeadShape kShape = {kSize, kSize, kDim, kDim, true};
  for (int key = 0; key < kKeys; ++key) {
    cache.cache_record(&given[key * kSize], nullptr, kShape, record.data());
    cache.read_key(record.data(), kShape, &keys[key * kDim]);
  }
  device.kernels.add_small_product(
      {kKeys, kSize, kColumns, keys.data(), kDim, 1, queries.data(), scores.data()});
  return scores;
}

constexpr int kWidth = 70;

// `body` fills a row from two others.
template <class Body>
Case rowwise(Body body) {
  return [=](Device& device) {
    Floats a = normal(kWidth, 7), b = normal(kWidth, 8), out(kWidth);
    body(device.kernels, a.data(), b.data(), out.data());
    return out;
  };
}

void sample(const Kernels& kernels, float* logits, float*, float* out) {
  int32_t indices[kWidth];
  const float peak = kernels.peak(logits, kWidth);
  const double sum = kernels.exponentiate(logits, kWidth, peak, 0.7f, out);
  const int count = kernels.find_at_least(logits, kWidth, peak - 1, indices);
  for (int i = 0; i < count; ++i) out[indices[i]] += sum;
}

void recur(const Kernels& kernels, float* a, float* b, float* out) {
  constexpr int kKeys = 12, kValues = 20, kDim = padded(kValues);
  Floats state = normal(kKeys * kDim, 9);
  using enum RecurrentRule;
  for (const RecurrentRule rule : {rwkv6, rwkv7, delta, mamba2}) {
    kernels.recur({rule,
                   2,
                   kKeys,
                   kValues,
                   kDim,
                   {a, 3},
                   {a + 20, 3},
                   {b + 20, 3},
                   {a + 40, 3},
                   {b + 40, 3},
                   {a + 8, 3},
                   b,
                   state.data(),
                   state.data(),
                   {out, kValues}});
  }
}

std::vector<std::pair<std::string, Case>> cases() {
  std::vector<std::pair<std::string, Case>> all;
  for (int coding = 0; coding < kCodings; ++coding) {
    for (int tokens : {1, 2, 3, 4, 5, 6, 7, 8, 37}) {
      const std::string name =
          "coding " + std::to_string(coding) + " for " + std::to_string(tokens);
      all.emplace_back(name,
                       [=](Device& device) { return product(device, Coding(coding), tokens); });
    }
  }
  using enum FieldType;
  const std::pair<decltype(MatrixFormat::fields), int> scalings[] = {
      {{{kSuperscale, {f16, 256}},
        {kScale, {u6, 32}},
        {kSuperoffset, {f16, 256}},
        {kOffset, {u6, 32}}},
       128},
      {{{kSuperscale, {f16, 256}}, {kScale, {i8, 32}}}, 80},
      {{{kScale, {bf16, 128}}, {kZero, {u4, 128}}}, 48},
      {{{kScale, {e8m0, 32}}}, 64},
  };
  for (const auto& scaling : scalings) {
    all.emplace_back("fields of " + std::to_string(scaling.second) + " bits", [=](Device& device) {
      return scaled_product(device, {Coding::u4, scaling.first, {}}, scaling.second);
    });
  }
  for (const auto& kind : {std::tuple{4, 9, true}, {8, 8, true}, {8, 13, false}, {0, 0, true}}) {
    const auto [group, bits, has_top_bits] = kind;
    all.emplace_back("entries of " + std::to_string(bits) + " bits",
                     std::bind(compact_product, std::placeholders::_1, group, bits, has_top_bits));
  }
  for (CacheFormat format :
       {CacheFormat::f16, CacheFormat::q16, CacheFormat::q8, CacheFormat::q4}) {
    all.emplace_back("block keys", [=](Device& device) { return block_keys(device, format); });
    for (bool has_records : {false, true}) {
      if (format == CacheFormat::q4 && !has_records) continue;
      all.emplace_back(format == CacheFormat::f16 ? "attention" : "integer attention",
                       [=](Device& device) { return attention(device, format, has_records); });
    }
  }
  for (int function = 0; function <= static_cast<int>(Activation::softplus); ++function) {
    all.emplace_back("activation " + std::to_string(function),
                     rowwise([=](auto& k, auto a, auto b, auto out) {
                       k.gate(Activation(function), a, b, kWidth, out);
                     }));
  }
  for (bool flag : {false, true}) {
    all.emplace_back("norm", rowwise([=](auto& k, auto a, auto b, auto out) {
                       k.norm(a, b, b, kWidth, 1e-5f, flag, out);
                     }));
    all.emplace_back("sums", rowwise([=](auto& k, auto a, auto b, auto out) {
                       k.combine(Combination::subtract, a, b, flag, kWidth, out);
                       k.add_product(a, b, flag, kWidth, out);
                     }));
    all.emplace_back("rope", rowwise([=](auto& k, auto a, auto b, auto out) {
                       k.rope(a, b, kWidth, flag, out);
                     }));
  }
  all.emplace_back("taps", rowwise([](auto& k, auto a, auto b, auto out) {
                     const float* rows[] = {a, b, a};
                     k.add_taps(a, rows, {b, 0}, 3, kWidth, out);
                   }));
  all.emplace_back("sampling", rowwise(sample));
  all.emplace_back("recurrence", rowwise(recur));
  return all;
}

double relative_error(const Floats& actual, const Floats& expected) {
  double error = 0, norm = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    error += std::pow(double(actual[i]) - expected[i], 2);
    norm += std::pow(double(expected[i]), 2);
  }
  return std::sqrt(error / norm);
}

int compare(const std::string& expected_set) {
  const std::string best = supported_instruction_sets().back();
  if (best != expected_set) {
    std::printf("The processor got %s, not %s.\n", best.c_str(), expected_set.c_str());
    return 1;
  }
  Device portable("portable", 1), tested(best, 2);
  int failures = 0;
  for (const auto& [name, run] : cases()) {
    // A last bit of a softmax weight may round it to the next integer.
    const double tolerance = name == "integer attention" ? 2e-4 : 1e-5;
    if (const double error = relative_error(run(tested), run(portable)); !(error < tolerance)) {
      std::printf("%s: the relative error is %g\n", name.c_str(), error);
      ++failures;
    }
  }
  std::printf("%s: %d of %zu cases failed.\n", best.c_str(), failures, cases().size());
  return failures > 0;
}

}  // namespace
}  // namespace tokenmill

int main(int count, char** arguments) { return tokenmill::compare(count == 2 ? arguments[1] : ""); }
