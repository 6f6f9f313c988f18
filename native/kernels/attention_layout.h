// The layouts of the KV cache, and what the kernels of attention are given.
//
// One head's share of a page is keys [key_dim][kPageTokens], then values [kPageTokens][value_dim].
// With q8 they are bytes, and float scales follow: one for each key, then one for each value.
//
// That layout cannot serve as keys and values at once, and spreads each key over the whole share.
// So latent and sparse attention store a record for each token instead: the key, the value unless
// it is the start of the key, and with q8 a scale for each. A segment's records are gathered into
// temporary pages of the first layout, which all the query heads of a task then read.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tokenmill {

enum class CacheFormat { f16, q8 };
constexpr int kPageTokens = 16;
constexpr int kHeadPadding = 16;
// Attention is computed in segments at fixed absolute positions, which are merged in order.
constexpr int kSegmentPages = 16;
constexpr int kSegmentTokens = kSegmentPages * kPageTokens;
constexpr int kPagesAhead = 4;
// A partial result is the weighted sums, the largest score, the sum of weights, and padding.
constexpr int kPartialExtra = 16;

// A dim is a size padded to a multiple of kHeadPadding.
struct HeadShape {
  int key_size;
  int value_size;
  int key_dim;
  int value_dim;
  bool values_in_keys;
};

// What one query sees. Its places count from the segment's start.
struct AttentionRow {
  int begin;  // neither falls from row to row, and they may be equal
  int end;
  int position;         // its own
  float slope;          // times the distance is added to a score
  const float* biases;  // the same by distance, up to `furthest` either way; or null
};

struct AttentionSegment {
  int rows;
  int key_dim;
  int value_dim;
  const float* queries;  // [rows][key_dim], already scaled
  const AttentionRow* views;
  const uint8_t* const* pages;  // this head's share of each page
  float softcap;                // or 0
  int furthest;
  const uint8_t* const* next_pages;  // kPagesAhead shares that are likely to be read next
  float* partials;                   // [rows][value_dim + kPartialExtra]
};

struct CacheKernels {
  void (*cache_token)(const float* key, const float* value, const HeadShape& shape, int slot,
                      uint8_t* page);
  void (*cache_record)(const float* key, const float* value, const HeadShape& shape,
                       uint8_t* record);
  // Fills a page from kPageTokens records, and prefetches as many that follow them in the list.
  void (*gather_page)(const uint8_t* const* records, const HeadShape& shape, uint8_t* page);
  void (*attend)(const AttentionSegment& segment);
  // Widens a record that has only a key to `dim` floats.
  void (*read_key)(const uint8_t* record, int dim, float* key);
};

// sums[row][column] += left[row * row_stride + i * depth_stride] * right[i][column], for each i
// below `depth` in turn. `columns` is a multiple of kHeadPadding.
struct SmallProduct {
  int rows;
  int depth;
  int columns;
  const float* left;
  ptrdiff_t row_stride;
  ptrdiff_t depth_stride;
  const float* right;
  float* sums;
};

}  // namespace tokenmill
