// The vector types of the instruction set that this translation unit is compiled for.
//
// Everything lives in a namespace named after that set: an inline function shared between sets
// could be linked in its wide form and then run on a processor that lacks the instructions.
// For the same reason kernels use no inline function of the standard library.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tokenmill::TOKENMILL_ISA {

constexpr int kVectorBytes = TOKENMILL_VECTOR_BYTES;
constexpr int kLanes = kVectorBytes / 4;
#ifdef TOKENMILL_WASM
constexpr bool kIsWasm = true;
#else
constexpr bool kIsWasm = false;
#endif

typedef float F32 __attribute__((vector_size(kVectorBytes)));
typedef int32_t I32 __attribute__((vector_size(kVectorBytes)));
typedef uint32_t U32 __attribute__((vector_size(kVectorBytes)));
typedef int16_t I16 __attribute__((vector_size(kVectorBytes)));
typedef uint16_t U16 __attribute__((vector_size(kVectorBytes)));
// One narrow value for each 32-bit lane.
typedef uint16_t LaneU16 __attribute__((vector_size(kLanes * 2)));
typedef int8_t LaneI8 __attribute__((vector_size(kLanes)));

#ifdef __OPTIMIZE__
#define TOKENMILL_INLINE inline __attribute__((always_inline))
#else
#define TOKENMILL_INLINE inline  // which compiles sooner
#endif
// Loops over arrays of accumulators must vanish for the arrays to stay in registers.
#define TOKENMILL_UNROLL _Pragma("GCC unroll 16")

template <class Vector>
TOKENMILL_INLINE Vector load(const void* from) {
  Vector value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class Vector>
TOKENMILL_INLINE void store(void* to, Vector value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// Stops the compiler from loading a vector again for each use, and from regrouping additions, which
// spills every product.
template <class Vector>
TOKENMILL_INLINE void keep_in_register([[maybe_unused]] Vector& vector) {
#if defined(__x86_64__) && defined(__OPTIMIZE__)
  asm("" : "+v"(vector));
#elif defined(TOKENMILL_WASM)
  // Clang would nest a chain of sums into one expression, whose operands are all loaded first.
  asm volatile("" : "+r"(vector));
#endif
}

// Subtracting zero keeps every value, so it compiles to a bare broadcast; adding would lose -0.
TOKENMILL_INLINE F32 splat(float value) { return value - F32{}; }
TOKENMILL_INLINE I32 splat(int32_t value) { return value - I32{}; }

TOKENMILL_INLINE F32 to_float(I32 value) { return __builtin_convertvector(value, F32); }

}  // namespace tokenmill::TOKENMILL_ISA
