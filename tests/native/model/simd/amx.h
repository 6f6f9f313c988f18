// Stands in for native/simd/amx.h.
#pragma once

#include "tiles.h"

namespace tokenmill::TOKENMILL_ISA {

inline void load_tmm_config(const void* config) { model::ldtilecfg(config); }
inline void release_tmm() { model::tilerelease(); }

template <int kIndex>
struct Tmm {
  static void zero() { model::tilezero(kIndex); }
  static void load(const void* from, ptrdiff_t stride) { model::tileloadd(kIndex, from, stride); }
  static void store(void* to, ptrdiff_t stride) { model::tilestored(kIndex, to, stride); }

  template <int kLeft, int kRight>
  static void add_bf16_product(Tmm<kLeft>, Tmm<kRight>) {
    model::tdpbf16ps(kIndex, kLeft, kRight);
  }

  template <int kLeft, int kRight>
  static void add_byte_product(Tmm<kLeft>, Tmm<kRight>) {
    model::tdpbssd(kIndex, kLeft, kRight);
  }

  template <int kLeft, int kRight>
  static void add_unsigned_product(Tmm<kLeft>, Tmm<kRight>) {
    model::tdpbsud(kIndex, kLeft, kRight);
  }
};

}  // namespace tokenmill::TOKENMILL_ISA
