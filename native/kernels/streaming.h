// Memory access shared by the matrix kernels.
#pragma once

#include "kernels/kernels.h"
#include "simd/simd.h"

namespace tokenmill::TOKENMILL_ISA {

constexpr int kCacheLine = 64;
// Far enough to cover the latency of memory, and to cross page boundaries, where the processor's
// own prefetcher stops.
constexpr int kPrefetchDistance = 2048;

template <int kBytes>
TOKENMILL_INLINE void prefetch_ahead(const uint8_t* position) {
  TOKENMILL_UNROLL
  for (int offset = 0; offset < kBytes; offset += kCacheLine) {
    __builtin_prefetch(position + kPrefetchDistance + offset);
  }
}

template <int kTokens>
TOKENMILL_INLINE void store_panel_lanes(const F32 (&sums)[kTokens][2], float* products) {
  TOKENMILL_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    store(products + t * kPanelRows, sums[t][0]);
    store(products + t * kPanelRows + kTileRows, sums[t][1]);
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
