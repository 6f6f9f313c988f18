// What the operations with recurrent state share.
#pragma once

#include <algorithm>

#include "runtime/batch.h"

namespace tokenmill {

// The part of one sequence's recurrent state in one layer that one task updates.
struct SequenceState {
  const StateLayer& layer;
  const Batch& batch;
  int sequence;
  size_t start;  // in floats
  size_t size;

  float* in_page(int page) const { return reinterpret_cast<float*>(layer.page(page)) + start; }
  float* final() const { return in_page(batch.final_state_page(layer.group, sequence)); }

  // The state before the sequence's first row. A new sequence gets zeros in its final page.
  const float* initial() const {
    if (batch.past_lens[sequence] > 0)
      return in_page(batch.initial_state_page(layer.group, sequence));
    std::fill_n(final(), size, 0.0f);
    return final();
  }

  void copy(const float* from, float* to) const {
    if (from != to) std::copy_n(from, size, to);
  }

  // Calls advance(first row, end row, state before, state after) for runs of rows that cover the
  // sequence. A run ends wherever the batch names a page, and leaves the state right there.
  template <class Advance>
  void for_runs(Advance advance) const {
    const float* state = initial();
    int row = batch.row_starts[sequence];
    const auto advance_to = [&](int end, float* target) {
      if (row < end) {
        advance(row, end, state, target);
      } else {
        copy(state, target);
      }
      row = end;
      state = target;
    };
    const int end = batch.row_starts[sequence + 1];
    for (const StateWrite& write : batch.writes_after(row, end)) {
      if (write.group == layer.group) advance_to(write.row + 1, in_page(write.page));
    }
    advance_to(end, final());
  }
};

// Calls step(row, state) for each row of a sequence, to update the state in place. `start` and
// `size` are those of `SequenceState`.
template <class Step>
void scan_rows(const StateLayer& layer, const Batch& batch, int sequence, size_t start, size_t size,
               Step step) {
  const SequenceState state{layer, batch, sequence, start, size};
  state.for_runs([&](int first, int end, const float* before, float* after) {
    state.copy(before, after);
    for (int row = first; row < end; ++row) step(row, after);
  });
}

}  // namespace tokenmill
