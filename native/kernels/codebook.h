// Expands a stretch of fewer than 4 bits a weight to the 4-bit codes that pick a level. That is
// done once for all the tokens of a pass, so these formats need no matrix kernel of their own.
#pragma once

#include "kernels/streaming.h"
#include "kernels/tile_layout.h"

namespace tokenmill::TOKENMILL_ISA {

// A line of 4-bit codes has 8 inputs of each row.
constexpr int kBlockLines = 4;
constexpr int kStretchLines = kStretchBlocks * kBlockLines;

typedef uint16_t Entries[2 * kStretchLines][kTileRows];

TOKENMILL_INLINE void unpack_entries(const uint8_t* field, int bits, int count, Entries& out) {
  constexpr int kWordBytes = 2 * kTileRows;
  constexpr int kPartBytes = kVectorBytes < kWordBytes ? kVectorBytes : kWordBytes;
  typedef uint16_t Part __attribute__((vector_size(kPartBytes)));
  const uint16_t mask = (1 << bits) - 1;
  // 16 entries fill whole words, so all entries that lie 16 apart have the same shift.
  for (int first = 0; first < 16; ++first) {
    const int shift = first * bits % 16;
    const uint8_t* word = field + first * bits / 16 * kWordBytes;
    const int next = shift + bits > 16 ? kWordBytes : 0;
    const int back = (16 - shift) % 16;
    for (int index = first; index < count; index += 16, word += bits * kWordBytes) {
      for (int part = 0; part < kWordBytes; part += kPartBytes) {
        const Part joined = load<Part>(word + part) >> shift | load<Part>(word + next + part)
                                                                   << back;
        store(out[index] + part / 2, joined & mask);
      }
    }
  }
}

// An entry fills a row's lane of a line, or the low nibbles of it if there are two.
template <int kLineEntries>
void expand_codes_with(const TileLayout& tile, const StretchLayout& layout, const uint8_t* start,
                       uint8_t* out) {
  alignas(64) static constexpr uint8_t kNoTopBits[kCacheLine] = {};
  alignas(64) Entries entries;
  if constexpr (kLineEntries > 0) {
    unpack_entries(start + layout.entries_start, tile.entry_bits,
                   layout.blocks * kBlockLines * kLineEntries, entries);
  }
  const uint32_t* codebook = tile.codebook;
  const uint8_t* top_bits = tile.has_top_bits ? start + layout.codes_start : kNoTopBits;
  const int top_bytes = tile.has_top_bits ? kCacheLine : 0;
  const int blocks = layout.blocks;
  // Asked for all at once, the next stretch would stall on the few misses that can be in flight.
  const uint8_t* ahead = start + layout.bytes;
  const int ahead_step = layout.bytes / (blocks * kBlockLines);
  const uint16_t* own = entries[0];
  for (int block = 0; block < blocks; ++block, top_bits += top_bytes) {
    TOKENMILL_UNROLL
    for (int line = 0; line < kBlockLines; ++line) {
      __builtin_prefetch(ahead += ahead_step);
      for (int row = 0; row < kTileRows; row += kLanes, out += kVectorBytes) {
        U32 codes = load<U32>(top_bits + 4 * row) << (3 - line) & 0x88888888;
        if constexpr (kLineEntries > 0) codes |= look_up_words(codebook, own + row);
        if constexpr (kLineEntries > 1)
          codes |= look_up_words(codebook, own + kTileRows + row) << 4;
        store(out, codes);
      }
      own += kLineEntries * kTileRows;
    }
  }
}

// Writes the stretch at `start` as the blocks of 4-bit codes that it stands for.
inline void expand_codes(const TileLayout& tile, const StretchLayout& layout, const uint8_t* start,
                         uint8_t* out) {
  if (tile.entry_group == 0) return expand_codes_with<0>(tile, layout, start, out);
  if (tile.entry_group == 8) return expand_codes_with<1>(tile, layout, start, out);
  expand_codes_with<2>(tile, layout, start, out);
}

}  // namespace tokenmill::TOKENMILL_ISA
