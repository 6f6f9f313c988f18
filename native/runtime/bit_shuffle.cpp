#include "runtime/bit_shuffle.h"

#include <algorithm>
#include <cstring>

#include "kernels/tile_layout.h"
#include "runtime/require.h"

namespace tokenmill {
namespace {

// Every processor has vectors of this size, and with them packing keeps up with the page cache.
typedef uint32_t Quad __attribute__((vector_size(16)));
typedef uint16_t Halves __attribute__((vector_size(16)));
constexpr int kQuads = kTileRows / 4;
constexpr int kMostStoredBytes = kStretchColumns * sizeof(float);
constexpr uint8_t kMissingRow[kMostStoredBytes] = {};

// One word of each row of a tile.
struct Words {
  Quad quads[kQuads];
};

// Transposes `bytes` of each row, at most 16, into four entries of `words`.
[[gnu::always_inline]] inline void transpose(const uint8_t* const* rows, size_t offset,
                                             size_t bytes, Words* words) {
  for (int quad = 0; quad < kQuads; ++quad) {
    Quad in[4] = {};
    for (int row = 0; row < 4; ++row) std::memcpy(&in[row], rows[4 * quad + row] + offset, bytes);
    const Quad low01 = __builtin_shufflevector(in[0], in[1], 0, 4, 1, 5);
    const Quad low23 = __builtin_shufflevector(in[2], in[3], 0, 4, 1, 5);
    const Quad high01 = __builtin_shufflevector(in[0], in[1], 2, 6, 3, 7);
    const Quad high23 = __builtin_shufflevector(in[2], in[3], 2, 6, 3, 7);
    words[0].quads[quad] = __builtin_shufflevector(low01, low23, 0, 1, 4, 5);
    words[1].quads[quad] = __builtin_shufflevector(low01, low23, 2, 3, 6, 7);
    words[2].quads[quad] = __builtin_shufflevector(high01, high23, 0, 1, 4, 5);
    words[3].quads[quad] = __builtin_shufflevector(high01, high23, 2, 3, 6, 7);
  }
}

uint8_t* store(const Words& line, size_t word_bytes, uint8_t* out) {
  if (word_bytes == 4) {
    for (int quad = 0; quad < kQuads; ++quad) std::memcpy(out + 16 * quad, &line.quads[quad], 16);
    return out + 4 * kTileRows;
  }
  for (int quad = 0; quad < kQuads; quad += 2) {
    const Halves low = __builtin_shufflevector(
        Halves(line.quads[quad]), Halves(line.quads[quad + 1]), 0, 2, 4, 6, 8, 10, 12, 14);
    std::memcpy(out + 8 * quad, &low, 16);
  }
  return out + 2 * kTileRows;
}

}  // namespace

BitShuffle::BitShuffle(int stored_bytes, std::vector<Line> lines, std::vector<Term> terms)
    : stored_bytes_(stored_bytes), lines_(std::move(lines)), terms_(std::move(terms)) {
  require_index(stored_bytes, 1, kMostStoredBytes + 1, "the size of a stretch");
  size_t listed = 0;
  for (const Line& line : lines_) {
    require(line.word_bytes == 2 || line.word_bytes == 4, "a word has 2 or 4 bytes");
    tile_bytes_ += line.word_bytes * kTileRows;
    listed += line.terms;
  }
  require(listed == terms_.size(), "the lines have ", listed, " terms, not ", terms_.size());
  for (const Term& term : terms_) {
    require_index(term.source, 0, (stored_bytes + 3) / 4, "word");
    require_index(std::max(term.left, term.right), 0, 32, "shift");
  }
}

bool BitShuffle::pack_tile(const uint8_t* stored, size_t stride, int rows, int stretches,
                           uint8_t* out) const {
  Words present, words[kMostStoredBytes / 4];
  for (int row = 0; row < kTileRows; ++row) present.quads[row / 4][row % 4] = row < rows ? ~0u : 0;
  Quad not_finite = {};
  for (int stretch = 0; stretch < stretches; ++stretch) {
    const uint8_t* starts[kTileRows];
    for (int row = 0; row < kTileRows; ++row) {
      starts[row] = row < rows ? stored + row * stride + stretch * stored_bytes_ : kMissingRow;
    }
    size_t done = 0;
    for (; done + 16 <= stored_bytes_; done += 16) transpose(starts, done, 16, words + done / 4);
    if (done < stored_bytes_) transpose(starts, done, stored_bytes_ - done, words + done / 4);

    const Term* term = terms_.data();
    for (const Line& line : lines_) {
      Words sum;
      for (Quad& quad : sum.quads) quad = Quad{} + line.constant;
      for (const Term* end = term + line.terms; term < end; ++term) {
        for (int quad = 0; quad < kQuads; ++quad) {
          const Quad source = words[term->source].quads[quad];
          sum.quads[quad] ^= source << term->left >> term->right & term->mask;
        }
      }
      for (int quad = 0; quad < kQuads; ++quad) sum.quads[quad] &= present.quads[quad];
      for (const uint32_t bits : line.nan_bits) {
        if (bits == 0) break;
        for (const Quad& quad : sum.quads) not_finite |= Quad((quad & bits) == bits);
      }
      out = store(sum, line.word_bytes, out);
    }
  }
  return !(not_finite[0] | not_finite[1] | not_finite[2] | not_finite[3]);
}

}  // namespace tokenmill
