// The face that every instruction set's kernels show to the runtime: plain data and function
// pointers. Kernels run on one thread and trust their arguments.
//
// No kernel lets a result depend on how many rows it is given at once. That is what makes logits
// independent of batching, chunking and thread count.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tokenmill {

// A packed matrix is a list of tiles. A tile holds 16 output rows as a list of blocks, and a
// block holds 32 inputs of those rows. Outputs lie in vector lanes, so nothing is summed across
// lanes. backends/cpu/packing.py writes the layouts.
constexpr int kTileRows = 16;
constexpr int kBlockColumns = 32;
// A panel is two tiles multiplied together; they share each broadcast of an activation.
constexpr int kPanelRows = 2 * kTileRows;
constexpr int kMaxGroupTokens = 12;

enum class WeightFormat { f32, f16, bf16, q8, q4 };
constexpr int kWeightFormats = 5;

struct MatrixKernels {
  int block_bytes;           // of packed weights
  int prepared_block_bytes;  // of one token's prepared inputs
  int group_tokens;          // the most tokens that the two functions below take

  // Brings a group of tokens into the form that `multiply` reads.
  void (*prepare)(const float* input, ptrdiff_t stride, int tokens, int columns, void* prepared);
  // Writes products[tokens][kPanelRows].
  void (*multiply)(const uint8_t* first_tile, const uint8_t* second_tile, int blocks,
                   const void* prepared, int tokens, float* products);
  void (*read_row)(const uint8_t* tile, int row, int columns, float* out);
};

// Where one tile's products go. `bias`, `residual` and `out` point at the tile's first column.
struct TileOutput {
  int columns;
  const float* bias;      // or null
  const float* residual;  // or null
  ptrdiff_t residual_stride;
  float* out;
  ptrdiff_t out_stride;
};

// One head's share of a cache page is half-float keys [dim][kPageTokens], then values
// [kPageTokens][dim], where dim is the head size padded to a multiple of kHeadPadding.
constexpr int kPageTokens = 16;
constexpr int kHeadPadding = 16;
// Attention is computed in segments at fixed absolute positions, which are merged in order.
constexpr int kSegmentPages = 16;
constexpr int kSegmentTokens = kSegmentPages * kPageTokens;
// A partial result is `dim` weighted sums, the largest score, the sum of weights, and padding.
constexpr int kPartialExtra = 16;

struct AttentionSegment {
  int rows;
  int dim;
  const float* queries;          // [rows][dim], already scaled
  const int* visible;            // positions that each row sees; at least 1, never falling
  const uint16_t* const* pages;  // this head's share of each page
  float* partials;               // [rows][dim + kPartialExtra]
};

struct Kernels {
  MatrixKernels matrix[kWeightFormats];
  void (*store_tile)(const float* products, int tokens, const TileOutput& output);
  // Stores silu(first tile) * second tile. `output.bias` is not read.
  void (*store_gated)(const float* products, int tokens, const TileOutput& output);

  void (*add)(const float* a, const float* b, int count, float* out);
  void (*swiglu)(const float* gate, const float* up, int count, float* out);
  void (*rms_norm)(const float* x, const float* weight, int count, float epsilon, float* out);
  void (*rope)(const float* head, const float* cosines_then_sines, int dim, float* out);

  void (*cache_token)(const float* key, const float* value, int head_size, int dim, int slot,
                      uint16_t* page);
  void (*attend)(const AttentionSegment& segment);
  void (*merge_partial)(const float* partial, int dim, float* total);
  void (*finish_attention)(const float* total, int dim, int head_size, float* out);

  // The largest value, or NaN if any value is NaN or +infinity.
  float (*peak)(const float* values, int count);
  // Writes e^((value - peak) * factor) and returns the sum.
  double (*exponentiate)(const float* values, int count, float peak, float factor, float* out);
  // Writes the indices of the values that reach `floor`, and returns their number.
  int (*find_at_least)(const float* values, int count, float floor, int32_t* indices);

  // Reads memory as fast as one thread can. `bytes` is a multiple of 256.
  uint32_t (*read_memory)(const uint8_t* data, size_t bytes);
};

}  // namespace tokenmill
