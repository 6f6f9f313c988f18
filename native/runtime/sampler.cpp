#include "runtime/sampler.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <span>

#include "runtime/require.h"

namespace tokenmill {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kSmallestWeight = std::numeric_limits<float>::min();
constexpr float kGreedyTemperature = 1e-5f;

uint64_t mix(uint64_t value) {
  value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
  value = (value ^ value >> 27) * 0x94d049bb133111eb;
  return value ^ value >> 31;
}

// SplitMix64 addressed by position: a draw depends on nothing that the engine did before.
double uniform(uint64_t seed, int32_t position) {
  const uint64_t bits = mix(mix(seed) + (uint64_t(position) + 1) * 0x9e3779b97f4a7c15);
  return double(bits >> 11) * 0x1p-53;
}

class RowSampler {
 public:
  static constexpr int kArrays = 3;

  // `room` has kArrays times `size` words.
  RowSampler(const Kernels& kernels, float* room, int size, const RowParams& params)
      : kernels_(kernels),
        params_(params),
        size_(size),
        adjusted_(room),
        weights_(adjusted_ + size),
        candidates_(reinterpret_cast<int32_t*>(weights_ + size)) {}

  void run(const float* logits, std::span<const Adjustment> adjustments, const uint32_t* mask,
           ScoredToken* out) {
    const float peak = kernels_.peak(logits, size_);
    if (!std::isfinite(peak)) {
      out->token = kInvalidLogits;
      return;
    }
    if (params_.given_token >= 0) {
      out->token = params_.given_token;
    } else if (adjustments.empty() && !mask && params_.first_timestamp == 0) {
      out->token = choose(logits, peak);
    } else {
      adjust(logits, adjustments);
      if (mask) forbid_all_but(mask);
      if (params_.first_timestamp > 0) favour_timestamps();
      out->token = choose(adjusted_, kernels_.peak(adjusted_, size_));
    }
    if (params_.top_logprobs >= 0 && out->token >= 0) score(logits, peak, out);
  }

 private:
  void adjust(const float* logits, std::span<const Adjustment> adjustments) {
    std::copy_n(logits, size_, adjusted_);
    for (const auto& [token, penalty, bias] : adjustments) {
      float& logit = adjusted_[token];
      logit = (logit > 0 ? logit / penalty : logit * penalty) + bias;
    }
  }

  void forbid_all_but(const uint32_t* mask) {
    for (int start = 0; start < size_; start += 32) {
      const int count = std::min(32, size_ - start);
      const uint32_t word = mask[start / 32];
      if (word == 0) {
        std::fill_n(adjusted_ + start, count, -kInfinity);
        continue;
      }
      for (uint32_t forbidden = ~word; forbidden != 0; forbidden &= forbidden - 1) {
        const int bit = std::countr_zero(forbidden);
        if (bit < count) adjusted_[start + bit] = -kInfinity;
      }
    }
  }

  // Forbids text where the timestamps together are likelier than any other token.
  void favour_timestamps() {
    const int first = params_.first_timestamp, count = size_ - first;
    const float text_peak = kernels_.peak(adjusted_, first);
    const float peak = kernels_.peak(adjusted_ + first, count);
    if (!std::isfinite(peak)) return;
    const double total = kernels_.exponentiate(adjusted_ + first, count, peak, 1.0f, weights_);
    if (peak + std::log(total) > text_peak) std::fill_n(adjusted_, first, -kInfinity);
  }

  int32_t choose(const float* logits, float peak) {
    if (std::isnan(peak)) return kInvalidLogits;
    if (peak == -kInfinity) return kNothingAllowed;
    kernels_.find_at_least(logits, size_, peak, candidates_);
    const int32_t likeliest = candidates_[0];
    if (params_.temperature < kGreedyTemperature) return likeliest;

    const double total =
        kernels_.exponentiate(logits, size_, peak, 1.0f / params_.temperature, weights_);
    const double draw = uniform(params_.seed, params_.position);
    if (params_.top_k == 0 && params_.top_p >= 1 && params_.min_p <= 0 && params_.typical_p <= 0) {
      return pick(size_, draw * total, likeliest, [](int index) { return index; });
    }
    int kept = filter(total);
    if (params_.typical_p > 0) kept = keep_typical(kept);
    return pick(kept, draw * mass(kept), candidates_[0],
                [&](int index) { return candidates_[index]; });
  }

  template <class TokenAt>
  int32_t pick(int count, double target, int32_t on_rounding_error, TokenAt token_at) const {
    double sum = 0;
    for (int index = 0; index < count; ++index) {
      sum += weights_[token_at(index)];
      if (sum > target) return token_at(index);
    }
    return on_rounding_error;
  }

  double mass(int count) const {
    double sum = 0;
    for (int index = 0; index < count; ++index) sum += weights_[candidates_[index]];
    return sum;
  }

  // Applies top-k, top-p and min-p in that order. Leaves the survivors, likeliest first, in
  // `candidates_`, and returns their number.
  int filter(double total) {
    const bool by_count = params_.top_k > 0 && params_.top_k < size_;
    // Sorting a whole vocabulary would cost more than a small model's step, so the floor is
    // lowered only until the tokens above it are enough.
    const float lowest = std::max(kSmallestWeight, by_count ? 0.0f : params_.min_p);
    int count = 0;
    for (float floor = 1.0f; floor > lowest || count == 0;) {
      floor = std::max(lowest, floor / 16);
      count = kernels_.find_at_least(weights_, size_, floor, candidates_);
      if (by_count ? count >= params_.top_k
                   : params_.top_p < 1 && mass(count) >= params_.top_p * total) {
        break;
      }
    }
    count = rank(weights_, count, by_count ? params_.top_k : count);
    if (by_count) total = mass(count);

    int kept = 1;
    for (double sum = weights_[candidates_[0]]; kept < count; ++kept) {
      const float weight = weights_[candidates_[kept]];
      if ((params_.top_p < 1 && sum >= params_.top_p * total) || weight < params_.min_p) break;
      sum += weight;
    }
    return kept;
  }

  // Keeps the candidates whose surprise is nearest to its mean, until they reach typical-p. They
  // are sorted by weight, so those are one run of them, which is moved to the front.
  int keep_typical(int count) {
    const auto weight = [&](int index) { return double(weights_[candidates_[index]]); };
    const double total = mass(count);
    double mean = 0;
    for (int index = 0; index < count; ++index) {
      mean += weight(index) / total * std::log(weight(index));
    }
    const auto distance = [&](int index) {
      return index < 0 || index == count ? kInfinity : std::abs(std::log(weight(index)) - mean);
    };
    int first = 0;
    while (first < count && std::log(weight(first)) > mean) ++first;
    int end = first;
    double sum = 0, furthest = -1;
    while (end - first < count) {
      const double before = distance(first - 1), after = distance(end);
      const double nearest = std::min(before, after);
      if (sum >= params_.typical_p * total && nearest > furthest) break;  // Ties stay together.
      furthest = nearest;
      sum += weight(before < after ? --first : end++);
    }
    if (first > 0) std::copy(candidates_ + first, candidates_ + end, candidates_);
    return end - first;
  }

  // Puts the `wanted` best of `count` candidates first. Equal values go by token id.
  int rank(const float* values, int count, int wanted) {
    const auto before = [&](int32_t a, int32_t b) {
      return values[a] != values[b] ? values[a] > values[b] : a < b;
    };
    wanted = std::min(wanted, count);
    std::nth_element(candidates_, candidates_ + wanted, candidates_ + count, before);
    std::sort(candidates_, candidates_ + wanted, before);
    return wanted;
  }

  // Log probabilities are the model's own, before temperature, penalties and filters.
  void score(const float* logits, float peak, ScoredToken* out) {
    const double log_total = std::log(kernels_.exponentiate(logits, size_, peak, 1.0f, weights_));
    const auto scored = [&](int32_t token) {
      return ScoredToken{token, static_cast<float>(double(logits[token]) - peak - log_total)};
    };
    out[0] = scored(out[0].token);
    int count = 0;
    for (float margin = 4; count < params_.top_logprobs; margin *= 2) {
      count = kernels_.find_at_least(logits, size_, peak - margin, candidates_);
    }
    rank(logits, count, params_.top_logprobs);
    for (int index = 0; index < params_.top_logprobs; ++index) {
      out[1 + index] = scored(candidates_[index]);
    }
  }

  const Kernels& kernels_;
  const RowParams& params_;
  int size_;
  float* adjusted_;
  float* weights_;
  int32_t* candidates_;
};

void check(const RowParams& params, int vocabulary, int out_columns) {
  require(params.given_token < vocabulary, "token id ", params.given_token, " is outside 0 to ",
          vocabulary - 1);
  require(params.top_logprobs < out_columns && params.top_logprobs <= vocabulary,
          "there is no room for ", params.top_logprobs, " top logprobs");
  require(params.temperature >= 0 && params.temperature < 1e30f && params.top_k >= 0 &&
              params.top_p >= 0 && params.min_p >= 0 && params.min_p <= 1 &&
              params.typical_p >= 0 && params.typical_p <= 1 && params.adjustments >= 0 &&
              params.first_timestamp >= 0 && params.first_timestamp < vocabulary,
          "a sampling parameter is out of range");
}

}  // namespace

void Sampler::run(Rows logits, const std::vector<RowParams>& row_params,
                  const std::vector<Adjustment>& adjustments, std::span<const uint32_t> masks,
                  ScoredToken* out, int out_columns) {
  require(row_params.size() <= size_t(logits.capacity) && logits.width > 0 && out_columns > 0,
          row_params.size(), " rows of sampling parameters do not fit ", logits.capacity,
          " rows of logits");
  std::vector<size_t> starts = {0};
  std::vector<const uint32_t*> own_masks;
  const size_t words = (size_t(logits.width) + 31) / 32;
  for (const RowParams& params : row_params) {
    check(params, logits.width, out_columns);
    starts.push_back(starts.back() + params.adjustments);
    require(!params.masked || masks.size() >= words, "a masked row needs a mask of ", words,
            " words");
    own_masks.push_back(params.masked ? masks.data() : nullptr);
    if (params.masked) masks = masks.subspan(words);
  }
  require(masks.empty(), "there are more masks than masked rows");
  require(starts.back() == adjustments.size(), "the sampling parameters name ", starts.back(),
          " adjustments, but there are ", adjustments.size());
  for (const Adjustment& adjustment : adjustments) {
    require(adjustment.token >= 0 && adjustment.token < logits.width, "token id ", adjustment.token,
            " is outside 0 to ", logits.width - 1);
  }

  std::lock_guard turn(device_.pool.turn());
  const int rows = static_cast<int>(row_params.size());
  const size_t floats = RowSampler::kArrays * size_t(padded(logits.width));
  const int workers = std::min(rows, device_.workers_for(floats * sizeof(float)));
  float* room = device_.scratch.reserve<float>(workers * floats);
  device_.pool.run(rows, workers, [&](int row, int worker) {
    const auto own = std::span(adjustments).subspan(starts[row], row_params[row].adjustments);
    RowSampler(device_.kernels, room + worker * floats, logits.width, row_params[row])
        .run(logits[row], own, own_masks[row], out + size_t(row) * out_columns);
  });
}

}  // namespace tokenmill
