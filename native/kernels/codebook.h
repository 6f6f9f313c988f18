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
  TOKENMILL_UNROLL
  for (int first = 0; first < 16; ++first) {
    const int shift = first * bits % 16;
    const uint8_t* word = field + first * bits / 16 * kWordBytes;
    const int next = shift + bits > 16 ? kWordBytes : 0;
    const int back = (16 - shift) % 16;
    for (int index = first; index < count; index += 16, word += bits * kWordBytes) {
      for (int part = 0; part < kWordBytes; part += kPartBytes) {
        Part joined = load<Part>(word + part) >> shift;
        if (next > 0) joined |= load<Part>(word + next + part) << back;
        store(out[index] + part / 2, joined & mask);
      }
    }
  }
}

// A codebook reader gives the codes of kLanes rows of a line, from their entries.
struct NoCodebook {
  static constexpr int kLineEntries = 0;

  explicit NoCodebook(const TileLayout&) {}
  TOKENMILL_INLINE U32 read(const uint16_t*) const { return U32{}; }
};

// An entry fills a row's lane of a line, or the low nibbles of it if there are two.
template <int kEntries>
struct MemoryCodebook {
  static constexpr int kLineEntries = kEntries;

  explicit MemoryCodebook(const TileLayout& tile) : words(tile.codebook) {}
  TOKENMILL_INLINE U32 read(const uint16_t* entries) const {
    const U32 codes = look_up_words(words, entries);
    if constexpr (kEntries == 1) return codes;
    return codes | look_up_words(words, entries + kTileRows) << 4;
  }
  const uint32_t* words;
};

#if TOKENMILL_VECTOR_BYTES == 64
// An entry of 4 inputs fits 16 bits, so AVX-512 holds the codebooks of IQ3_XXS and IQ3_S in
// registers, and looks up both entries of all the rows at once.
template <int kEntryBits>
class SmallCodebook {
 public:
  static constexpr int kLineEntries = 2;

  explicit SmallCodebook(const TileLayout& tile) {
    const auto narrowed = [&](int vector) {
      const U32 codes = load<U32>(tile.codebook + vector * kLanes);
      return (U16)(codes | codes >> 12);
    };
    TOKENMILL_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      table_[i] = permute_words(narrowed(2 * i), narrowed(2 * i + 1), 2 * kPlaces);
    }
  }

  TOKENMILL_INLINE U32 read(const uint16_t* entries) const {
    const U16 by_row = permute_words(load<U16>(entries), kPlaces >> 1 | (kPlaces & 1) << 4);
    const U32 pairs = (U32)look_up<kVectors>(table_, by_row);
    // Swaps the first entry's high nibbles with the second's low ones.
    const U32 change = (pairs ^ pairs >> 12) & 0xf0f0;
    return pairs ^ change ^ change << 12;
  }

 private:
  static constexpr int kVectors = (1 << kEntryBits) / (2 * kLanes);
  static constexpr U16 kPlaces = {0,  1,  2,  3,  4,  5,  6,  7,  8,  9,  10, 11, 12, 13, 14, 15,
                                  16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31};

  template <int kCount>
  static TOKENMILL_INLINE U16 look_up(const U16* table, U16 entries) {
    if constexpr (kCount == 2) {
      return permute_words(table[0], table[1], entries);
    } else {
      const U16 low = look_up<kCount / 2>(table, entries);
      const U16 high = look_up<kCount / 2>(table + kCount / 2, entries);
      return (entries & uint16_t{kCount * kLanes}) != 0 ? high : low;
    }
  }

  U16 table_[kVectors];
};
#else
template <int>
using SmallCodebook = MemoryCodebook<2>;
#endif

// Entries unpack much faster where their bits are known when compiling. 0 stands for any number.
template <class Codebook, int kEntryBits = 0>
__attribute__((noinline)) void expand_codes_with(const TileLayout& tile,
                                                 const StretchLayout& layout, const uint8_t* start,
                                                 uint8_t* out) {
  constexpr int kLineEntries = Codebook::kLineEntries;
  alignas(64) static constexpr uint8_t kNoTopBits[kCacheLine] = {};
  alignas(64) Entries entries;
  if constexpr (kLineEntries > 0) {
    unpack_entries(start + layout.entries_start, kEntryBits ? kEntryBits : tile.entry_bits,
                   layout.blocks * kBlockLines * kLineEntries, entries);
  }
  const Codebook codebook(tile);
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
        const U32 tops = load<U32>(top_bits + 4 * row) << (3 - line) & 0x88888888;
        store(out, tops | codebook.read(own + row));
      }
      own += kLineEntries * kTileRows;
    }
  }
}

// Writes the stretch at `start` as the blocks of 4-bit codes that it stands for.
inline void expand_codes(const TileLayout& tile, const StretchLayout& layout, const uint8_t* start,
                         uint8_t* out) {
  if (tile.entry_group == 0) return expand_codes_with<NoCodebook>(tile, layout, start, out);
  if (tile.entry_group == 8) return expand_codes_with<MemoryCodebook<1>>(tile, layout, start, out);
  if (tile.entry_bits == 8) return expand_codes_with<SmallCodebook<8>, 8>(tile, layout, start, out);
  if (tile.entry_bits == 9) return expand_codes_with<SmallCodebook<9>, 9>(tile, layout, start, out);
  expand_codes_with<MemoryCodebook<2>>(tile, layout, start, out);
}

}  // namespace tokenmill::TOKENMILL_ISA
