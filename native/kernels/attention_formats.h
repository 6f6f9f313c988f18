// How f16, q16 and q8 round a key or a value, and where it lies in a page.
#pragma once

#include "kernels/attention_segment.h"
#include "simd/word_dot.h"

namespace tokenmill::TOKENMILL_ISA {

// Integer products are summed in 32 bits. A score is at most the product of two Euclidean norms, so
// those are bounded, with room for rounding. A weighted sum of values is at most the largest value
// times the sum of the weights. These bounds leave about the precision of a half float.
constexpr float kLargestWord = 32767, kLargestNorm = 46000, kLargestValue = 4095;
constexpr float kLargestWeightSum = (1 << 19) - kSegmentTokens;

// A head of floats, of which so many at the start serve as a value.
struct Head {
  const float* data;
  int size;
  int value_size;

  TOKENMILL_INLINE F32 lanes(int i) const { return load_up_to(data + i, size - i); }
};

TOKENMILL_INLINE Head key_head(const float* key, const HeadShape& shape) {
  return {key, shape.key_size, shape.values_in_keys ? shape.value_size : 0};
}

TOKENMILL_INLINE Head value_head(const float* value, const HeadShape& shape) {
  return {value, shape.value_size, shape.value_size};
}

// NaN if there is one.
TOKENMILL_INLINE float largest_magnitude(const float* values, int count) {
  I32 bits{};
  for (int i = 0; i < count; i += kLanes) {
    bits = max(bits, magnitude_bits(load_up_to(values + i, count - i)));
  }
  return __builtin_bit_cast(float, max_lane(bits));
}

// The factor that turns floats into multiples of `scale`. A NaN reaches results by the scale alone.
TOKENMILL_INLINE float factor_of(float scale) { return scale > 1e-35f ? 1 / scale : 0; }

// The smallest scale with which a head's words keep to the bounds above.
inline float word_scale(const Head& head, float largest_norm) {
  const float largest = largest_magnitude(head.data, head.size), factor = factor_of(largest);
  F32 squares{};
  for (int i = 0; i < head.size; i += kLanes) {
    const F32 relative = head.lanes(i) * factor;
    squares = fma(relative, relative, squares);
  }
  const float share = max(__builtin_sqrtf(sum_lanes(squares)) / largest_norm, 1 / kLargestWord);
  return max(largest_magnitude(head.data, head.value_size) / kLargestValue, largest * share);
}

// In each format, `narrow` calls put(i, lanes) with each vector of a head that is padded to `dim`,
// and returns the scale. kDepth is how many terms of a sum lie side by side in a page.
struct F16Cache : Float16 {
  static constexpr CacheFormat kFormat = CacheFormat::f16;
  static constexpr int kDepth = 1;

  static TOKENMILL_INLINE float narrow(const Head& head, int dim, auto put) {
    for (int i = 0; i < dim; i += kLanes) put(i, to_f16(head.lanes(i)));
    return 1;
  }
};

struct Q16Cache {
  static constexpr CacheFormat kFormat = CacheFormat::q16;
  static constexpr int kBytes = 2, kDepth = 2;

  static TOKENMILL_INLINE F32 widen(const uint8_t* from) {
    return to_float((I32)(load_u16(from) << 16) >> 16);
  }
  static TOKENMILL_INLINE I16 words(const uint8_t* from) { return load<I16>(from); }
  static TOKENMILL_INLINE float narrow(const Head& head, int dim, auto put) {
    const float scale = word_scale(head, kLargestNorm), factor = factor_of(scale);
    for (int i = 0; i < dim; i += kLanes) put(i, round_to_words(head.lanes(i) * factor));
    return scale;
  }
};

struct Q8Cache : Int8 {
  static constexpr CacheFormat kFormat = CacheFormat::q8;
  static constexpr int kDepth = 2;

  static TOKENMILL_INLINE I16 words(const uint8_t* from) { return load_i8_as_words(from); }
  static TOKENMILL_INLINE float narrow(const Head& head, int dim, auto put) {
    const ByteScale scale(__builtin_bit_cast(int32_t, largest_magnitude(head.data, head.size)));
    for (int i = 0; i < dim; i += kLanes) put(i, to_bytes(scale.round(head.lanes(i))));
    return scale.step;
  }
};

template <class Format>
constexpr bool kHasScales = Format::kFormat != CacheFormat::f16;

// Offsets in bytes within a head's share of a page. attention_layout.h describes it.
template <class Format>
struct PageLayout {
  int key_dim;
  int value_dim;

  TOKENMILL_INLINE int key(int slot, int i) const {
    constexpr int kDepth = Format::kDepth;
    return ((i / kDepth * kPageTokens + slot) * kDepth + i % kDepth) * Format::kBytes;
  }
  TOKENMILL_INLINE int scale(CacheHalf half, int slot) const {
    return key(0, key_dim) + (half * kPageTokens + slot) * sizeof(float);
  }
  TOKENMILL_INLINE int value(int slot, int i) const {
    const int start = kPageTokens * stored_bytes(Format::kFormat, key_dim);
    if constexpr (!kHasScales<Format>) return start + (slot * value_dim + i) * Format::kBytes;
    const int line = (i / kHeadPadding * kPageTokens + slot) / 2;
    const int element = (line * kHeadPadding + i % kHeadPadding) * 2 + slot % 2;
    return start + kPageTokens * sizeof(float) + element * Format::kBytes;
  }
};

template <class Format>
void cache_token(const float* key, const float* value, const HeadShape& shape, int slot,
                 uint8_t* page) {
  const PageLayout<Format> layout{shape.key_dim, shape.value_dim};
  // A key is a column through many lines, whose stores would each wait for memory in turn.
  for (int offset = 0; offset < layout.key(0, shape.key_dim); offset += kCacheLine) {
    __builtin_prefetch(page + offset, 1);
  }
  const float key_scale =
      Format::narrow(key_head(key, shape), shape.key_dim, [&](int i, auto lanes) {
        uint8_t* first = page + layout.key(slot, i);
        for (int lane = 0; lane < kLanes; ++lane) store(first + layout.key(0, lane), lanes[lane]);
      });
  const float value_scale =
      Format::narrow(value_head(value, shape), shape.value_dim, [&](int i, auto lanes) {
        uint8_t* first = page + layout.value(slot, i);
        for (int lane = 0; lane < kLanes; ++lane) {
          store(first + lane * Format::kDepth * Format::kBytes, lanes[lane]);
        }
      });
  if constexpr (kHasScales<Format>) {
    store(page + layout.scale(kKeys, slot), key_scale);
    store(page + layout.scale(kValues, slot), value_scale);
  }
}

}  // namespace tokenmill::TOKENMILL_ISA
