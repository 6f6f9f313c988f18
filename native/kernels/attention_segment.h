// What attention over one segment needs in every format: prefetching, the softmax, and merging.
#pragma once

#include "kernels/activations.h"
#include "kernels/streaming.h"

namespace tokenmill::TOKENMILL_ISA {

enum CacheHalf { kKeys, kValues };

struct PageRange {
  int begin;
  int end;

  int count() const { return end - begin; }
};

// The pages of a segment that any of some consecutive rows sees.
TOKENMILL_INLINE PageRange seen_pages(const AttentionRow* views, int rows) {
  return {views[0].begin / kPageTokens, (views[rows - 1].end + kPageTokens - 1) / kPageTokens};
}

// Pages lie scattered, so the processor cannot guess them. This fetches the next segment at an even
// pace during the work on the present one. It walks through several pages at once, since one short
// stream gets only two thirds of a core's bandwidth.
class Prefetcher {
 public:
  // `work` is the sum of all that `advance` will be given.
  Prefetcher(const NextPages& next, int work) : next_(next) {
    const int lines = (next.bytes + kCacheLine - 1) / kCacheLine;
    const int64_t steps = (next.count + kStreams - 1) / kStreams * lines;
    pace_ = steps * kOneStep / max(work, 1) + 1;
    if (next.count > 0) open_streams();
  }

  TOKENMILL_INLINE void advance(int work = 1) {
    for (owed_ += pace_ * work; owed_ >= kOneStep && first_ < next_.count; owed_ -= kOneStep) {
      TOKENMILL_UNROLL
      for (const uint8_t* stream : streams_) __builtin_prefetch(stream + offset_, 0, kSecondLevel);
      if ((offset_ += kCacheLine) < next_.bytes) continue;
      first_ += kStreams;
      open_streams();
    }
  }

 private:
  static constexpr int kStreams = 8;
  static constexpr int64_t kOneStep = 1 << 16;

  TOKENMILL_INLINE void open_streams() {
    offset_ = 0;
    for (int i = 0; i < kStreams; ++i) streams_[i] = next_.shares[min(first_ + i, next_.count - 1)];
  }

  NextPages next_;
  const uint8_t* streams_[kStreams] = {};
  ptrdiff_t offset_ = 0;
  int first_ = 0;
  int64_t pace_;
  int64_t owed_ = 0;
};

inline void adjust_scores(const AttentionSegment& segment, const AttentionRow& view,
                          float* scores) {
  if (const float cap = segment.softcap; cap != 0) {
    for (int i = view.begin / kLanes * kLanes; i < view.end; i += kLanes) {
      store(scores + i, tanh(load<F32>(scores + i) / cap) * cap);
    }
  }
  if (view.slope != 0) {
    for (int i = view.begin; i < view.end; ++i) scores[i] += view.slope * (i - view.position);
  }
  if (view.biases) {
    for (int i = view.begin; i < view.end; ++i) {
      scores[i] += view.biases[min(segment.furthest, max(-segment.furthest, i - view.position))];
    }
  }
}

// Of 2^r for r within 0.5 of 0, fitted to relative errors of 1e-7 and of 8e-5.
constexpr float kFinePowerTerms[] = {0.00132647269f, 0.00967151266f, 0.0555073374f,
                                     0.240222421f,   0.693146978f,   1.0f};
constexpr float kCoarsePowerTerms[] = {0.0551717673f, 0.242611579f, 0.693261009f, 0.999928047f};

// Writes e^(score - peak), in half the instructions of `exp`. It stops at e^-55, which counts for
// nothing beside the peak's 1, and keeps the products clear of slow subnormal numbers. NaN stays
// NaN. The vectors go through each step together, since one alone mostly waits for its last step.
template <int kTerms, int kVectors>
TOKENMILL_INLINE void exponentiate_scores(const float* scores, float peak,
                                          const float (&terms)[kTerms], F32 (&weights)[kVectors]) {
  constexpr float kLog2E = 1.44269504f, kBiasedRounder = kRounder + 127;
  F32 exponents[kVectors], remainders[kVectors];
  const auto for_each = [](auto step) {
    TOKENMILL_UNROLL
    for (int v = 0; v < kVectors; ++v) step(v);
  };
  for_each(
      [&](int v) { remainders[v] = max(splat(-55.0f), load<F32>(scores + v * kLanes) - peak); });
  for_each([&](int v) { exponents[v] = fma(remainders[v], splat(kLog2E), splat(kBiasedRounder)); });
  for_each([&](int v) {
    remainders[v] = fma(remainders[v], splat(kLog2E), kBiasedRounder - exponents[v]);
  });
  for_each([&](int v) { weights[v] = splat(terms[0]); });
  TOKENMILL_UNROLL
  for (int i = 1; i < kTerms; ++i) {
    for_each([&](int v) { weights[v] = fma(weights[v], remainders[v], splat(terms[i])); });
  }
  for_each([&](int v) { weights[v] *= (F32)((U32)exponents[v] << 23); });
}

// The softmax takes so many vectors at once, and so covers whole runs of places.
constexpr int kRunVectors = 4, kRunPlaces = kRunVectors * kLanes;

using Run = F32[kRunVectors];

TOKENMILL_INLINE F32 sum_of_run(const Run& run) { return (run[0] + run[1]) + (run[2] + run[3]); }
TOKENMILL_INLINE F32 max_of_run(const Run& run) {
  return max(max(run[0], run[1]), max(run[2], run[3]));
}

TOKENMILL_INLINE int first_run(const AttentionRow& view) { return view.begin & -kRunPlaces; }

// Of the vector that starts at `place`, keeps the lanes that the row sees.
TOKENMILL_INLINE F32 where_seen(const AttentionRow& view, int place, F32 lanes, float filler) {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const I32 places = place + load<I32>(kNumbers);
  return (places >= view.begin) & (places < view.end) ? lanes : splat(filler);
}

TOKENMILL_INLINE bool sees_whole_run(const AttentionRow& view, int start) {
  return __builtin_expect(start >= view.begin && start + kRunPlaces <= view.end, true);
}

// Hides the scores in a row's runs that it does not see, and returns the highest of the others.
TOKENMILL_INLINE float mask_scores(float* scores, const AttentionRow& view) {
  Run highest;
  for (F32& own : highest) own = splat(-__FLT_MAX__);
  for (int start = first_run(view); start < view.end; start += kRunPlaces) {
    if (!sees_whole_run(view, start)) {
      for (int i = start; i < start + kRunPlaces; i += kLanes) {
        store(scores + i, where_seen(view, i, load<F32>(scores + i), -kInfinity));
      }
    }
    TOKENMILL_UNROLL
    for (int v = 0; v < kRunVectors; ++v) {
      highest[v] = max(highest[v], load<F32>(scores + start + v * kLanes));
    }
  }
  return max_lane(max_of_run(highest));
}

inline void merge_partial(const float* partial, int dim, float* total) {
  const float peak = max(partial[dim], total[dim]);
  const F32 old_share = exp(splat(total[dim] - peak));
  const F32 new_share = exp(splat(partial[dim] - peak));
  for (int i = 0; i < dim; i += kLanes) {
    store(total + i, load<F32>(total + i) * old_share + load<F32>(partial + i) * new_share);
  }
  total[dim] = peak;
  total[dim + 1] = total[dim + 1] * old_share[0] + partial[dim + 1] * new_share[0];
}

inline void finish_attention(float* total, const HeadShape& shape, float* out) {
  const float factor = 1.0f / total[shape.value_dim + 1];
  for (int i = 0; i < shape.value_size; i += kLanes) {
    store_up_to(out + i, load<F32>(total + i) * factor, shape.value_size - i);
  }
}

}  // namespace tokenmill::TOKENMILL_ISA
