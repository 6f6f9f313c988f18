#pragma once

#include "runtime/batch.h"
#include "runtime/device.h"
#include "runtime/operands.h"

namespace tokenmill {

// Writes the batch's keys and values to the cache, then attends causally over the cache.
struct Attention {
  Rows queries;
  Rows keys;
  Rows values;
  int head_size;
  float scale;
  int state_group;
  CacheFormat cache_format;
  CacheLayer cache;
  Rows out;

  int heads() const { return queries.width / head_size; }
  int kv_heads() const { return keys.width / head_size; }
  int dim() const { return ceil_div(head_size, kHeadPadding) * kHeadPadding; }
  // Bytes that one head takes in one page.
  int head_share() const {
    return 2 * kPageTokens * (cache_format == CacheFormat::f16 ? 2 * dim() : dim() + sizeof(float));
  }

  void run(Device& device, Scratch& scratch, const Batch& batch) const;
};

}  // namespace tokenmill
