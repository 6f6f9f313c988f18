// Attention over one segment of a cache of half floats. Each key and value that is loaded serves a
// tile of query rows: the heads that share it, and neighbouring tokens.
#pragma once

#include "kernels/attention_segment.h"

namespace tokenmill::TOKENMILL_ISA {

// How many vectors of the cache are read at once, so that `rows` queries' sums fit in registers.
constexpr int cache_vectors(int rows) { return kRegisters == 32 || rows <= 3 ? 4 : 2; }

// A segment outgrows the first-level cache, so each tile fetches it again, so many pages ahead.
constexpr int kPagesAhead = 2;

using SegmentScores = float[kSegmentTokens];

inline void prepare_float_query(const float* query, float scale, const HeadShape& shape, int row,
                                void* queries) {
  float* own = static_cast<float*>(queries) + row * shape.key_dim;
  for (int i = 0; i < shape.key_dim; i += kLanes) {
    store(own + i, load_up_to(query + i, shape.key_size - i) * scale);
  }
}

// sums[row][v] += factors[row * stride] * (the elements at vectors[v], from `offset` on)
template <class Element, int kRows, int kVectors>
TOKENMILL_INLINE void add_outer_product(const float* factors, ptrdiff_t stride,
                                        const uint8_t* const (&vectors)[kVectors], ptrdiff_t offset,
                                        F32 (&sums)[kRows][kVectors]) {
  const auto cached = [&](int v) { return Element::widen(vectors[v] + offset * Element::kBytes); };
  // Beside the sums, the registers hold only the shorter side.
  if constexpr (kRows < kVectors) {
    F32 held[kRows];
    TOKENMILL_UNROLL
    for (int row = 0; row < kRows; ++row) held[row] = splat(factors[row * stride]);
    TOKENMILL_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const F32 elements = cached(v);
      TOKENMILL_UNROLL
      for (int row = 0; row < kRows; ++row) sums[row][v] = fma(held[row], elements, sums[row][v]);
    }
  } else {
    F32 held[kVectors];
    TOKENMILL_UNROLL
    for (int v = 0; v < kVectors; ++v) held[v] = cached(v);
    TOKENMILL_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const F32 factor = splat(factors[row * stride]);
      TOKENMILL_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[row][v] = fma(factor, held[v], sums[row][v]);
    }
  }
}

// Scores whole vectors of positions; those outside the range are garbage that nobody reads.
template <int kRows>
void score_keys(const AttentionSegment& segment, const float* queries, int begin, int end,
                SegmentScores* scores, Prefetcher& prefetcher) {
  constexpr int kCacheVectors = cache_vectors(kRows);
  constexpr int kStride = kCacheVectors * kLanes;
  constexpr int kLineDims = kCacheLine / (kPageTokens * Float16::kBytes);
  const int dim = segment.key_dim, last_page = (end - 1) / kPageTokens;
  for (int start = begin / kStride * kStride; start < end; start += kStride) {
    const uint8_t* keys[kCacheVectors];
    const uint8_t* ahead[kCacheVectors];
    TOKENMILL_UNROLL
    for (int v = 0; v < kCacheVectors; ++v) {
      const unsigned position = start + v * kLanes;
      const int page = min<int>(position / kPageTokens, last_page);
      keys[v] = segment.pages[page] + position % kPageTokens * Float16::kBytes;
      ahead[v] = segment.pages[min(page + kPagesAhead, last_page)];
    }
    F32 sums[kRows][kCacheVectors] = {};
    for (ptrdiff_t first = 0; first < dim; first += kHeadPadding) {
      prefetcher.advance(kCacheVectors);
      _Pragma("GCC unroll 1") for (ptrdiff_t line = first; line < first + kHeadPadding;
                                   line += kLineDims) {
        TOKENMILL_UNROLL
        for (int v = 0; v < kCacheVectors; v += kPageTokens / kLanes) {
          __builtin_prefetch(ahead[v] + line * kPageTokens * Float16::kBytes);
        }
        TOKENMILL_UNROLL
        for (ptrdiff_t i = 0; i < kLineDims; ++i) {
          add_outer_product<Float16>(queries + line + i, dim, keys, (line + i) * kPageTokens, sums);
        }
      }
    }
    TOKENMILL_UNROLL
    for (int row = 0; row < kRows; ++row) {
      TOKENMILL_UNROLL
      for (int v = 0; v < kCacheVectors; ++v) store(scores[row] + start + v * kLanes, sums[row][v]);
    }
  }
}

// Turns scores into weights, and starts the row's partial result. That of an empty range changes
// nothing when it is merged.
TOKENMILL_INLINE void weigh_scores(float* scores, const AttentionRow& view, int dim,
                                   float* partial) {
  const float peak = mask_scores(scores, view);
  F32 total{};
  for (int start = first_run(view); start < view.end; start += kRunPlaces) {
    Run weights;
    exponentiate_scores(scores + start, peak, kFinePowerTerms, weights);
    TOKENMILL_UNROLL
    for (int v = 0; v < kRunVectors; ++v) store(scores + start + v * kLanes, weights[v]);
    total += sum_of_run(weights);
  }
  for (int i = 0; i < dim; i += kLanes) store(partial + i, F32{});
  partial[dim] = peak;
  partial[dim + 1] = sum_lanes(total);
}

template <int kRows, int kVectors>
void add_value_columns(const AttentionSegment& segment, const SegmentScores* weights, int begin,
                       int end, int column, float* partials, Prefetcher& prefetcher) {
  const int dim = segment.value_dim;
  const auto sum_at = [&](int row, int v) {
    return partials + row * (dim + kPartialExtra) + column + v * kLanes;
  };
  F32 sums[kRows][kVectors];
  TOKENMILL_UNROLL
  for (int row = 0; row < kRows; ++row) {
    TOKENMILL_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[row][v] = load<F32>(sum_at(row, v));
  }
  constexpr int kBytes = Float16::kBytes;
  for (ptrdiff_t position = begin; position < end;) {
    prefetcher.advance(kVectors);
    const ptrdiff_t page = position / kPageTokens;
    const ptrdiff_t stop = min<ptrdiff_t>(end, (page + 1) * kPageTokens);
    const ptrdiff_t first = kPageTokens * segment.key_dim + position % kPageTokens * dim + column;
    const uint8_t* value = segment.pages[page] + first * kBytes;
    const uint8_t* ahead =
        segment.pages[min<ptrdiff_t>(page + kPagesAhead, (end - 1) / kPageTokens)] + first * kBytes;
    for (; position < stop; ++position, value += dim * kBytes, ahead += dim * kBytes) {
      const uint8_t* values[kVectors];
      TOKENMILL_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        values[v] = value + v * kLanes * kBytes;
        if (v * kLanes * kBytes % kCacheLine == 0) __builtin_prefetch(ahead + v * kLanes * kBytes);
      }
      add_outer_product<Float16>(weights[0] + position, kSegmentTokens, values, 0, sums);
    }
  }
  TOKENMILL_UNROLL
  for (int row = 0; row < kRows; ++row) {
    TOKENMILL_UNROLL
    for (int v = 0; v < kVectors; ++v) store(sum_at(row, v), sums[row][v]);
  }
}

template <int kRows>
void add_values(const AttentionSegment& segment, const SegmentScores* weights, int begin, int end,
                float* partials, Prefetcher& prefetcher) {
  constexpr int kVectors = cache_vectors(kRows);
  if (begin >= end) return;
  int column = 0;
  for (; column + kVectors * kLanes <= segment.value_dim; column += kVectors * kLanes) {
    add_value_columns<kRows, kVectors>(segment, weights, begin, end, column, partials, prefetcher);
  }
  for (; column < segment.value_dim; column += kLanes) {
    add_value_columns<kRows, 1>(segment, weights, begin, end, column, partials, prefetcher);
  }
}

template <int kRows>
void attend_tile(const AttentionSegment& segment, int first_row, Prefetcher& prefetcher) {
  const int dim = segment.value_dim;
  const int partial_size = dim + kPartialExtra;
  const AttentionRow* views = segment.views + first_row;
  const float* queries = static_cast<const float*>(segment.queries) + first_row * segment.key_dim;
  float* partials = segment.partials + first_row * partial_size;

  alignas(64) SegmentScores scores[kRows];
  score_keys<kRows>(segment, queries, views[0].begin, views[kRows - 1].end, scores, prefetcher);
  for (int row = 0; row < kRows; ++row) {
    adjust_scores(segment, views[row], scores[row]);
    weigh_scores(scores[row], views[row], dim, partials + row * partial_size);
  }
  // A row never touches a value that it cannot see: a zero weight would not cancel a NaN. So only
  // the positions that all rows see are done together, between each row's own earlier and later
  // ones.
  const auto add_own = [&](int row, int begin, int end) {
    add_values<1>(segment, scores + row, begin, end, partials + row * partial_size, prefetcher);
  };
  const int shared_begin = views[kRows - 1].begin;
  const int shared_end = max(shared_begin, views[0].end);
  for (int row = 0; row < kRows; ++row)
    add_own(row, views[row].begin, min(shared_begin, views[row].end));
  add_values<kRows>(segment, scores, shared_begin, shared_end, partials, prefetcher);
  for (int row = 0; row < kRows; ++row) add_own(row, shared_end, views[row].end);
}

inline void attend_floats(const AttentionSegment& segment) {
  const int tiles = (segment.rows + kQueryTile - 1) / kQueryTile;
  const int pages = seen_pages(segment.views, segment.rows).count();
  Prefetcher prefetcher(segment.next,
                        tiles * pages * (segment.key_dim + segment.value_dim) / kLanes);
  for (int row = 0; row < segment.rows; row += kQueryTile) {
    with_constant<kQueryTile>(
        segment.rows - row, [&](auto rows) { attend_tile<rows.value>(segment, row, prefetcher); });
  }
}

}  // namespace tokenmill::TOKENMILL_ISA
