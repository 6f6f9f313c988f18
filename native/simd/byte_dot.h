// Exact sums of unsigned weight codes times signed activation bytes, four products to a lane.
// One sum takes at most 8 vectors: that is a block of 32 inputs, and the bound for int16 below.
#pragma once

#include "simd/simd.h"

namespace tokenmill::TOKENMILL_ISA {

#ifdef TOKENMILL_HAS_BYTE_DOT

template <int kBits>
struct ByteDot {
  static constexpr int kRegistersUsed = 1;
  I32 sum;

  TOKENMILL_INLINE void start(int32_t offset) { sum = splat(offset); }
  TOKENMILL_INLINE void add(U32 codes, I32 bytes) { sum = byte_dot(sum, codes, bytes); }
  TOKENMILL_INLINE I32 finish(int32_t) const { return sum; }
};

#else

// 16 products of a nibble and a byte fit in int16 (16 * 15 * 127), so each nibble of the codes is
// summed in 16 bits and widened once. Whole bytes would saturate the multiply instruction.
template <int kBits>
struct ByteDot {
  static constexpr int kRegistersUsed = kBits > 4 ? 2 : 1;
  I16 low, high;

  TOKENMILL_INLINE void start(int32_t) { low = high = I16{}; }
  TOKENMILL_INLINE void add(U32 codes, I32 bytes) {
    if constexpr (kBits > 4) {
      accumulate(high, codes >> 4 & 0x0f0f0f0f, bytes);
      codes &= 0x0f0f0f0f;
    }
    accumulate(low, codes, bytes);
  }
  TOKENMILL_INLINE I32 finish(int32_t offset) const {
    const I32 sum = add_pairs(low, 1) + offset;
    return kBits > 4 ? sum + add_pairs(high, 16) : sum;
  }

 private:
  static TOKENMILL_INLINE void accumulate(I16& sum, U32 nibbles, I32 bytes) {
    sum += multiply_byte_pairs(nibbles, bytes);
#ifdef __x86_64__
    // Stops the compiler from regrouping the additions, which spills every product.
    asm("" : "+v"(sum));
#endif
  }
};

#endif

}  // namespace tokenmill::TOKENMILL_ISA
