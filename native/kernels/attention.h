// Attention over one segment of the paged cache. Each key and value that is loaded serves a tile
// of query rows: the heads that share it, and neighbouring tokens.
#pragma once

#include "kernels/activations.h"
#include "kernels/streaming.h"

namespace tokenmill::TOKENMILL_ISA {

constexpr int kQueryTile = 6;

// How many vectors of the cache are read at once, so that `rows` queries' sums fit in registers.
constexpr int cache_vectors(int rows) { return kRegisters == 32 || rows <= 3 ? 4 : 2; }

using SegmentScores = float[kSegmentTokens];

template <class Element>
constexpr bool kHasScales = Element::kBytes == 1;

enum CacheHalf { kKeys, kValues };

// Pages lie scattered, so the processor cannot guess them. The keys of all pages are read, and then
// their values. While a place in one of those halves is read, the same place in a later one is
// fetched.
struct Pages {
  Pages(const uint8_t* const* own, int count, int key_bytes, const uint8_t* const* next)
      : own(own), key_bytes(key_bytes) {
    const int lead = min(count, kPagesAhead);
    for (int page = 0; page < count; ++page) {
      const int later = page + lead;
      ahead[kKeys][page] = later < count ? own[later] : own[later - count] + key_bytes;
      ahead[kValues][page] = later < count ? own[later] + key_bytes : next[later - count];
    }
  }

  const uint8_t* const* own;
  ptrdiff_t key_bytes;  // of one page, after which its values begin
  const uint8_t* ahead[2][kSegmentPages];
};

// Where the scales of the keys or values begin, in bytes, within a head's share of a q8 page.
// `dims` is the sum of a key's and a value's.
TOKENMILL_INLINE int scales_offset(int dims, CacheHalf half) {
  return kPageTokens * (dims + half * sizeof(float));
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
void cache_token(const float* key, const float* value, const HeadShape& shape, int slot,
                 uint8_t* page) {
  constexpr int kBytes = Element::kBytes;
  const int key_dim = shape.key_dim, value_dim = shape.value_dim;
  // A key is a column through many lines, whose stores would each wait for memory in turn.
  for (int offset = 0; offset < key_dim * kPageTokens * kBytes; offset += kCacheLine) {
    __builtin_prefetch(page + offset, 1);
  }
  const float key_scale =
      narrow_head<Element>(key, shape.key_size, key_dim, [&](int i, auto lanes) {
        for (int lane = 0; lane < kLanes; ++lane) {
          store(page + ((i + lane) * kPageTokens + slot) * kBytes, lanes[lane]);
        }
      });
  const float value_scale =
      narrow_head<Element>(value, shape.value_size, value_dim, [&](int i, auto lanes) {
        store(page + (kPageTokens * key_dim + slot * value_dim + i) * kBytes, lanes);
      });
  if constexpr (kHasScales<Element>) {
    store(page + scales_offset(key_dim + value_dim, kKeys) + slot * sizeof(float), key_scale);
    store(page + scales_offset(key_dim + value_dim, kValues) + slot * sizeof(float), value_scale);
  }
}

// Multiplies each position's score or weight by the scale of its key or value.
inline void apply_scales(const AttentionSegment& segment, CacheHalf half, const AttentionRow& view,
                         float* scores) {
  const int offset = scales_offset(segment.key_dim + segment.value_dim, half);
  for (int i = view.begin / kLanes * kLanes; i < view.end; i += kLanes) {
    const uint8_t* scales = segment.pages[i / kPageTokens] + offset;
    store(scores + i, load<F32>(scores + i) * load<F32>(scales + i % kPageTokens * sizeof(float)));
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
template <class Element, int kRows>
void score_keys(const float* queries, int dim, const Pages& pages, int begin, int count,
                SegmentScores* scores) {
  constexpr int kCacheVectors = cache_vectors(kRows);
  constexpr int kStride = kCacheVectors * kLanes;
  constexpr int kLineDims = kCacheLine / (kPageTokens * Element::kBytes);
  constexpr int kPageVectors = kPageTokens / kLanes;
  const int last_page = (count - 1) / kPageTokens;
  for (int start = begin / kStride * kStride; start < count; start += kStride) {
    const uint8_t* keys[kCacheVectors];
    const uint8_t* ahead[kCacheVectors];
    TOKENMILL_UNROLL
    for (int v = 0; v < kCacheVectors; ++v) {
      const unsigned position = start + v * kLanes;
      const int page = min<int>(position / kPageTokens, last_page);
      keys[v] = pages.own[page] + position % kPageTokens * Element::kBytes;
      ahead[v] = pages.ahead[kKeys][page];
    }
    F32 sums[kRows][kCacheVectors] = {};
    for (ptrdiff_t line = 0; line < dim; line += kLineDims) {
      TOKENMILL_UNROLL
      for (int v = 0; v < kCacheVectors; v += kPageVectors) {
        __builtin_prefetch(ahead[v] + line * kPageTokens * Element::kBytes);
      }
      TOKENMILL_UNROLL
      for (ptrdiff_t i = 0; i < kLineDims; ++i) {
        add_outer_product<Element>(queries + line + i, dim, keys, (line + i) * kPageTokens, sums);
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

// e^x for x up to 0, in half the instructions of `exp`. It stops at e^-55, which counts for nothing
// beside the peak's 1, and keeps the products clear of slow subnormal numbers. NaN stays NaN.
TOKENMILL_INLINE F32 weight_of(F32 x) {
  constexpr float kLog2E = 1.44269504f, kBiasedRounder = kRounder + 127;
  // Of 2^r for r within 0.5 of 0, fitted to a relative error of 1e-7.
  constexpr float kTerms[] = {0.00132647269f, 0.00967151266f, 0.0555073374f,
                              0.240222421f,   0.693146978f,   1.0f};
  const F32 bounded = max(splat(-55.0f), x);
  const F32 shifted = fma(bounded, splat(kLog2E), splat(kBiasedRounder));
  const F32 remainder = fma(bounded, splat(kLog2E), kBiasedRounder - shifted);
  return polynomial(kTerms, remainder) * (F32)((U32)shifted << 23);
}

// `count` is a multiple of kLanes. Two chains of comparisons take half as long as one.
TOKENMILL_INLINE float highest(const float* scores, int count) {
  F32 front = splat(-__FLT_MAX__), back = front;
  for (int i = 0, j = count - kLanes; i <= j; i += kLanes, j -= kLanes) {
    front = max(front, load<F32>(scores + i));
    back = max(back, load<F32>(scores + j));
  }
  return max_lane(max(front, back));
}

// Turns scores into weights, and starts the row's partial result. That of an empty range changes
// nothing when it is merged.
TOKENMILL_INLINE void weigh_scores(float* scores, const AttentionRow& view, int dim,
                                   float* partial) {
  const int first = view.begin / kLanes * kLanes, end = (view.end + kLanes - 1) / kLanes * kLanes;
  for (int i = first; i < view.begin; ++i) scores[i] = -kInfinity;
  for (int i = view.end; i < end; ++i) scores[i] = -kInfinity;
  const float peak = highest(scores + first, end - first);
  F32 total{};
  for (int i = first; i < end; i += kLanes) {
    const F32 weights = weight_of(load<F32>(scores + i) - peak);
    store(scores + i, weights);
    total += weights;
  }
  for (int i = 0; i < dim; i += kLanes) store(partial + i, F32{});
  partial[dim] = peak;
  partial[dim + 1] = sum_lanes(total);
}

template <class Element, int kRows, int kVectors>
void add_value_columns(const SegmentScores* weights, int dim, const Pages& pages, int begin,
                       int end, int column, float* partials) {
  const auto sum_at = [&](int row, int v) {
    return partials + row * (dim + kPartialExtra) + column + v * kLanes;
  };
  F32 sums[kRows][kVectors];
  TOKENMILL_UNROLL
  for (int row = 0; row < kRows; ++row) {
    TOKENMILL_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[row][v] = load<F32>(sum_at(row, v));
  }
  constexpr int kVectorBytes = kLanes * Element::kBytes;
  const ptrdiff_t value_bytes = dim * Element::kBytes;
  for (ptrdiff_t position = begin; position < end;) {
    const ptrdiff_t page = position / kPageTokens;
    const ptrdiff_t stop = min<ptrdiff_t>(end, (page + 1) * kPageTokens);
    const ptrdiff_t offset = position % kPageTokens * value_bytes + column * Element::kBytes;
    const uint8_t* value = pages.own[page] + pages.key_bytes + offset;
    const uint8_t* ahead = pages.ahead[kValues][page] + offset;
    for (; position < stop; ++position, value += value_bytes, ahead += value_bytes) {
      const uint8_t* values[kVectors];
      TOKENMILL_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        values[v] = value + v * kVectorBytes;
        if (v * kVectorBytes % kCacheLine == 0) __builtin_prefetch(ahead + v * kVectorBytes);
      }
      add_outer_product<Element>(weights[0] + position, kSegmentTokens, values, 0, sums);
    }
  }
  TOKENMILL_UNROLL
  for (int row = 0; row < kRows; ++row) {
    TOKENMILL_UNROLL
    for (int v = 0; v < kVectors; ++v) store(sum_at(row, v), sums[row][v]);
  }
}

template <class Element, int kRows>
void add_values(const SegmentScores* weights, int dim, const Pages& pages, int begin, int end,
                float* partials) {
  constexpr int kCacheVectors = cache_vectors(kRows);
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
void attend_tile(const AttentionSegment& segment, const Pages& pages, int first_row) {
  const int dim = segment.value_dim;
  const int partial_size = dim + kPartialExtra;
  const AttentionRow* views = segment.views + first_row;
  float* partials = segment.partials + first_row * partial_size;

  alignas(64) SegmentScores scores[kRows];
  score_keys<Element, kRows>(segment.queries + first_row * segment.key_dim, segment.key_dim, pages,
                             views[0].begin, views[kRows - 1].end, scores);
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
    add_values<Element, 1>(scores + row, dim, pages, begin, end, partials + row * partial_size);
  };
  const int shared_begin = views[kRows - 1].begin;
  const int shared_end = max(shared_begin, views[0].end);
  for (int row = 0; row < kRows; ++row)
    add_own(row, views[row].begin, min(shared_begin, views[row].end));
  add_values<Element, kRows>(scores, dim, pages, shared_begin, shared_end, partials);
  for (int row = 0; row < kRows; ++row) add_own(row, shared_end, views[row].end);
}

template <class Element>
void attend(const AttentionSegment& segment) {
  const int count = (segment.views[segment.rows - 1].end + kPageTokens - 1) / kPageTokens;
  const Pages pages(segment.pages, count, kPageTokens * segment.key_dim * Element::kBytes,
                    segment.next_pages);
  for (int row = 0; row < segment.rows; row += kQueryTile) {
    with_constant<kQueryTile>(segment.rows - row, [&](auto rows) {
      attend_tile<Element, rows.value>(segment, pages, row);
    });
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
