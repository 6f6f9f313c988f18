// Compares the kernels of every instruction set that the processor has with the portable ones,
// where Python is not at hand, as under an emulator. tests/conformance checks the portable ones
// against the reference back end.
//
// The argument names the best set that the processor is expected to get.
#include <cmath>
#include <cstdio>

#include "kernel_cases.h"
#include "runtime/require.h"

namespace tokenmill {
namespace {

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

// Both ways of storing a panel's products: a tile that is cut short, and a gated one.
Floats stored_products(Device& device) {
  constexpr int kTokens = 3, kColumns = 11, kStride = 2 * kTileRows;
  const Floats products = normal(kTokens * kPanelRows, 12), added = normal(kTokens * kStride, 13);
  Floats out(kTokens * kStride);
  device.kernels.store_tile(
      products.data(), kTokens,
      {kColumns, Activation::gelu, &added[7], added.data(), kStride, out.data(), kStride});
  device.kernels.store_gated(
      products.data(), kTokens,
      {kTileRows, Activation::silu, nullptr, nullptr, 0, &out[kTileRows], kStride});
  return out;
}

Floats searched_scales(Device& device) {
  constexpr int kGroups = 21, kSize = 32;
  const Floats values = normal(kGroups * kSize, 14), targets = {-8.5f, -8, -7.5f, 7};
  Floats importance = normal(values.size(), 15), scales(kGroups);
  for (float& value : importance) value *= value;
  device.kernels.search_scales({kGroups, kSize, values.data(), importance.data(), targets.data(),
                                int(targets.size()), -8, 7, scales.data()});
  return scales;
}

Floats summed_memory(Device& device) {
  const Floats data = normal(256, 16);
  const uint32_t sum =
      device.kernels.read_memory(reinterpret_cast<const uint8_t*>(data.data()), 1024);
  return {float(sum >> 16), float(sum & 0xffff)};
}

Cases cases(const Kernels& kernels, bool checks_batches) {
  Cases all = matrix_cases(kernels, checks_batches);
  all.emplace_back("stored products", stored_products);
  all.emplace_back("scale search", searched_scales);
  all.emplace_back("reading memory", summed_memory);
  all.emplace_back("scaled activation", rowwise([](auto& k, auto a, auto, auto out) {
                     k.activate(Activation::tanh, a, kWidth, 0.5f, 3, out);
                   }));
  all.emplace_back("clamped gate", rowwise([](auto& k, auto a, auto b, auto out) {
                     k.clamped_gate({Activation::silu, 1.5f, 1, 2}, a, b, kWidth, out);
                   }));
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

int count_failures(const std::string& set, const std::vector<Floats>& expected) {
  Device device(set, 1);
  const Cases all = cases(device.kernels, true);
  int failures = 0;
  for (size_t index = 0; index < all.size(); ++index) {
    const auto& [name, run] = all[index];
    try {
      const double error = relative_error(run(device), expected[index]);
      require(error < 1e-5, "the relative error is ", error);
    } catch (const std::invalid_argument& failure) {
      std::printf("%s, %s: %s\n", set.c_str(), name.c_str(), failure.what());
      ++failures;
    }
  }
  std::printf("%s: %d of %zu cases failed.\n", set.c_str(), failures, all.size());
  return failures;
}

int compare(const std::string& expected_set) {
  const std::vector<std::string> sets = supported_instruction_sets();
  if (sets.back() != expected_set) {
    std::printf("The processor got %s, not %s.\n", sets.back().c_str(), expected_set.c_str());
    return 1;
  }
  Device portable("portable", 1);
  std::vector<Floats> expected;
  for (const auto& [name, run] : cases(portable.kernels, false)) expected.push_back(run(portable));
  int failures = 0;
  for (size_t set = 1; set < sets.size(); ++set) failures += count_failures(sets[set], expected);
  return failures > 0;
}

}  // namespace
}  // namespace tokenmill

int main(int count, char** arguments) { return tokenmill::compare(count == 2 ? arguments[1] : ""); }
