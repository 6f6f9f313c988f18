// The face that every instruction set's kernels show to the runtime: plain data and function
// pointers. Kernels run on one thread and trust their arguments.
//
// No kernel lets a result depend on how many rows it is given at once. That is what makes logits
// independent of batching, chunking and thread count.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/tile_layout.h"

namespace tokenmill {

// Consecutive groups of tokens, each as `prepare` left it.
struct TokenGroups {
  const int* starts;  // each group's first token, then the end of the last
  int count;
  const uint8_t* prepared;  // of token 0
  size_t token_bytes;
};

struct MatrixKernels {
  int block_bytes;           // of packed codes
  int step;                  // inputs between changes of scale; 0 if there are no scales
  int prepared_block_bytes;  // of one token's prepared inputs
  int group_tokens;          // the most tokens in a group

  // Brings a group of tokens into the form that `multiply` reads.
  void (*prepare)(const float* input, ptrdiff_t stride, int tokens, int columns, void* prepared);
  // Writes products[token][kPanelRows], from the first group's first token on.
  void (*multiply)(const TileLayout& layout, const uint8_t* first_tile, const uint8_t* second_tile,
                   const TokenGroups& groups, float* products);
  void (*read_row)(const TileLayout& layout, const uint8_t* tile, int row, float* out);
};

// ir/ops.py defines these two.
enum class Activation {
  identity,
  silu,
  gelu,
  gelu_tanh,
  quick_gelu,
  relu,
  relu_squared,
  tanh,
  sigmoid,
  exp,
  softplus
};
enum class Combination { add, subtract, multiply };

// Where one tile's products go. `bias`, `residual` and `out` point at the tile's first column.
struct TileOutput {
  int columns;
  Activation activation;
  const float* bias;      // or null
  const float* residual;  // or null
  ptrdiff_t residual_stride;
  float* out;
  ptrdiff_t out_stride;
};

// One head's share of a cache page is keys [dim][kPageTokens], then values [kPageTokens][dim],
// where dim is the head size padded to a multiple of kHeadPadding. With q8 they are bytes, and
// float scales follow: one for each key, then one for each value.
enum class CacheFormat { f16, q8 };
constexpr int kPageTokens = 16;
constexpr int kHeadPadding = 16;
// Attention is computed in segments at fixed absolute positions, which are merged in order.
constexpr int kSegmentPages = 16;
constexpr int kSegmentTokens = kSegmentPages * kPageTokens;
constexpr int kPagesAhead = 4;
// A partial result is `dim` weighted sums, the largest score, the sum of weights, and padding.
constexpr int kPartialExtra = 16;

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
  int dim;
  const float* queries;  // [rows][dim], already scaled
  const AttentionRow* views;
  const uint8_t* const* pages;  // this head's share of each page
  float softcap;                // or 0
  int furthest;
  const uint8_t* const* next_pages;  // kPagesAhead shares that are likely to be read next
  float* partials;                   // [rows][dim + kPartialExtra]
};

struct CacheKernels {
  void (*cache_token)(const float* key, const float* value, int head_size, int dim, int slot,
                      uint8_t* page);
  void (*attend)(const AttentionSegment& segment);
};

constexpr int kLargestSearchGroup = 64;

// Finds the scale with which each group of weights, rounded to whole multiples from `lowest` to
// `highest`, has the least squared error times importance.
struct ScaleSearch {
  size_t groups;
  int size;
  const float* values;      // [groups][size]
  const float* importance;  // the same
  const float* targets;     // multiples to try for the group's largest weight
  int target_count;
  float lowest;
  float highest;
  float* scales;
};

struct RecurrentStep {
  int key_size;
  int value_size;
  int dim;  // the padded size of a value
  const float* query;
  const float* key;
  const float* value;
  const float* decay;  // for each key if there is a bonus, and otherwise one
  const float* bonus;  // or null
  float strength;
  float* state;  // [key_size][dim]
  float* out;
};

struct Kernels {
  MatrixKernels matrix[kCodings];
  void (*store_tile)(const float* products, int tokens, const TileOutput& output);
  // Stores activation(first tile) * second tile. `output.bias` is not read.
  void (*store_gated)(const float* products, int tokens, const TileOutput& output);

  // function(x * before) * after
  void (*activate)(Activation function, const float* x, int count, float before, float after,
                   float* out);
  void (*gate)(Activation function, const float* gates, const float* up, int count, float* out);
  void (*combine)(Combination how, const float* a, const float* b, bool b_is_one_number, int count,
                  float* out);
  void (*add_product)(const float* a, const float* b, bool b_is_one_number, int count, float* sum);
  // `weight` and `bias` may be null.
  void (*norm)(const float* x, const float* weight, const float* bias, int count, float epsilon,
               bool centers, float* out);
  void (*rope)(const float* head, const float* cosines_then_sines, int dim, bool pairs_neighbours,
               float* out);

  CacheKernels cache[2];
  void (*merge_partial)(const float* partial, int dim, float* total);
  void (*finish_attention)(const float* total, int dim, int head_size, float* out);
  void (*recur)(const RecurrentStep& step);

  // The largest value, or NaN if any value is NaN or +infinity.
  float (*peak)(const float* values, int count);
  // Writes e^((value - peak) * factor) and returns the sum.
  double (*exponentiate)(const float* values, int count, float peak, float factor, float* out);
  // Writes the indices of the values that reach `floor`, and returns their number.
  int (*find_at_least)(const float* values, int count, float floor, int32_t* indices);

  void (*search_scales)(const ScaleSearch& search);
  // Reads memory as fast as one thread can. `bytes` is a multiple of 256.
  uint32_t (*read_memory)(const uint8_t* data, size_t bytes);
};

}  // namespace tokenmill
