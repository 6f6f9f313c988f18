// AMX's eight tile registers. tests/native/model has a file that stands in for this one.
//
// GCC's intrinsics take a register's number only as a literal, and do not tell the optimizer which
// memory they read.
#pragma once

#include "simd/vector.h"

namespace tokenmill::TOKENMILL_ISA {

// Reads the 64 bytes that give each register's shape, and zeroes the registers.
TOKENMILL_INLINE void load_tmm_config(const void* config) {
  asm volatile("ldtilecfg (%0)" : : "r"(config) : "memory");
}

TOKENMILL_INLINE void release_tmm() { asm volatile("tilerelease"); }

template <int kIndex>
struct Tmm {
  static TOKENMILL_INLINE void zero() { asm volatile("tilezero %%tmm%c0" : : "i"(kIndex)); }

  static TOKENMILL_INLINE void load(const void* from, ptrdiff_t row_bytes) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2"
                 :
                 : "r"(from), "r"(row_bytes), "i"(kIndex)
                 : "memory");
  }

  static TOKENMILL_INLINE void store(void* to, ptrdiff_t row_bytes) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)"
                 :
                 : "r"(to), "r"(row_bytes), "i"(kIndex)
                 : "memory");
  }

  // float32 [m][n] += bfloat16 [m][k][2] times bfloat16 [k][n][2].
  template <int kLeft, int kRight>
  static TOKENMILL_INLINE void add_bf16_product(Tmm<kLeft>, Tmm<kRight>) {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kIndex), "i"(kLeft), "i"(kRight));
  }

  // int32 [m][n] += int8 [m][k][4] times int8 [k][n][4].
  template <int kLeft, int kRight>
  static TOKENMILL_INLINE void add_byte_product(Tmm<kLeft>, Tmm<kRight>) {
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kIndex), "i"(kLeft), "i"(kRight));
  }

  // The same with uint8 on the right.
  template <int kLeft, int kRight>
  static TOKENMILL_INLINE void add_unsigned_product(Tmm<kLeft>, Tmm<kRight>) {
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kIndex), "i"(kLeft), "i"(kRight));
  }
};

}  // namespace tokenmill::TOKENMILL_ISA
