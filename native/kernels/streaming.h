// Memory access shared by the matrix kernels.
#pragma once

#include "simd/elements.h"

namespace tokenmill::TOKENMILL_ISA {

constexpr int kCacheLine = 64;

// Asks for the weights that lie ahead, into the second-level cache. A kernel that is bound by
// memory gains most from a short lead; one with arithmetic to do has time for a longer one.
template <int kBytes, int kTokens = 1>
TOKENMILL_INLINE void prefetch_ahead(const uint8_t* position) {
  constexpr int kDistance = kTokens <= 2 ? 1024 : 4096;
  TOKENMILL_UNROLL
  for (int offset = 0; offset < kBytes; offset += kCacheLine) {
    __builtin_prefetch(position + kDistance + offset, 0, 2);
  }
}

// Reads two streams, as the matrix kernels do.
inline uint32_t read_memory(const uint8_t* data, size_t bytes) {
  const uint8_t* second = data + bytes / 2;
  U32 sum{};
  for (size_t offset = 0; offset < bytes / 2; offset += kCacheLine) {
    prefetch_ahead<kCacheLine>(data + offset);
    prefetch_ahead<kCacheLine>(second + offset);
    for (int part = 0; part < kCacheLine; part += kVectorBytes) {
      sum += load<U32>(data + offset + part) + load<U32>(second + offset + part);
    }
  }
  return sum_lanes(sum);
}

}  // namespace tokenmill::TOKENMILL_ISA
