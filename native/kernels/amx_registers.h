// How the matrix kernels use AMX's registers: two sets of up to 16 tokens' inputs, times two
// registers of weights, give four registers of sums.
#pragma once

#include "kernels/tile_layout.h"
#include "simd/amx.h"
#include "simd/simd.h"

namespace tokenmill::TOKENMILL_ISA {

constexpr int kTmmRows = 16;
constexpr int kTmmRowBytes = 64;

template <int kSet, int kSide>
using TmmSums = Tmm<2 * kSet + kSide>;
template <int kSet>
using TmmInputs = Tmm<4 + kSet>;
template <int kSide>
using TmmWeights = Tmm<6 + kSide>;

// Calls body(Constant<0>), and for two sets also body(Constant<1>).
template <int kSets, class Body>
TOKENMILL_INLINE void for_sets(Body body) {
  body(Constant<0>{});
  if constexpr (kSets == 2) body(Constant<1>{});
}

// Holds the registers for one call of a kernel. Nothing is kept between calls, since another
// library on the same thread, such as oneDNN, may give them other shapes.
class TmmShapes {
 public:
  TmmShapes() = default;
  TmmShapes(const TmmShapes&) = delete;
  ~TmmShapes() { release_tmm(); }

  // `depth` is the bytes of one token's inputs in one product. A change zeroes the registers.
  void set(int tokens, int depth) {
    if (config_.rows[4] == tokens && config_.row_bytes[4] == depth) return;
    for (int index = 0; index < 8; ++index) {
      config_.rows[index] = index < 6 ? tokens : depth / 4;
      config_.row_bytes[index] = index == 4 || index == 5 ? depth : kTmmRowBytes;
    }
    load_tmm_config(&config_);
  }

 private:
  struct alignas(64) Config {
    uint8_t palette = 1;
    uint8_t start_row = 0;
    uint8_t reserved[14] = {};
    uint16_t row_bytes[16] = {};
    uint8_t rows[16] = {};
  };
  static_assert(sizeof(Config) == 64);

  Config config_;
};

}  // namespace tokenmill::TOKENMILL_ISA
