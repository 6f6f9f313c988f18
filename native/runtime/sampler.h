#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "runtime/device.h"
#include "runtime/operands.h"

namespace tokenmill {

// contracts/sampling.py describes these three records, and mirrors their layouts.
struct RowParams {
  uint64_t seed;
  int32_t position;
  int32_t given_token;
  float temperature;
  float top_p;
  float min_p;
  int32_t top_k;
  int32_t top_logprobs;
  int32_t adjustments;
  int32_t masked;
  float typical_p;
  int32_t first_timestamp;
};

struct Adjustment {
  int32_t token;
  float penalty;
  float bias;
};

struct ScoredToken {
  int32_t token;
  float logprob;
};

constexpr int32_t kInvalidLogits = -1;
constexpr int32_t kNothingAllowed = -2;

// Chooses a token for each row of logits.
class Sampler {
 public:
  explicit Sampler(Device& device) : device_(device) {}

  // Each row's result is `out_columns` entries: the chosen token, then the likeliest ones.
  void run(Rows logits, const std::vector<RowParams>& row_params,
           const std::vector<Adjustment>& adjustments, std::span<const uint32_t> masks,
           ScoredToken* out, int out_columns);

 private:
  Device& device_;
};

}  // namespace tokenmill
