// Attention over one segment of a cache of integers. Queries and softmax weights are rounded to 16
// bits, each row with a scale of its own, since x86 multiplies twice as many words as floats at
// once. The sums are exact, so no result depends on the rows that are computed with it.
//
// Both products have the same shape. The cache is made of blocks of 16 terms for 16 lanes: of a
// key's elements for 16 tokens, or of tokens for 16 elements of a value.
#pragma once

#include "kernels/attention_formats.h"

namespace tokenmill::TOKENMILL_ISA {

constexpr int kBlockSide = 16;
static_assert(kBlockSide == kPageTokens && kBlockSide == kHeadPadding);

// A tile is so many query rows by so many blocks, whose sums fill three quarters of the registers.
constexpr int kBlockVectors = kBlockSide / kLanes;
constexpr int kWordTileBlocks = kBlockVectors == 1 ? 4 : 1;
constexpr int kWordTileVectors = kWordTileBlocks * kBlockVectors;
constexpr int kWordTileRows = kRegisters * 3 / 4 / WordDot::kRegistersUsed / kWordTileVectors;
static_assert(kWordTileRows <= kQueryTile);

// What a tile's rows multiply one block by.
struct alignas(32) BlockFactors {
  int16_t rows[kWordTileRows][kBlockSide];
};

using TileBlocks = const uint8_t* [kWordTileBlocks];

template <class Format, int kRows>
TOKENMILL_INLINE void multiply_blocks(const BlockFactors& factors, const TileBlocks& blocks,
                                      WordDot (&sums)[kRows][kWordTileVectors]) {
  TOKENMILL_UNROLL
  for (int term = 0; term < kBlockSide; term += 2) {
    I16 held[kWordTileVectors];
    TOKENMILL_UNROLL
    for (int v = 0; v < kWordTileVectors; ++v) {
      const int element = term * kBlockSide + v % kBlockVectors * 2 * kLanes;
      held[v] = Format::words(blocks[v / kBlockVectors] + element * Format::kBytes);
      keep_in_register(held[v]);
    }
    TOKENMILL_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const I16 pair = (I16)splat(load<int32_t>(&factors.rows[row][term]));
      TOKENMILL_UNROLL
      for (int v = 0; v < kWordTileVectors; ++v) sums[row][v].add(pair, held[v]);
    }
  }
}

// A tile of prepared queries is their scales, in the room of one BlockFactors, and then their
// words.
TOKENMILL_INLINE int query_tile_start(int row, int dim) {
  return row / kWordTileRows * (1 + dim / kBlockSide);
}

inline void round_query(const Head& query, float scale, float largest_norm, int dim, int row,
                        void* queries) {
  BlockFactors* tile = static_cast<BlockFactors*>(queries) + query_tile_start(row, dim);
  const float own_scale = word_scale(query, largest_norm), factor = factor_of(own_scale);
  store(tile->rows[row % kWordTileRows], own_scale * scale);
  for (int i = 0; i < dim; i += kLanes) {
    store(&tile[1 + i / kBlockSide].rows[row % kWordTileRows][i % kBlockSide],
          round_to_words(query.lanes(i) * factor));
  }
}

inline void prepare_integer_query(const float* query, float scale, const HeadShape& shape, int row,
                                  void* queries) {
  round_query({query, shape.key_size, 0}, scale, kLargestNorm, shape.key_dim, row, queries);
}

// Works through a segment in groups of rows. While one page of keys, or one column of values, is in
// the first-level cache, all the tiles of a group use it.
template <class Format>
class IntegerAttention {
 public:
  explicit IntegerAttention(const AttentionSegment& segment)
      : segment_(segment),
        layout_{segment.key_dim, segment.value_dim},
        prefetcher_(segment.next, total_work()) {}

  void run() {
    const PageRange all = seen_pages(segment_.views, segment_.rows);
    for (int page = all.begin; page < all.end; ++page) {
      __builtin_memcpy(value_scales_ + page * kPageTokens,
                       segment_.pages[page] + layout_.scale(kValues, 0),
                       kPageTokens * sizeof(float));
    }
    for (first_row_ = 0; first_row_ < segment_.rows; first_row_ += kGroupRows) {
      const int rows = min(kGroupRows, segment_.rows - first_row_);
      pages_ = seen_pages(segment_.views + first_row_, rows);
      for (int page = pages_.begin; page < pages_.end; page += kWordTileBlocks) {
        for_tiles(rows, [&](int row, auto count) { score<count.value>(row, page); });
      }
      // Each of these steps ends in a slow reduction, which the next row's work hides.
      for (int row = 0; row < rows; ++row) find_peak(row);
      for (int row = 0; row < rows; ++row) weigh(row);
      for (int row = 0; row < rows; ++row) round_weights(row);
      for (int column = 0; column < segment_.value_dim; column += kWordTileBlocks * kBlockSide) {
        for_tiles(rows, [&](int row, auto count) { add_values<count.value>(row, column); });
      }
    }
  }

 private:
  static constexpr int kGroupRows = 24;
  static constexpr int kBlockBytes = kBlockSide * kBlockSide * Format::kBytes;
  // For the prefetcher, a block of a tile is one unit of work, and a row's softmax is so many.
  static constexpr int kSoftmaxWork = 4;

  int total_work() const {
    const int tiles = (segment_.rows + kWordTileRows - 1) / kWordTileRows;
    const int page_blocks = (segment_.key_dim + segment_.value_dim) / kBlockSide;
    const int pages = seen_pages(segment_.views, segment_.rows).count();
    return tiles * pages * page_blocks + segment_.rows * kSoftmaxWork;
  }

  static TOKENMILL_INLINE void for_tiles(int rows, auto body) {
    for (int row = 0; row < rows; row += kWordTileRows) {
      with_constant<kWordTileRows>(rows - row, [&](auto count) { body(row, count); });
    }
  }

  float* partial(int row) const {
    return segment_.partials + (first_row_ + row) * (segment_.value_dim + kPartialExtra);
  }

  template <int kRows>
  __attribute__((noinline)) void score(int first, int page) {
    const BlockFactors* tile = static_cast<const BlockFactors*>(segment_.queries) +
                               query_tile_start(first_row_ + first, segment_.key_dim);
    // Past the last page, a tile repeats it.
    TileBlocks blocks;
    TOKENMILL_UNROLL
    for (int i = 0; i < kWordTileBlocks; ++i)
      blocks[i] = segment_.pages[min(page + i, pages_.end - 1)];
    WordDot sums[kRows][kWordTileVectors] = {};
    for (int block = 1, last = segment_.key_dim / kBlockSide; block <= last; ++block) {
      prefetcher_.advance(kWordTileBlocks);
      multiply_blocks<Format>(tile[block], blocks, sums);
      TOKENMILL_UNROLL
      for (const uint8_t*& keys : blocks) keys += kBlockBytes;
    }
    TOKENMILL_UNROLL
    for (int v = 0; v < kWordTileVectors; ++v) {
      // The keys' scales follow their last block.
      const F32 key_scales = load<F32>(blocks[v / kBlockVectors] + v % kBlockVectors * sizeof(F32));
      TOKENMILL_UNROLL
      for (int row = 0; row < kRows; ++row) {
        store(scores_[first + row] + page * kPageTokens + v * kLanes,
              to_float(sums[row][v].finish()) * key_scales * load<float>(tile->rows[row]));
      }
    }
  }

  void find_peak(int row) {
    const AttentionRow view = segment_.views[first_row_ + row];
    adjust_scores(segment_, view, scores_[row]);
    partial(row)[segment_.value_dim] = mask_scores(scores_[row], view);
  }

  // Turns a row's scores into the weights of the values' integers.
  void weigh(int row) {
    prefetcher_.advance(kSoftmaxWork);
    const AttentionRow view = segment_.views[first_row_ + row];
    float* scores = scores_[row];
    const float peak = partial(row)[segment_.value_dim];
    F32 total{}, sum{}, largest{};
    for (int start = first_run(view); start < view.end; start += kRunPlaces) {
      Run weights;
      exponentiate_scores(scores + start, peak, kCoarsePowerTerms, weights);
      total += sum_of_run(weights);
      TOKENMILL_UNROLL
      for (int v = 0; v < kRunVectors; ++v)
        weights[v] *= load<F32>(value_scales_ + start + v * kLanes);
      // An unseen place may hold anything, and no weight would cancel a NaN.
      if (!sees_whole_run(view, start)) {
        TOKENMILL_UNROLL
        for (int v = 0; v < kRunVectors; ++v)
          weights[v] = where_seen(view, start + v * kLanes, weights[v], 0);
      }
      TOKENMILL_UNROLL
      for (int v = 0; v < kRunVectors; ++v) store(scores + start + v * kLanes, weights[v]);
      sum += sum_of_run(weights);
      largest = max(largest, max_of_run(weights));
    }
    partial(row)[segment_.value_dim + 1] = sum_lanes(total);
    weight_scales_[row] =
        max(max_lane(largest) * (1 / kLargestWord), sum_lanes(sum) * (1 / kLargestWeightSum));
  }

  // The weights are zero in the pages that only other rows of the group see.
  void round_weights(int row) {
    const PageRange own = seen_pages(segment_.views + first_row_ + row, 1);
    const float factor = factor_of(weight_scales_[row]);
    BlockFactors* tile = weights_[row / kWordTileRows];
    const int place = row % kWordTileRows;
    const auto clear = [&](int begin, int end) {
      for (int page = begin; page < end; ++page)
        __builtin_memset(tile[page].rows[place], 0, sizeof tile->rows[0]);
    };
    clear(pages_.begin, own.begin);
    for (int page = own.begin; page < own.end; ++page) {
      const float* weights = scores_[row] + page * kPageTokens;
      TOKENMILL_UNROLL
      for (int i = 0; i < kPageTokens; i += kLanes) {
        store(tile[page].rows[place] + i, round_to_words(load<F32>(weights + i) * factor));
      }
    }
    clear(own.end, pages_.end);
  }

  template <int kRows>
  __attribute__((noinline)) void add_values(int first, int column) {
    // Past the last column, a tile repeats its block.
    int columns[kWordTileBlocks];
    ptrdiff_t offsets[kWordTileBlocks];
    TOKENMILL_UNROLL
    for (int i = 0; i < kWordTileBlocks; ++i) {
      columns[i] = min(column + i * kBlockSide, segment_.value_dim - kBlockSide);
      offsets[i] = layout_.value(0, 0) + columns[i] / kBlockSide * kBlockBytes;
    }
    const BlockFactors* tile = weights_[first / kWordTileRows];
    WordDot sums[kRows][kWordTileVectors] = {};
    for (int page = pages_.begin; page < pages_.end; ++page) {
      prefetcher_.advance(kWordTileBlocks);
      TileBlocks blocks;
      TOKENMILL_UNROLL
      for (int i = 0; i < kWordTileBlocks; ++i) blocks[i] = segment_.pages[page] + offsets[i];
      multiply_blocks<Format>(tile[page], blocks, sums);
    }
    TOKENMILL_UNROLL
    for (int row = 0; row < kRows; ++row) {
      float* out = partial(first + row);
      const float scale = weight_scales_[first + row];
      TOKENMILL_UNROLL
      for (int v = 0; v < kWordTileVectors; ++v) {
        store(out + columns[v / kBlockVectors] + v % kBlockVectors * kLanes,
              to_float(sums[row][v].finish()) * scale);
      }
    }
  }

  const AttentionSegment segment_;
  const PageLayout<Format> layout_;
  Prefetcher prefetcher_;
  int first_row_;    // of the group
  PageRange pages_;  // that the group sees
  alignas(64) float value_scales_[kSegmentTokens];
  // A row has room for a tile's repeated pages, which also spreads the rows over the cache's sets.
  alignas(64) float scores_[kGroupRows][kSegmentTokens + kWordTileBlocks * kPageTokens];
  BlockFactors weights_[kGroupRows / kWordTileRows][kSegmentPages];
  float weight_scales_[kGroupRows];
};

template <class Format>
void attend_integers(const AttentionSegment& segment) {
  IntegerAttention<Format>(segment).run();
}

}  // namespace tokenmill::TOKENMILL_ISA
