// The functions of one number that models apply.
#pragma once

#include "kernels/kernels.h"
#include "simd/simd.h"

// For a kernel made of lambdas, all of which must be inlined.
#define TOKENMILL_FLATTEN inline __attribute__((flatten))

namespace tokenmill::TOKENMILL_ISA {

// x times the logistic function of `gate`.
TOKENMILL_INLINE F32 gated_by(F32 x, F32 gate) { return x / (1.0f + exp(-gate)); }

TOKENMILL_INLINE F32 tanh(F32 x) { return gated_by(splat(2.0f), 2.0f * x) - 1.0f; }

template <int kCount>
TOKENMILL_INLINE F32 polynomial(const float (&highest_first)[kCount], F32 x) {
  F32 sum = splat(highest_first[0]);
  for (int i = 1; i < kCount; ++i) sum = fma(sum, x, splat(highest_first[i]));
  return sum;
}

// The error function by Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7.
TOKENMILL_INLINE F32 gelu(F32 x) {
  constexpr float kTerms[] = {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f,
                              0.254829592f};
  const F32 t = 1.0f / fma(abs(x), splat(0.3275911f * 0.70710678f), splat(1.0f));
  const F32 tail = 0.5f * t * polynomial(kTerms, t) * exp(-0.5f * x * x);
  return x * (x < 0 ? tail : 1.0f - tail);
}

// log(1 + e) is 2 atanh(e / (2 + e)), whose series converges quickly for e up to 1.
TOKENMILL_INLINE F32 softplus(F32 x) {
  constexpr float kTerms[] = {1.0f / 13, 1.0f / 11, 1.0f / 9, 1.0f / 7, 1.0f / 5, 1.0f / 3, 1.0f};
  const F32 small = exp(-abs(x));
  const F32 z = small / (2.0f + small);
  return max(F32{}, x) + 2.0f * z * polynomial(kTerms, z * z);
}

// NaN stays NaN in all of them.
TOKENMILL_INLINE F32 activated(Activation function, F32 x) {
  switch (function) {
    case Activation::identity:
      return x;
    case Activation::silu:
      return gated_by(x, x);
    case Activation::gelu:
      return gelu(x);
    case Activation::gelu_tanh:
      return gated_by(x, 1.59576912f * (x + 0.044715f * x * x * x));
    case Activation::quick_gelu:
      return gated_by(x, 1.702f * x);
    case Activation::relu:
      return max(F32{}, x);
    case Activation::relu_squared:
      return max(F32{}, x) * max(F32{}, x);
    case Activation::tanh:
      return tanh(x);
    case Activation::sigmoid:
      return gated_by(splat(1.0f), x);
    case Activation::exp:
      return exp(x);
    case Activation::softplus:
      return softplus(x);
  }
  __builtin_unreachable();
}

// Calls body(activate). For the usual functions, the choice is thus made outside the body's loops.
template <class Body>
TOKENMILL_INLINE void with_activation(Activation function, Body body) {
  if (function == Activation::identity) return body([](F32 x) { return x; });
  if (function == Activation::silu) return body([](F32 x) { return gated_by(x, x); });
  body([function](F32 x) { return activated(function, x); });
}

}  // namespace tokenmill::TOKENMILL_ISA
