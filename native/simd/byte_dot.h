// Exact sums of weight codes, less the middle of their range, times signed activation bytes.
// A lane takes four products at a time.
#pragma once

#include "simd/simd.h"

namespace tokenmill::TOKENMILL_ISA {

// The activations of a sum, added up by their place in the quad. Unsigned, so that it may wrap.
typedef uint32_t QuadSums __attribute__((vector_size(16)));

// An activation that is not finite rounds to any integer, so its sums may overflow. Its scale then
// makes the result NaN or infinite, whatever they are.
TOKENMILL_INLINE I32 wrapping_sum(I32 a, I32 b) { return (I32)((U32)a + (U32)b); }
TOKENMILL_INLINE I32 wrapping_product(I32 a, I32 b) { return (I32)((U32)a * (U32)b); }

#ifdef TOKENMILL_HAS_BYTE_DOT

// A small integer in the form that `finish_times` takes.
TOKENMILL_INLINE I32 as_multiplier(I32 value) { return value; }

template <int kBits>
struct ByteDot {
  static constexpr int kRegistersUsed = 1;
  static constexpr int kMostQuads = 8;
  // As signed bytes, whole codes have the middle taken out already.
  static constexpr bool kFlipsSign = kBits == 8 && !kDotTakesUnsignedCodes;
  // A width that is summed by the same instructions, given this one's start.
  static constexpr int kLikeBits = kFlipsSign ? 8 : 5;

  I32 sum;

  static TOKENMILL_INLINE int32_t start_for(QuadSums sums) {
    return kFlipsSign ? 0 : static_cast<int32_t>(0u - (sum_lanes(sums) << (kBits - 1)));
  }
  TOKENMILL_INLINE void start(int32_t value) { sum = splat(value); }
  TOKENMILL_INLINE void add(U32 codes, I32 bytes) {
    sum = byte_dot(sum, kFlipsSign ? codes ^ 0x80808080 : codes, bytes);
  }
  TOKENMILL_INLINE I32 finish() const { return sum; }
  TOKENMILL_INLINE I32 finish_times(I32 multiplier) const {
    return wrapping_product(sum, multiplier);
  }
};

#ifdef TOKENMILL_WASM

// WebAssembly's dot product takes codes of at most 7 bits, so a byte's top bit is summed apart.
template <>
struct ByteDot<8> {
  static constexpr int kRegistersUsed = 2;
  static constexpr int kMostQuads = 8;
  static constexpr int kLikeBits = 8;

  I32 low, top;

  static TOKENMILL_INLINE int32_t start_for(QuadSums sums) {
    return static_cast<int32_t>(0u - (sum_lanes(sums) << 7));
  }
  TOKENMILL_INLINE void start(int32_t value) {
    low = splat(value);
    top = I32{};
  }
  TOKENMILL_INLINE void add(U32 codes, I32 bytes) {
    low = byte_dot(low, codes & 0x7f7f7f7f, bytes);
    top = byte_dot(top, (codes & 0x80808080) >> 7, bytes);
  }
  TOKENMILL_INLINE I32 finish() const { return wrapping_sum(low, (I32)((U32)top << 7)); }
  TOKENMILL_INLINE I32 finish_times(I32 multiplier) const {
    return wrapping_product(finish(), multiplier);
  }
};

#endif

#else

TOKENMILL_INLINE I32 as_multiplier(I32 value) { return (I32)((U32)value << 16) | (value & 0xffff); }

// Products are summed in 16 bits and widened once. The sum may wrap on the way, as long as its end
// fits: 2 products a quad, each up to 127 times the middle code. Whole bytes would saturate the
// multiply instruction, so their nibbles are summed apart.
template <int kBits>
struct ByteDot {
  static constexpr bool kSplits = kBits > 6;
  static constexpr int kMiddleShift = (kSplits ? 4 : kBits) - 1;
  static constexpr int kRegistersUsed = kSplits ? 2 : 1;
  static constexpr int kMostQuads = kBits == 6 ? 4 : 8;
  static constexpr int kLikeBits = kSplits ? 8 : 5;
  U16 high, low;

  static TOKENMILL_INLINE int32_t start_for(QuadSums sums) {
    const uint32_t first = 0u - ((sums[0] + sums[1]) << kMiddleShift);
    const uint32_t second = 0u - ((sums[2] + sums[3]) << kMiddleShift);
    return static_cast<int32_t>((first & 0xffff) | second << 16);
  }
  TOKENMILL_INLINE void start(int32_t value) {
    high = (U16)splat(value);
    low = U16{};
  }
  TOKENMILL_INLINE void add(U32 codes, I32 bytes) {
    if constexpr (kSplits) {
      accumulate(low, codes & 0x0f0f0f0f, bytes);
      codes = codes >> 4 & 0x0f0f0f0f;
    }
    accumulate(high, codes, bytes);
  }
  TOKENMILL_INLINE I32 finish() const { return finish_times(splat(0x10001)); }
  TOKENMILL_INLINE I32 finish_times(I32 multiplier) const {
    if constexpr (!kSplits) return multiply_word_pairs((I16)high, (I16)multiplier);
    return multiply_word_pairs((I16)high, (I16)((U16)multiplier << 4)) +
           multiply_word_pairs((I16)low, (I16)multiplier);
  }

 private:
  static TOKENMILL_INLINE void accumulate(U16& sum, U32 codes, I32 bytes) {
    sum += (U16)multiply_byte_pairs(codes, bytes);
    keep_in_register(sum);
  }
};

#endif

}  // namespace tokenmill::TOKENMILL_ISA
