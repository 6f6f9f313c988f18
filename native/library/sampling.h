// Turns the C library's sampling options into the sampler's, as engine/logits_processors.py does.
#pragma once

#include <span>
#include <vector>

#include "runtime/sampler.h"
#include "tokenmill.h"

namespace tokenmill {

// A sequence so far, whose last `reply_count` tokens were generated.
struct History {
  std::span<const int32_t> tokens;
  size_t reply_count;
};

// Names the first number that is out of range, or is null. The biases are not looked at.
const char* mistake_in(const tokenmill_sampling& sampling);
bool is_bias(float value);

void require_tokens(std::span<const int32_t> tokens, int vocabulary_size);

// The model's own `adjustments` are made ahead of the penalties and the caller's biases.
int32_t sample_token(Device& device, std::span<const float> logits, History history,
                     const tokenmill_sampling& sampling, std::vector<Adjustment> adjustments);

}  // namespace tokenmill
