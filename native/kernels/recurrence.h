// One head of a linear attention over consecutive tokens. ir/ops/recurrence.py has the equations.
//
// The columns of the state are independent, so a slice of them stays in the first-level cache for
// all the tokens. The chunked form with matrix products would save one operation in three or four,
// but its bits would depend on where the chunks start.
#pragma once

#include "kernels/activations.h"
#include "kernels/streaming.h"

namespace tokenmill::TOKENMILL_ISA {

// The tokens of a run, over `kVectors` vectors of the state's columns.
template <RecurrentRule kRule, int kVectors>
class SliceScan {
 public:
  SliceScan(const RecurrentRun& run, int column) : run_(run), column_(column) {}

  void scan() {
    // The rows of a slice lie a power of two apart, and would evict each other from the cache.
    constexpr int kMostCopiedKeys = 256;
    alignas(kCacheLine) float copy[kMostCopiedKeys * kColumns];
    const Slice last = {run_.final_state + column_, run_.dim};
    const Slice between = run_.key_size <= kMostCopiedKeys ? Slice{copy, kColumns} : last;

    from_ = {run_.initial_state + column_, run_.dim};
    if constexpr (kRule == RecurrentRule::delta) recall(run_.keys[0]);
    for (int token = 0; token < run_.tokens; ++token) {
      to_ = token + 1 < run_.tokens ? between : last;
      prefetch_inputs(token + kTokensAhead);
      for_vectors([&](int v) {
        values_[v] = load_up_to(run_.values[token] + first_of(v), run_.value_size - first_of(v));
        sums_[v] = F32{};
      });
      if constexpr (kRule == RecurrentRule::rwkv6) rwkv6(token);
      if constexpr (kRule == RecurrentRule::rwkv7) rwkv7(token);
      if constexpr (kRule == RecurrentRule::delta) delta(token);
      if constexpr (kRule == RecurrentRule::mamba2) mamba2(token);
      for_vectors([&](int v) {
        store_up_to(run_.out[token] + first_of(v), sums_[v], run_.value_size - first_of(v));
      });
      from_ = {to_.data, to_.stride};
    }
  }

 private:
  static constexpr int kColumns = kVectors * kLanes;
  static constexpr int kLineFloats = kCacheLine / sizeof(float);
  static constexpr int kTokensAhead = 2;
  using Slice = Strided<float>;

  template <class Body>
  static void for_vectors(Body body) {
    TOKENMILL_UNROLL
    for (int v = 0; v < kVectors; ++v) body(v);
  }

  int first_of(int v) const { return column_ + v * kLanes; }
  F32 old_state(int key, int v) const { return load<F32>(from_[key] + v * kLanes); }
  F32 set_state(int key, int v, F32 state) const {
    store(to_[key] + v * kLanes, state);
    return state;
  }

  // Tokens lie too far apart for the processor to foresee them.
  void prefetch_inputs(int token) const {
    if (token >= run_.tokens) return;
    for (int i = 0; i < run_.key_size; i += kLineFloats) {
      __builtin_prefetch(run_.queries[token] + i);
      __builtin_prefetch(run_.keys[token] + i);
    }
    for (int i = column_; i < column_ + kColumns; i += kLineFloats) {
      __builtin_prefetch(run_.values[token] + i);
      __builtin_prefetch(run_.out[token] + i, 1);
    }
  }

  // A decoding step finds the state in main memory, and slices read it out of order. So each asks
  // for its share of the next head's, in order.
  void prefetch_next_head(int key) const {
    const float* share = run_.initial_state + (run_.dim + column_) * run_.key_size;
    for (int i = 0; i < kColumns; i += kLineFloats) {
      __builtin_prefetch(share + key * kColumns + i, 0, kSecondLevel);
    }
  }

  // recalled = probe S
  void recall(const float* probe) {
    for_vectors([&](int v) { recalled_[v] = F32{}; });
    for (int i = 0; i < run_.key_size; ++i) {
      const F32 factor = splat(probe[i]);
      for_vectors([&](int v) { recalled_[v] = fma(factor, old_state(i, v), recalled_[v]); });
    }
  }

  // S = decay S + key' values, and sums += query S. With `kRecalls`, recalled += next key S too.
  template <bool kRecalls>
  void write_and_read(int token) {
    const F32 decay = splat(*run_.decay[token]);
    const auto update = [&](int i) {
      const F32 key = splat(run_.keys[token][i]), query = splat(run_.queries[token][i]);
      const F32 next_key = kRecalls ? splat(run_.keys[token + 1][i]) : F32{};
      for_vectors([&](int v) {
        const F32 state = set_state(i, v, fma(key, values_[v], old_state(i, v) * decay));
        sums_[v] = fma(query, state, sums_[v]);
        if constexpr (kRecalls) recalled_[v] = fma(next_key, state, recalled_[v]);
      });
    };
    if (token > 0) {
      for (int i = 0; i < run_.key_size; ++i) update(i);
      return;
    }
    for (int i = 0; i < run_.key_size; ++i) {
      prefetch_next_head(i);
      update(i);
    }
  }

  void rwkv6(int token) {
    for (int i = 0; i < run_.key_size; ++i) {
      const F32 key = splat(run_.keys[token][i]), query = splat(run_.queries[token][i]);
      const F32 bonus = splat(run_.bonus[i]), decay = splat(run_.decay[token][i]);
      for_vectors([&](int v) {
        const F32 state = old_state(i, v), news = values_[v] * key;
        sums_[v] = fma(query, fma(news, bonus, state), sums_[v]);
        set_state(i, v, fma(state, decay, news));
      });
    }
  }

  void rwkv7(int token) {
    recall(run_.removal[token]);
    for (int i = 0; i < run_.key_size; ++i) {
      const F32 key = splat(run_.keys[token][i]), query = splat(run_.queries[token][i]);
      const F32 removed = splat(-run_.removal[token][i] * run_.strength[token][i]);
      const F32 decay = splat(run_.decay[token][i]);
      for_vectors([&](int v) {
        const F32 news = fma(removed, recalled_[v], key * values_[v]);
        sums_[v] = fma(query, set_state(i, v, fma(old_state(i, v), decay, news)), sums_[v]);
      });
    }
  }

  // The pass that writes the state also recalls for the next token, in the order of `recall`.
  void delta(int token) {
    const float decay = *run_.decay[token], strength = *run_.strength[token];
    for_vectors([&](int v) {
      values_[v] = (values_[v] - recalled_[v] * decay) * strength;
      recalled_[v] = F32{};
    });
    if (token + 1 < run_.tokens) return write_and_read<true>(token);
    write_and_read<false>(token);
  }

  void mamba2(int token) {
    for_vectors([&](int v) {
      sums_[v] = values_[v] * *run_.bonus;
      values_[v] = values_[v] * *run_.strength[token];
    });
    write_and_read<false>(token);
  }

  const RecurrentRun run_;  // A copy, which no store to the state can alias.
  const int column_;
  Strided<const float> from_;
  Slice to_;
  F32 values_[kVectors], sums_[kVectors], recalled_[kVectors];
};

template <RecurrentRule kRule>
TOKENMILL_FLATTEN void scan_slices(const RecurrentRun& run) {
  // Several vectors at once, since each sum over the keys is one long chain. With 128 keys, the
  // slice takes at most half of the first-level cache.
  constexpr int kVectors = kLanes == 16 ? 2 : kRegisters / 4;
  int column = 0;
  for (; column + kVectors * kLanes <= run.dim; column += kVectors * kLanes) {
    SliceScan<kRule, kVectors>(run, column).scan();
  }
  for (; column < run.dim; column += kLanes) SliceScan<kRule, 1>(run, column).scan();
}

inline void recur(const RecurrentRun& run) {
  using enum RecurrentRule;
  constexpr void (*kScans[])(const RecurrentRun&) = {scan_slices<rwkv6>, scan_slices<rwkv7>,
                                                     scan_slices<delta>, scan_slices<mamba2>};
  kScans[static_cast<int>(run.rule)](run);
}

}  // namespace tokenmill::TOKENMILL_ISA
