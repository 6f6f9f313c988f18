#pragma once

#include <span>

#include "runtime/batch.h"
#include "runtime/device.h"

namespace tokenmill {

// ir/ops.py describes these two.
enum class Reach { causal, whole, source };

struct AttentionRule {
  int head_size;
  int kv_heads;
  float scale;
  Reach reach;
  int window;  // or 0
  int sinks;
  float softcap;    // or 0
  int state_group;  // or -1, if nothing is kept beyond the batch
  CacheFormat cache_format;
};

// Writes the batch's keys and values to the cache, then attends over it. Either half may be absent.
struct Attention : AttentionRule {
  Rows queries;
  Rows keys;
  Rows values;
  std::span<const float> slopes;           // of each head
  std::span<const float> distance_biases;  // [head][from the furthest back to the furthest ahead]
  CacheLayer cache;
  Rows out;

  int heads() const { return queries.width / head_size; }
  int dim() const { return padded(head_size); }
  // Bytes that one head takes in one page.
  int head_share() const {
    return 2 * kPageTokens * (cache_format == CacheFormat::f16 ? 2 * dim() : dim() + sizeof(float));
  }

  void run(Device& device, const Batch& batch) const;
};

}  // namespace tokenmill
