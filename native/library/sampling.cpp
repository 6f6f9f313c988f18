#include "library/sampling.h"

#include <algorithm>
#include <map>

#include "library/error.h"

namespace tokenmill {
namespace {

bool is_within(float value, float lowest, float highest) {
  return value >= lowest && value <= highest;
}

struct TokenChange {
  bool is_repeated = false;
  int count = 0;
  double bias = 0;
};

void count_tokens(History history, int last_n, std::map<int32_t, TokenChange>& changes) {
  std::span<const int32_t> tokens = history.tokens;
  if (last_n > 0) tokens = tokens.last(std::min<size_t>(last_n, tokens.size()));
  for (int32_t token : tokens) changes[token].is_repeated = true;
  // As in llama.cpp, a window makes no difference between prompt and reply.
  for (int32_t token : last_n == 0 ? tokens.last(history.reply_count) : tokens) {
    ++changes[token].count;
  }
}

void add_adjustments(const tokenmill_sampling& sampling, History history,
                     std::vector<Adjustment>& adjustments) {
  std::map<int32_t, TokenChange> changes;
  if (sampling.repetition_penalty != 1 || sampling.frequency_penalty != 0 ||
      sampling.presence_penalty != 0) {
    count_tokens(history, sampling.repeat_last_n, changes);
  }
  for (int index = 0; index < sampling.bias_count; ++index) {
    changes[sampling.bias_tokens[index]].bias += sampling.bias_values[index];
  }
  for (const auto& [token, change] : changes) {
    const double per_count = sampling.frequency_penalty;
    const double penalty = change.count ? sampling.presence_penalty + per_count * change.count : 0;
    adjustments.push_back({token, change.is_repeated ? sampling.repetition_penalty : 1,
                           static_cast<float>(change.bias - penalty)});
  }
}

void check(const tokenmill_sampling& sampling, int vocabulary_size) {
  const char* mistake = mistake_in(sampling);
  require_argument(!mistake, "In the sampling options, ", mistake, ".");
  if (sampling.bias_count == 0) return;
  require_argument(sampling.bias_count > 0 && sampling.bias_tokens && sampling.bias_values,
                   "bias_count must be the length of bias_tokens and bias_values.");
  const size_t count = sampling.bias_count;
  require_tokens({sampling.bias_tokens, count}, vocabulary_size);
  require_argument(std::ranges::all_of(std::span(sampling.bias_values, count), is_bias),
                   "A bias must be a number up to 1e6.");
}

}  // namespace

// The ranges are those of contracts/options.py.
const char* mistake_in(const tokenmill_sampling& own) {
  if (!is_within(own.temperature, 0, 1e6)) return "temperature must be from 0 to 1e6";
  if (!is_within(own.top_p, 0, 1)) return "top_p must be from 0 to 1";
  if (!is_within(own.min_p, 0, 1)) return "min_p must be from 0 to 1";
  if (!(own.typical_p > 0 && own.typical_p <= 1)) return "typical_p must be above 0 and up to 1";
  if (own.top_k < -1) return "top_k must be -1 or more";
  if (!is_within(own.repetition_penalty, 1e-3f, 1e3f)) {
    return "repetition_penalty must be from 0.001 to 1000";
  }
  if (!is_within(own.frequency_penalty, -2, 2)) return "frequency_penalty must be from -2 to 2";
  if (!is_within(own.presence_penalty, -2, 2)) return "presence_penalty must be from -2 to 2";
  if (own.repeat_last_n < -1) return "repeat_last_n must be -1 or more";
  return nullptr;
}

bool is_bias(float value) { return value <= 1e6; }

void require_tokens(std::span<const int32_t> tokens, int vocabulary_size) {
  for (int32_t token : tokens) {
    require_argument(token >= 0 && token < vocabulary_size, "The token id ", token,
                     " is outside the model's vocabulary, 0 to ", vocabulary_size - 1, ".");
  }
}

int32_t sample_token(Device& device, std::span<const float> logits, History history,
                     const tokenmill_sampling& sampling, std::vector<Adjustment> adjustments) {
  const int size = static_cast<int>(logits.size());
  check(sampling, size);
  add_adjustments(sampling, history, adjustments);
  const RowParams params = {
      .seed = sampling.seed,
      .position = static_cast<int32_t>(history.tokens.size()) - 1,
      .given_token = -1,
      .temperature = sampling.temperature,
      .top_p = sampling.top_p,
      .min_p = sampling.min_p,
      .top_k = sampling.top_k > 0 && sampling.top_k < size ? sampling.top_k : 0,
      .top_logprobs = -1,
      .adjustments = static_cast<int32_t>(adjustments.size()),
      .masked = false,
      .typical_p = sampling.typical_p < 1 ? sampling.typical_p : 0,
      .first_timestamp = 0,
  };
  ScoredToken chosen{};
  const Rows row = {const_cast<float*>(logits.data()), size, 1, size};  // It is only read.
  Sampler(device).run(row, {params}, adjustments, {}, &chosen, 1);
  if (chosen.token == kInvalidLogits) fail(TOKENMILL_FAILED, "The logits are not finite.");
  require_argument(chosen.token != kNothingAllowed, "The biases ban every token.");
  return chosen.token;
}

}  // namespace tokenmill
