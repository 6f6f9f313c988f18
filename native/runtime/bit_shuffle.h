#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace tokenmill {

// Packs one stretch of a file's rows into the layout of kernels/tile_layout.h. It knows no format:
// every packed bit is an XOR of stored bits, which backends/cpu/bit_shuffle.py lists.
//
// A stretch of a tile is a list of lines. A line has one word of 2 or 4 bytes for each row.
class BitShuffle {
 public:
  struct Line {
    uint32_t word_bytes;
    uint32_t terms;  // how many of the next terms are added to `constant`, by XOR
    uint32_t constant;
    uint32_t nan_bits[2];  // A word with all the bits of either is not finite. 0 stands for none.
  };
  // (the row's 32-bit word `source` << left >> right) & mask
  struct Term {
    uint32_t source, left, right, mask;
  };

  // A row stores a stretch in `stored_bytes`.
  BitShuffle(int stored_bytes, std::vector<Line> lines, std::vector<Term> terms);

  size_t stored_bytes() const { return stored_bytes_; }
  size_t tile_bytes() const { return tile_bytes_; }

  // Packs `stretches` consecutive stretches of up to 16 rows, which lie `stride` bytes apart. A
  // missing row becomes zeros. Returns false if a scale is not finite.
  bool pack_tile(const uint8_t* stored, size_t stride, int rows, int stretches, uint8_t* out) const;

 private:
  size_t stored_bytes_;
  size_t tile_bytes_ = 0;
  std::vector<Line> lines_;
  std::vector<Term> terms_;
};

}  // namespace tokenmill
