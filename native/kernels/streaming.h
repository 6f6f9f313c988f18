// Memory access shared by the matrix kernels.
#pragma once

#include "simd/elements.h"

namespace tokenmill::TOKENMILL_ISA {

constexpr int kCacheLine = 64;
// What __builtin_prefetch calls the caches.
constexpr int kFirstLevel = 3, kSecondLevel = 2;

// How far ahead weights are asked for. A kernel that is bound by memory wants them in the
// first-level cache. One with more arithmetic has that full of activations, and time for a longer
// lead. A core with AVX-512 takes the weights twice as fast, while memory answers no sooner.
template <int kTokens>
struct PrefetchFor {
  static constexpr bool kWaitsForMemory = kTokens <= 4;
  static constexpr int kLead = kWaitsForMemory && kVectorBytes < 64 ? 2048 : 4096;
  static constexpr int kLevel = kWaitsForMemory ? kFirstLevel : kSecondLevel;
};

template <int kBytes, int kTokens = 1>
TOKENMILL_INLINE void prefetch_ahead(const uint8_t* position) {
  using How = PrefetchFor<kTokens>;
  TOKENMILL_UNROLL
  for (int offset = 0; offset < kBytes; offset += kCacheLine) {
    __builtin_prefetch(position + How::kLead + offset, 0, How::kLevel);
  }
}

// Asks for the weights of a panel's two tiles at an even pace, a step at a time. Asked for in
// bursts, they would stall on the few misses that can be in flight, and leave memory idle between.
struct WeightPrefetcher {
  const uint8_t* next;
  const uint8_t* goal;
  ptrdiff_t to_second_tile;
  int step_bytes;

  template <int kTokens>
  TOKENMILL_INLINE void advance() {
    if constexpr (kIsWasm) return;  // which cannot prefetch, but would still run the loop
    constexpr int kLead = PrefetchFor<kTokens>::kLead, kLevel = PrefetchFor<kTokens>::kLevel;
    for (goal += step_bytes; next < goal; next += kCacheLine) {
      __builtin_prefetch(next + kLead, 0, kLevel);
      __builtin_prefetch(next + to_second_tile + kLead, 0, kLevel);
    }
  }
};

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
