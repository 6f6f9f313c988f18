// Products of bfloat16 weights with float32 activations, on AMX.
//
// An activation is cut into three bfloat16 parts, whose sum is exactly the activation, so the
// result is as accurate as float32's. AMX adds in an order of its own, so it serves one token too.
#pragma once

#include "kernels/amx_registers.h"
#include "kernels/kernels.h"
#include "kernels/streaming.h"

namespace tokenmill::TOKENMILL_ISA {

class AmxBf16Matrix {
  static constexpr int kParts = 3;
  static constexpr int kBlockBytes = kBlockColumns * kTileRows * 2;

 public:
  static constexpr int kPreparedBlockBytes = kParts * kTmmRowBytes;
  static constexpr int kGroupTokens = 2 * kTmmRows;

  // Laid out [block][part][token][32 inputs].
  static void prepare(const float* input, ptrdiff_t stride, int tokens, int columns, void* out) {
    for (int token = 0; token < tokens; ++token) {
      for (int column = 0; column < columns || column % kBlockColumns != 0; column += kLanes) {
        F32 rest = load_up_to(input + token * stride + column, columns - column);
        const int first_row = column / kBlockColumns * kParts * tokens + token;
        uint16_t* to = static_cast<uint16_t*>(out) + first_row * kBlockColumns;
        for (int part = 0; part < kParts; ++part, to += tokens * kBlockColumns) {
          store(to + column % kBlockColumns, __builtin_convertvector((U32)rest >> 16, LaneU16));
          rest -= (F32)((U32)rest & 0xffff0000);
        }
      }
    }
  }

  static void multiply(const TileLayout& tile, const uint8_t* first_tile,
                       const uint8_t* second_tile, const TokenGroups& groups, float* products) {
    TmmShapes shapes;
    PairedStretch stretch;
    for (int index = 0; index < tile.stretches; ++index) {
      const size_t start = size_t(index) * tile.whole.bytes;
      const bool is_last = index + 1 == tile.stretches;
      stretch.open(first_tile + start, second_tile + start,
                   is_last ? tile.last.blocks : kStretchBlocks);
      for (int group = 0; group < groups.count; ++group) {
        const int first = groups.starts[group];
        const int tokens = groups.starts[group + 1] - first;
        const uint8_t* inputs = groups.prepared + first * groups.token_bytes +
                                size_t(index) * tokens * kStretchBlocks * kPreparedBlockBytes;
        float* sums = products + (first - groups.starts[0]) * kPanelRows;
        // The sums of a lone group stay in their registers from stretch to stretch.
        const bool takes_turns = groups.count > 1;
        shapes.set(min(tokens, kTmmRows), kTmmRowBytes);
        with_constant<2>(tokens > kTmmRows ? 2 : 1, [&](auto sets) {
          const Group<sets.value> work{tokens};
          if (index == 0) work.zero_sums();
          if (index > 0 && takes_turns) work.load_sums(sums);
          work.add_products(stretch, inputs);
          if (is_last || takes_turns) work.store_sums(sums);
        });
      }
    }
  }

 private:
  // A stretch of both tiles, with each block turned from [column][row] to [pair][row][2 columns].
  class PairedStretch {
   public:
    void open(const uint8_t* first, const uint8_t* second, int blocks) {
      packed_[0] = first;
      packed_[1] = second;
      blocks_ = blocks;
      ready_ = 0;
    }
    int blocks() const { return blocks_; }
    const uint8_t* block(int index, int side) const { return paired_[index][side]; }

    // Blocks are paired as the first group nears them, so that memory is read while AMX works.
    TOKENMILL_INLINE void pair_through(int last) {
      constexpr U16 kOrder = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                              8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
      for (; ready_ <= min(last, blocks_ - 1); ++ready_) {
        const uint8_t* from[2] = {packed_[0] + ready_ * kBlockBytes,
                                  packed_[1] + ready_ * kBlockBytes};
        uint8_t (*to)[kBlockBytes] = paired_[ready_];
        for (int offset = 0; offset < kBlockBytes; offset += kCacheLine) {
          TOKENMILL_UNROLL
          for (int side = 0; side < 2; ++side) {
            __builtin_prefetch(from[side] + offset + kPrefetchBytes, 0, kSecondLevel);
            store(to[side] + offset, permute_words(load<U16>(from[side] + offset), kOrder));
          }
        }
      }
    }

   private:
    static constexpr int kPrefetchBytes = 4096;

    alignas(64) uint8_t paired_[kStretchBlocks][2][kBlockBytes];
    const uint8_t* packed_[2];
    int blocks_;
    int ready_;
  };

  // All registers have the same number of rows, so a second set is the group's last 16 tokens.
  // Those that are in both sets get the same sums twice.
  template <int kSets>
  struct Group {
    static constexpr int kSumRowBytes = kPanelRows * sizeof(float);

    int tokens;

    TOKENMILL_INLINE int first_token(int set) const { return set * (tokens - kTmmRows); }

    TOKENMILL_INLINE void zero_sums() const {
      for_sets<kSets>([](auto set) {
        TmmSums<set.value, 0>::zero();
        TmmSums<set.value, 1>::zero();
      });
    }

    TOKENMILL_INLINE void load_sums(const float* sums) const {
      for_sets<kSets>([&](auto set) {
        const int token = first_token(set.value);
        TmmSums<set.value, 0>::load(sums + token * kPanelRows, kSumRowBytes);
        TmmSums<set.value, 1>::load(sums + token * kPanelRows + kTileRows, kSumRowBytes);
      });
    }

    TOKENMILL_INLINE void store_sums(float* sums) const {
      for_sets<kSets>([&](auto set) {
        const int token = first_token(set.value);
        TmmSums<set.value, 0>::store(sums + token * kPanelRows, kSumRowBytes);
        TmmSums<set.value, 1>::store(sums + token * kPanelRows + kTileRows, kSumRowBytes);
      });
    }

    TOKENMILL_INLINE void add_products(PairedStretch& stretch, const uint8_t* inputs) const {
      for (int block = 0; block < stretch.blocks(); ++block) {
        // A block ahead, since a tile's load waits for stores to reach the cache.
        stretch.pair_through(block + 1);
        TmmWeights<0>::load(stretch.block(block, 0), kTmmRowBytes);
        TmmWeights<1>::load(stretch.block(block, 1), kTmmRowBytes);
        for (int part = 0; part < kParts; ++part, inputs += tokens * kTmmRowBytes) {
          for_sets<kSets>([&](auto set) {
            const int token = first_token(set.value);
            using Inputs = TmmInputs<set.value>;
            Inputs::load(inputs + token * kTmmRowBytes, kTmmRowBytes);
            TmmSums<set.value, 0>::add_bf16_product(Inputs{}, TmmWeights<0>{});
            TmmSums<set.value, 1>::add_bf16_product(Inputs{}, TmmWeights<1>{});
          });
        }
      }
    }
  };
};

}  // namespace tokenmill::TOKENMILL_ISA
