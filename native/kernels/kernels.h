// The interface between the runtime and every instruction set's kernels: plain data and function
// pointers. Kernels run on one thread and trust their arguments.
//
// No kernel lets a result depend on how many rows it is given at once. That is what makes logits
// independent of batching, chunking and thread count.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/attention_layout.h"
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
  int group_tokens;          // the most in a group; callers must make the fewest, of even size

  // Lays out a group of tokens for `multiply`. Integer kernels also quantize them to int8.
  void (*prepare)(const float* input, ptrdiff_t stride, int tokens, int columns, void* prepared);
  // Writes products[token][kPanelRows], from the first group's first token on.
  void (*multiply)(const TileLayout& layout, const uint8_t* first_tile, const uint8_t* second_tile,
                   const TokenGroups& groups, float* products);
  void (*read_row)(const TileLayout& layout, const uint8_t* tile, int row, float* out);
};

// The reference back end has the formula of each activation.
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

// function(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset), after both the gate and up
// are multiplied by `factor`.
struct ClampedGate {
  Activation function;
  float limit;
  float up_offset = 0;
  float factor = 1;
};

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

constexpr int kTapsAtOnce = 4;

enum class RecurrentRule { rwkv6, rwkv7, delta, mamba2 };

// Rows that lie `stride` elements apart.
template <class Element>
struct Strided {
  Element* data;
  ptrdiff_t stride;

  // Always inlined, so that instruction sets share no compiled copy.
  __attribute__((always_inline)) Element* operator[](int row) const { return data + row * stride; }
};

// One head over at least one token. Operands have a row for each token.
struct RecurrentRun {
  RecurrentRule rule;
  int tokens;
  int key_size;
  int value_size;
  int dim;  // the padded size of a value
  Strided<const float> queries;
  Strided<const float> keys;
  Strided<const float> values;
  // RWKV's rules have a gate for each key, and the others have one. A rule reads only its own.
  Strided<const float> decay;
  Strided<const float> strength;
  Strided<const float> removal;
  const float* bonus;
  const float* initial_state;  // [key_size][dim]
  float* final_state;          // the same, and possibly in the same place
  Strided<float> out;
};

struct Kernels {
  MatrixKernels matrix[kMatrixKernels];  // in the order of Coding, then of kSubscaledCodings
  void (*store_tile)(const float* products, int tokens, const TileOutput& output);
  // Stores activation(first tile) * second tile. `output.bias` is not read.
  void (*store_gated)(const float* products, int tokens, const TileOutput& output);

  // function(x * before) * after
  void (*activate)(Activation function, const float* x, int count, float before, float after,
                   float* out);
  void (*gate)(Activation function, const float* gates, const float* up, int count, float* out);
  void (*clamped_gate)(ClampedGate how, const float* gates, const float* up, int count, float* out);
  void (*combine)(Combination how, const float* a, const float* b, bool b_is_one_number, int count,
                  float* out);
  void (*add_product)(const float* a, const float* b, bool b_is_one_number, int count, float* sum);
  // out = start + the sum of rows[tap] * weights[tap], over 1 to kTapsAtOnce taps.
  void (*add_taps)(const float* start, const float* const* rows, Strided<const float> weights,
                   int taps, int count, float* out);
  // `weight` and `bias` may be null.
  void (*norm)(const float* x, const float* weight, const float* bias, int count, float epsilon,
               bool centers, float* out);
  void (*rope)(const float* head, const float* cosines_then_sines, int dim, bool pairs_neighbours,
               float* out);

  CacheKernels cache[kCacheFormats];
  void (*add_small_product)(const SmallProduct& product);
  void (*merge_partial)(const float* partial, int dim, float* total);
  void (*recur)(const RecurrentRun& run);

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
