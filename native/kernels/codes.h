// Readers of a block's integer codes. Each gives one unsigned byte for a code.
#pragma once

#include "kernels/scales.h"

namespace tokenmill::TOKENMILL_ISA {

// A block is lines of 64 bytes. Each 32-bit lane of a line belongs to one row, and each of its
// bytes to one of four consecutive inputs: a "quad".
constexpr int kQuads = kBlockColumns / 4;
constexpr int kLineBytes = 4 * kTileRows;

// A plane has kBits of every code of a block, in kBits lines. Quads fill a byte from its low end.
template <int kBits, int kToBit = 0>
TOKENMILL_INLINE U32 plane_quad(const uint8_t* lanes, int quad) {
  constexpr uint32_t kMask = 0x01010101u * ((1 << kBits) - 1) << kToBit;
  const U32 word = load<U32>(lanes + quad * kBits / 8 * kLineBytes);
  const int shift = quad * kBits % 8 - kToBit;
  return (shift >= 0 ? word >> shift : word << -shift) & kMask;
}

// Codes of kLow + kHigh bits, as two planes.
template <int kLow, int kHigh = 0>
struct Planes {
  static constexpr int kStoredBits = kLow + kHigh;
  static constexpr int kBits = kStoredBits;
  static constexpr bool kHasLevels = false;

  explicit Planes(const Stretch&) {}
  TOKENMILL_INLINE U32 quad(const uint8_t* lanes, int index) const {
    const U32 low = plane_quad<kLow>(lanes, index);
    if constexpr (kHigh > 0) return low | plane_quad<kHigh, kLow>(lanes + kLow * kLineBytes, index);
    return low;
  }
};

// Four bits that choose one of 16 codes of kLevelBits.
template <int kLevelBits>
struct Levels {
  static constexpr int kStoredBits = 4;
  static constexpr int kBits = kLevelBits;
  static constexpr bool kHasLevels = true;

  explicit Levels(const Stretch& stretch)
      : table(load_byte_table(stretch.levels) - 0x01010101u * (128 - (1 << (kBits - 1)))) {}
  TOKENMILL_INLINE U32 quad(const uint8_t* lanes, int index) const {
    return look_up_bytes(table, plane_quad<4>(lanes, index));
  }
  U32 table;
};

// Codes of kCodeBits with a byte each, and so a line for each quad.
template <int kCodeBits>
struct ByteCodes {
  static constexpr int kStoredBits = 8;
  static constexpr int kBits = kCodeBits;
  static constexpr bool kHasLevels = false;

  explicit ByteCodes(const Stretch&) {}
  TOKENMILL_INLINE U32 quad(const uint8_t* lanes, int index) const {
    return load<U32>(lanes + index * kLineBytes);
  }
};

// Points the stretch at a copy of its codes that `ByteCodes` reads.
template <class Codes>
void unpack_codes(Stretch& stretch) {
  if constexpr (Codes::kStoredBits < 8) {
    const Codes codes(stretch);
    const int blocks = stretch.blocks;
    for (int side = 0; side < 2; ++side) {
      const uint8_t* from = stretch.codes[side];
      uint8_t* to = stretch.unpacked[side];
      stretch.codes[side] = to;
      for (int block = 0; block < blocks; ++block) {
        for (int lane = 0; lane < kLineBytes; lane += kVectorBytes) {
          U32 quads[kQuads];
          TOKENMILL_UNROLL
          for (int quad = 0; quad < kQuads; ++quad) quads[quad] = codes.quad(from + lane, quad);
          TOKENMILL_UNROLL
          for (int quad = 0; quad < kQuads; ++quad)
            store(to + quad * kLineBytes + lane, quads[quad]);
        }
        from += Codes::kStoredBits * kLineBytes;
        to += kQuads * kLineBytes;
      }
    }
  }
}

}  // namespace tokenmill::TOKENMILL_ISA
