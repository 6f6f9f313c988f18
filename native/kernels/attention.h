// Attention over one segment of the paged cache. Each key and value that is loaded serves a tile
// of query rows: the heads that share it, and neighbouring tokens.
#pragma once

#include "kernels/kernels.h"
#include "simd/simd.h"

namespace tokenmill::TOKENMILL_ISA {

constexpr int kQueryTile = 6;
constexpr int kCacheVectors = kRegisters == 32 ? 4 : 2;

using SegmentScores = float[kSegmentTokens];

inline void cache_token(const float* key, const float* value, int head_size, int dim, int slot,
                        uint16_t* page) {
  uint16_t* values = page + (kPageTokens + slot) * dim;
  for (int i = 0; i < dim; i += kLanes) {
    const LaneU16 halves = to_f16(load_up_to(key + i, head_size - i));
    for (int lane = 0; lane < kLanes; ++lane) page[(i + lane) * kPageTokens + slot] = halves[lane];
    store(values + i, to_f16(load_up_to(value + i, head_size - i)));
  }
}

// sums[row][v] += factors[row * stride] * (the half floats at vectors[v])
template <int kRows, int kVectors>
TOKENMILL_INLINE void add_outer_product(const float* factors, int stride,
                                        const uint16_t* const (&vectors)[kVectors], int offset,
                                        F32 (&sums)[kRows][kVectors]) {
  F32 cached[kVectors];
  TOKENMILL_UNROLL
  for (int v = 0; v < kVectors; ++v) cached[v] = load_f16(vectors[v] + offset);
  TOKENMILL_UNROLL
  for (int row = 0; row < kRows; ++row) {
    const F32 factor = splat(factors[row * stride]);
    TOKENMILL_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[row][v] = fma(factor, cached[v], sums[row][v]);
  }
}

// Scores whole vectors of positions; those past `count` are garbage that nobody reads.
template <int kRows>
void score_keys(const float* queries, int dim, const uint16_t* const* pages, int count,
                SegmentScores* scores) {
  const int last_page = (count - 1) / kPageTokens;
  const auto keys_at = [&](int position) {
    return pages[min(position / kPageTokens, last_page)] + position % kPageTokens;
  };
  for (int start = 0; start < count; start += kCacheVectors * kLanes) {
    const uint16_t* keys[kCacheVectors];
    const uint16_t* next_keys[kCacheVectors];
    for (int v = 0; v < kCacheVectors; ++v) {
      keys[v] = keys_at(start + v * kLanes);
      next_keys[v] = keys_at(start + (kCacheVectors + v) * kLanes);
    }
    F32 sums[kRows][kCacheVectors] = {};
    for (int i = 0; i < dim; ++i) {
      add_outer_product(queries + i, dim, keys, i * kPageTokens, sums);
      // Pages are scattered, so the processor cannot guess the next keys or these values.
      TOKENMILL_UNROLL
      for (int v = 0; v < kCacheVectors; ++v) {
        __builtin_prefetch(i % 2 ? keys[v] + (dim + i) * kPageTokens
                                 : next_keys[v] + i * kPageTokens);
      }
    }
    TOKENMILL_UNROLL
    for (int row = 0; row < kRows; ++row) {
      TOKENMILL_UNROLL
      for (int v = 0; v < kCacheVectors; ++v) store(scores[row] + start + v * kLanes, sums[row][v]);
    }
  }
}

// Turns scores into weights, and starts the row's partial result.
inline void weigh_scores(float* scores, int count, int dim, float* partial) {
  for (int i = count; i % kLanes != 0; ++i) scores[i] = -kInfinity;
  F32 peaks = splat(-kInfinity);
  for (int i = 0; i < count; i += kLanes) peaks = max(peaks, load<F32>(scores + i));
  const float peak = max_lane(peaks);
  F32 total{};
  for (int i = 0; i < count; i += kLanes) {
    const F32 weights = exp(load<F32>(scores + i) - peak);
    store(scores + i, weights);
    total += weights;
  }
  for (int i = 0; i < dim; i += kLanes) store(partial + i, F32{});
  partial[dim] = peak;
  partial[dim + 1] = sum_lanes(total);
}

template <int kRows, int kVectors>
void add_value_columns(const SegmentScores* weights, int dim, const uint16_t* const* pages,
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
    const uint16_t* first =
        pages[position / kPageTokens] + (kPageTokens + position % kPageTokens) * dim + column;
    const uint16_t* values[kVectors];
    TOKENMILL_UNROLL
    for (int v = 0; v < kVectors; ++v) values[v] = first + v * kLanes;
    add_outer_product(weights[0] + position, kSegmentTokens, values, 0, sums);
  }
  TOKENMILL_UNROLL
  for (int row = 0; row < kRows; ++row) {
    TOKENMILL_UNROLL
    for (int v = 0; v < kVectors; ++v) store(sum_at(row, v), sums[row][v]);
  }
}

template <int kRows>
void add_values(const SegmentScores* weights, int dim, const uint16_t* const* pages, int begin,
                int end, float* partials) {
  if (begin == end) return;
  int column = 0;
  for (; column + kCacheVectors * kLanes <= dim; column += kCacheVectors * kLanes) {
    add_value_columns<kRows, kCacheVectors>(weights, dim, pages, begin, end, column, partials);
  }
  for (; column < dim; column += kLanes) {
    add_value_columns<kRows, 1>(weights, dim, pages, begin, end, column, partials);
  }
}

template <int kRows>
void attend_tile(const AttentionSegment& segment, int first_row) {
  const int dim = segment.dim;
  const int partial_size = dim + kPartialExtra;
  const int* visible = segment.visible + first_row;
  float* partials = segment.partials + first_row * partial_size;

  alignas(64) SegmentScores scores[kRows];
  score_keys<kRows>(segment.queries + first_row * dim, dim, segment.pages, visible[kRows - 1],
                    scores);
  for (int row = 0; row < kRows; ++row) {
    weigh_scores(scores[row], visible[row], dim, partials + row * partial_size);
  }
  add_values<kRows>(scores, dim, segment.pages, 0, visible[0], partials);
  // A row never touches a value that it cannot see: a zero weight would not cancel a NaN.
  for (int row = 1; row < kRows; ++row) {
    add_values<1>(scores + row, dim, segment.pages, visible[0], visible[row],
                  partials + row * partial_size);
  }
}

inline void attend(const AttentionSegment& segment) {
  for (int row = 0; row < segment.rows; row += kQueryTile) {
    with_constant<kQueryTile>(segment.rows - row,
                              [&](auto rows) { attend_tile<rows.value>(segment, row); });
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
