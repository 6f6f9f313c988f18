// Memory access shared by the matrix kernels.
#pragma once

#include "simd/elements.h"

namespace tokenmill::TOKENMILL_ISA {

constexpr int kCacheLine = 64;
// What __builtin_prefetch calls the caches.
constexpr int kFirstLevel = 3, kSecondLevel = 2;

// Asks for the weights that lie ahead. A kernel that is bound by memory wants them in the
// first-level cache. One with more arithmetic has that full of activations, and time for a longer
// lead.
template <int kBytes, int kTokens = 1>
TOKENMILL_INLINE void prefetch_ahead(const uint8_t* position) {
  constexpr bool kWaitsForMemory = kTokens <= 4;
  constexpr int kDistance = kWaitsForMemory ? 2048 : 4096;
  TOKENMILL_UNROLL
  for (int offset = 0; offset < kBytes; offset += kCacheLine) {
    __builtin_prefetch(position + kDistance + offset, 0,
                       kWaitsForMemory ? kFirstLevel : kSecondLevel);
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
