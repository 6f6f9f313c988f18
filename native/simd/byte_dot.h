// Exact sums of weight codes, less the middle of their range, times signed activation bytes.
// A lane takes four products at a time.
#pragma once

#include "simd/simd.h"

namespace tokenmill::TOKENMILL_ISA {

// The activations of a sum, added up by their place in the quad. Unsigned, so that it may wrap.
typedef uint32_t QuadSums __attribute__((vector_size(16)));

#ifdef TOKENMILL_HAS_BYTE_DOT

template <int kBits>
struct ByteDot {
  static constexpr int kRegistersUsed = 1;
  static constexpr int kMostQuads = 8;
  // As signed bytes, whole codes have the middle taken out already.
  static constexpr bool kFlipsSign = kBits == 8 && !kDotTakesUnsignedCodes;

  I32 sum;

  static TOKENMILL_INLINE int32_t start_for(QuadSums sums) {
    return kFlipsSign ? 0 : static_cast<int32_t>(0u - (sum_lanes(sums) << (kBits - 1)));
  }
  TOKENMILL_INLINE void start(int32_t value) { sum = splat(value); }
  TOKENMILL_INLINE void add(U32 codes, I32 bytes) {
    sum = byte_dot(sum, kFlipsSign ? codes ^ 0x80808080 : codes, bytes);
  }
  TOKENMILL_INLINE I32 finish() const { return sum; }
};

#else

// Products are summed in 16 bits and widened once. The sum may wrap on the way, as long as its end
// fits: 2 products a quad, each up to 127 times the middle code. Whole bytes would saturate the
// multiply instruction, so their nibbles are summed apart.
template <int kBits>
struct ByteDot {
  static constexpr bool kSplits = kBits > 6;
  static constexpr int kMiddleShift = (kSplits ? 4 : kBits) - 1;
  static constexpr int kRegistersUsed = kSplits ? 2 : 1;
  static constexpr int kMostQuads = kBits == 6 ? 4 : 8;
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
  TOKENMILL_INLINE I32 finish() const {
    return kSplits ? add_pairs((I16)high, 16) + add_pairs((I16)low, 1) : add_pairs((I16)high, 1);
  }

 private:
  static TOKENMILL_INLINE void accumulate(U16& sum, U32 codes, I32 bytes) {
    sum += (U16)multiply_byte_pairs(codes, bytes);
#ifdef __x86_64__
    // Stops the compiler from regrouping the additions, which spills every product.
    asm("" : "+v"(sum));
#endif
  }
};

#endif

}  // namespace tokenmill::TOKENMILL_ISA
