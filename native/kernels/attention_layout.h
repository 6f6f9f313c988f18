// The layouts of the KV cache, and what the kernels of attention are given.
//
// With f16, one head's share of a page is keys [key_dim][kPageTokens], then values
// [kPageTokens][value_dim].
//
// With q16 and q8 each key and value is integers times one float, its scale. The two integers that
// one lane multiplies and adds lie side by side: keys [key_dim / 2][kPageTokens][2], the keys'
// scales, the values' scales, and values [value_dim / 16][kPageTokens / 2][16][2].
//
// Those layouts cannot serve as keys and values at once, and spread each key over the whole share.
// So latent and sparse attention store a record for each token instead: the key, and the value
// unless it is the start of the key, each followed by its scale if it has one. A segment's records
// are gathered into temporary pages, which all the query heads of a task then read.
//
// q4 always has records, and is gathered into pages of q16. attention_q4.h describes it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tokenmill {

enum class CacheFormat { f16, q16, q8, q4 };
constexpr int kCacheFormats = 4;
constexpr int kPageTokens = 16;
constexpr int kHeadPadding = 16;
// Attention is computed in segments at fixed absolute positions, which are merged in order.
constexpr int kSegmentPages = 16;
constexpr int kSegmentTokens = kSegmentPages * kPageTokens;
// A partial result is the weighted sums, the largest score, the sum of weights, and padding.
constexpr int kPartialExtra = 16;
// The most query rows that a kernel multiplies at once.
constexpr int kQueryTile = 6;
constexpr int kLargestHead = 1 << 13;
constexpr int kQ4Group = 32;

// Of one key or value. backends/cpu/state.py has the same formula.
__attribute__((always_inline)) constexpr int stored_bytes(CacheFormat format, int dim) {
  constexpr int kScale = sizeof(float);
  switch (format) {
    case CacheFormat::f16:
      return 2 * dim;
    case CacheFormat::q16:
      return 2 * dim + kScale;
    case CacheFormat::q8:
      return dim + kScale;
    case CacheFormat::q4:
      return (dim + kQ4Group - 1) / kQ4Group * (kQ4Group / 2 + 1) + kScale;
  }
  __builtin_unreachable();
}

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

// The shares of pages that the thread is likely to read next.
struct NextPages {
  const uint8_t* const* shares;
  int count;
  int bytes;  // of each
};

struct AttentionSegment {
  int rows;
  int key_dim;
  int value_dim;
  const void* queries;  // as `prepare_query` left them
  const AttentionRow* views;
  const uint8_t* const* pages;  // this head's share of each page
  float softcap;                // or 0
  int furthest;
  NextPages next;
  float* partials;  // [rows][value_dim + kPartialExtra]
};

struct CacheKernels {
  // Null for a format that always has records.
  void (*cache_token)(const float* key, const float* value, const HeadShape& shape, int slot,
                      uint8_t* page);
  void (*cache_record)(const float* key, const float* value, const HeadShape& shape,
                       uint8_t* record);
  // Fills a page from kPageTokens records, and prefetches as many that follow them in the list.
  void (*gather_page)(const uint8_t* const* records, const HeadShape& shape, uint8_t* page);
  // Puts query * scale into `queries`, which has key_dim + kPartialExtra floats of room for each
  // row, and for at least kQueryTile rows.
  void (*prepare_query)(const float* query, float scale, const HeadShape& shape, int row,
                        void* queries);
  void (*attend)(const AttentionSegment& segment);
  // Turns a row's merged partial results, which it may change, into its output.
  void (*finish)(float* total, const HeadShape& shape, float* out);
  // Widens a record that has only a key to key_dim floats.
  void (*read_key)(const uint8_t* record, const HeadShape& shape, float* key);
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
