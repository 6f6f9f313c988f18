// Attention over one segment of the paged cache. Each key and value that is loaded serves a tile
// of query rows: the heads that share it, and neighbouring tokens.
#pragma once

#include "kernels/activations.h"
#include "simd/elements.h"

namespace tokenmill::TOKENMILL_ISA {

constexpr int kQueryTile = 6;
constexpr int kCacheVectors = kRegisters == 32 ? 4 : 2;

using SegmentScores = float[kSegmentTokens];

template <class Element>
constexpr bool kHasScales = Element::kBytes == 1;

enum CacheHalf { kKeys, kValues };

// In a head's share of a page of bytes.
TOKENMILL_INLINE int scales_offset(int dim, CacheHalf half) {
  return kPageTokens * (2 * dim + half * sizeof(float));
}

// Calls put(i, lanes) with each vector of a head as it is cached. Returns the scale.
template <class Element, class Put>
TOKENMILL_INLINE float narrow_head(const float* head, int head_size, int dim, Put put) {
  const auto lanes = [&](int i) { return load_up_to(head + i, head_size - i); };
  if constexpr (kHasScales<Element>) {
    I32 largest_bits{};
    for (int i = 0; i < dim; i += kLanes)
      largest_bits = max(largest_bits, magnitude_bits(lanes(i)));
    const ByteScale scale(max_lane(largest_bits));
    for (int i = 0; i < dim; i += kLanes) put(i, to_bytes(scale.round(lanes(i))));
    return scale.step;
  } else {
    for (int i = 0; i < dim; i += kLanes) put(i, to_f16(lanes(i)));
    return 1;
  }
}

template <class Element>
void cache_token(const float* key, const float* value, int head_size, int dim, int slot,
                 uint8_t* page) {
  constexpr int kBytes = Element::kBytes;
  const float key_scale = narrow_head<Element>(key, head_size, dim, [&](int i, auto lanes) {
    for (int lane = 0; lane < kLanes; ++lane) {
      store(page + ((i + lane) * kPageTokens + slot) * kBytes, lanes[lane]);
    }
  });
  const float value_scale = narrow_head<Element>(value, head_size, dim, [&](int i, auto lanes) {
    store(page + ((kPageTokens + slot) * dim + i) * kBytes, lanes);
  });
  if constexpr (kHasScales<Element>) {
    store(page + scales_offset(dim, kKeys) + slot * sizeof(float), key_scale);
    store(page + scales_offset(dim, kValues) + slot * sizeof(float), value_scale);
  }
}

// Multiplies each position's score or weight by the scale of its key or value.
inline void apply_scales(const AttentionSegment& segment, CacheHalf half, const AttentionRow& view,
                         float* scores) {
  for (int i = view.begin / kLanes * kLanes; i < view.end; i += kLanes) {
    const uint8_t* scales = segment.pages[i / kPageTokens] + scales_offset(segment.dim, half);
    store(scores + i, load<F32>(scores + i) * load<F32>(scales + i % kPageTokens * sizeof(float)));
  }
}

// sums[row][v] += factors[row * stride] * (the elements at vectors[v], from `offset` on)
template <class Element, int kRows, int kVectors>
TOKENMILL_INLINE void add_outer_product(const float* factors, int stride,
                                        const uint8_t* const (&vectors)[kVectors], int offset,
                                        F32 (&sums)[kRows][kVectors]) {
  F32 cached[kVectors];
  TOKENMILL_UNROLL
  for (int v = 0; v < kVectors; ++v)
    cached[v] = Element::widen(vectors[v] + offset * Element::kBytes);
  TOKENMILL_UNROLL
  for (int row = 0; row < kRows; ++row) {
    const F32 factor = splat(factors[row * stride]);
    TOKENMILL_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[row][v] = fma(factor, cached[v], sums[row][v]);
  }
}

// Scores whole vectors of positions; those outside the range are garbage that nobody reads.
template <class Element, int kRows>
void score_keys(const float* queries, int dim, const uint8_t* const* pages, int begin, int count,
                SegmentScores* scores) {
  constexpr int kStride = kCacheVectors * kLanes;
  constexpr int kLine = kPageTokens * Element::kBytes;
  const int last_page = (count - 1) / kPageTokens;
  const auto keys_at = [&](int position) {
    return pages[min(position / kPageTokens, last_page)] + position % kPageTokens * Element::kBytes;
  };
  for (int start = begin / kStride * kStride; start < count; start += kStride) {
    const uint8_t* keys[kCacheVectors];
    const uint8_t* next_keys[kCacheVectors];
    for (int v = 0; v < kCacheVectors; ++v) {
      keys[v] = keys_at(start + v * kLanes);
      next_keys[v] = keys_at(start + (kCacheVectors + v) * kLanes);
    }
    F32 sums[kRows][kCacheVectors] = {};
    for (int i = 0; i < dim; ++i) {
      add_outer_product<Element>(queries + i, dim, keys, i * kPageTokens, sums);
      // Pages are scattered, so the processor cannot guess the next keys or these values.
      TOKENMILL_UNROLL
      for (int v = 0; v < kCacheVectors; ++v) {
        __builtin_prefetch(i % 2 ? keys[v] + (dim + i) * kLine : next_keys[v] + i * kLine);
      }
    }
    TOKENMILL_UNROLL
    for (int row = 0; row < kRows; ++row) {
      TOKENMILL_UNROLL
      for (int v = 0; v < kCacheVectors; ++v) store(scores[row] + start + v * kLanes, sums[row][v]);
    }
  }
}

inline void adjust_scores(const AttentionSegment& segment, const AttentionRow& view,
                          float* scores) {
  if (const float cap = segment.softcap; cap != 0) {
    for (int i = view.begin / kLanes * kLanes; i < view.end; i += kLanes) {
      store(scores + i, tanh(load<F32>(scores + i) / cap) * cap);
    }
  }
  if (view.slope != 0) {
    for (int i = view.begin; i < view.end; ++i) scores[i] += view.slope * (i - view.position);
  }
  if (view.biases) {
    for (int i = view.begin; i < view.end; ++i) {
      scores[i] += view.biases[min(segment.furthest, max(-segment.furthest, i - view.position))];
    }
  }
}

// Turns scores into weights, and starts the row's partial result. That of an empty range changes
// nothing when it is merged.
inline void weigh_scores(float* scores, const AttentionRow& view, int dim, float* partial) {
  const int first = view.begin / kLanes * kLanes, count = view.end;
  for (int i = first; i < view.begin; ++i) scores[i] = -kInfinity;
  for (int i = count; i % kLanes != 0; ++i) scores[i] = -kInfinity;
  F32 peaks = splat(-__FLT_MAX__);
  for (int i = first; i < count; i += kLanes) peaks = max(peaks, load<F32>(scores + i));
  const float peak = max_lane(peaks);
  F32 total{};
  for (int i = first; i < count; i += kLanes) {
    const F32 weights = exp(load<F32>(scores + i) - peak);
    store(scores + i, weights);
    total += weights;
  }
  for (int i = 0; i < dim; i += kLanes) store(partial + i, F32{});
  partial[dim] = peak;
  partial[dim + 1] = sum_lanes(total);
}

template <class Element, int kRows, int kVectors>
void add_value_columns(const SegmentScores* weights, int dim, const uint8_t* const* pages,
                       int begin, int end, int column, float* partials) {
  const auto sum_at = [&](int row, int v) {
    return partials + row * (dim + kPartialExtra) + column + v * kLanes;
  };
  F32 sums[kRows][kVectors];
  TOKENMILL_UNROLL
  for (int row = 0; row < kRows; ++row) {
    TOKENMILL_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[row][v] = load<F32>(sum_at(row, v));
  }
  for (unsigned position = begin; position < static_cast<unsigned>(end); ++position) {
    const uint8_t* first =
        pages[position / kPageTokens] +
        ((kPageTokens + position % kPageTokens) * dim + column) * Element::kBytes;
    const uint8_t* values[kVectors];
    TOKENMILL_UNROLL
    for (int v = 0; v < kVectors; ++v) values[v] = first + v * kLanes * Element::kBytes;
    add_outer_product<Element>(weights[0] + position, kSegmentTokens, values, 0, sums);
  }
  TOKENMILL_UNROLL
  for (int row = 0; row < kRows; ++row) {
    TOKENMILL_UNROLL
    for (int v = 0; v < kVectors; ++v) store(sum_at(row, v), sums[row][v]);
  }
}

template <class Element, int kRows>
void add_values(const SegmentScores* weights, int dim, const uint8_t* const* pages, int begin,
                int end, float* partials) {
  if (begin >= end) return;
  int column = 0;
  for (; column + kCacheVectors * kLanes <= dim; column += kCacheVectors * kLanes) {
    add_value_columns<Element, kRows, kCacheVectors>(weights, dim, pages, begin, end, column,
                                                     partials);
  }
  for (; column < dim; column += kLanes) {
    add_value_columns<Element, kRows, 1>(weights, dim, pages, begin, end, column, partials);
  }
}

template <class Element, int kRows>
void attend_tile(const AttentionSegment& segment, int first_row) {
  const int dim = segment.dim;
  const int partial_size = dim + kPartialExtra;
  const AttentionRow* views = segment.views + first_row;
  float* partials = segment.partials + first_row * partial_size;

  alignas(64) SegmentScores scores[kRows];
  score_keys<Element, kRows>(segment.queries + first_row * dim, dim, segment.pages, views[0].begin,
                             views[kRows - 1].end, scores);
  for (int row = 0; row < kRows; ++row) {
    if constexpr (kHasScales<Element>) apply_scales(segment, kKeys, views[row], scores[row]);
    adjust_scores(segment, views[row], scores[row]);
    weigh_scores(scores[row], views[row], dim, partials + row * partial_size);
    if constexpr (kHasScales<Element>) apply_scales(segment, kValues, views[row], scores[row]);
  }
  // A row never touches a value that it cannot see: a zero weight would not cancel a NaN. So only
  // the positions that all rows see are done together, between each row's own earlier and later
  // ones.
  const auto add_own = [&](int row, int begin, int end) {
    add_values<Element, 1>(scores + row, dim, segment.pages, begin, end,
                           partials + row * partial_size);
  };
  const int shared_begin = views[kRows - 1].begin;
  const int shared_end = max(shared_begin, views[0].end);
  for (int row = 0; row < kRows; ++row)
    add_own(row, views[row].begin, min(shared_begin, views[row].end));
  add_values<Element, kRows>(scores, dim, segment.pages, shared_begin, shared_end, partials);
  for (int row = 0; row < kRows; ++row) add_own(row, shared_end, views[row].end);
}

template <class Element>
void attend(const AttentionSegment& segment) {
  for (int row = 0; row < segment.rows; row += kQueryTile) {
    with_constant<kQueryTile>(segment.rows - row,
                              [&](auto rows) { attend_tile<Element, rows.value>(segment, row); });
  }
}

inline void merge_partial(const float* partial, int dim, float* total) {
  const float peak = max(partial[dim], total[dim]);
  const F32 old_share = exp(splat(total[dim] - peak));
  const F32 new_share = exp(splat(partial[dim] - peak));
  for (int i = 0; i < dim; i += kLanes) {
    store(total + i, load<F32>(total + i) * old_share + load<F32>(partial + i) * new_share);
  }
  total[dim] = peak;
  total[dim + 1] = total[dim + 1] * old_share[0] + partial[dim + 1] * new_share[0];
}

inline void finish_attention(const float* total, int dim, int head_size, float* out) {
  const float factor = 1.0f / total[dim + 1];
  for (int i = 0; i < head_size; i += kLanes) {
    store_up_to(out + i, load<F32>(total + i) * factor, head_size - i);
  }
}

}  // namespace tokenmill::TOKENMILL_ISA
