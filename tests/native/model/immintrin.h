// Stands in for the compiler's header, so that kernels for wider instruction sets run on AVX2.
// SIMDe implements the intrinsics. Those that its version 0.7.4 lacks are made of narrower ones.
#pragma GCC system_header

#include_next <immintrin.h>

#ifndef TOKENMILL_MODEL_INTRINSICS
#define TOKENMILL_MODEL_INTRINSICS

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

namespace tokenmill::model {

template <class Half>
struct Halves {
  Half low, high;
};

template <class To, class Half>
inline To join(Half low, Half high) {
  return __builtin_bit_cast(To, (Halves<Half>{low, high}));
}

inline __m512 cvtph_ps(__m256i a) {
  return join<__m512>(_mm256_cvtph_ps(_mm256_extracti128_si256(a, 0)),
                      _mm256_cvtph_ps(_mm256_extracti128_si256(a, 1)));
}

template <int kRounding>
inline __m256i cvtps_ph(__m512 a) {
  const auto [low, high] = __builtin_bit_cast(Halves<__v8sf>, a);
  return join<__m256i>(_mm256_cvtps_ph(low, kRounding), _mm256_cvtps_ph(high, kRounding));
}

inline __m512i cvtepu16_epi32(__m256i a) {
  return (__m512i) __builtin_convertvector((__v16hu)a, __v16si);
}
inline __m512i cvtepi8_epi32(__m128i a) {
  return (__m512i) __builtin_convertvector((__v16qs)a, __v16si);
}
inline __m128i cvtepi32_epi8(__m512i a) {
  return (__m128i) __builtin_convertvector((__v16si)a, __v16qs);
}

}  // namespace tokenmill::model

#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepi32_epi8
#define _mm512_cvtph_ps tokenmill::model::cvtph_ps
#define _mm512_cvtps_ph(a, rounding) tokenmill::model::cvtps_ph<rounding>(a)
#define _mm512_cvtepu16_epi32 tokenmill::model::cvtepu16_epi32
#define _mm512_cvtepi8_epi32 tokenmill::model::cvtepi8_epi32
#define _mm512_cvtepi32_epi8 tokenmill::model::cvtepi32_epi8

// Version 0.7.4 gives this alias the wrong parameters.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm256_dpwssd_avx_epi32 simde_mm256_dpwssd_epi32

#endif
