// What the operations with recurrent state share.
#pragma once

#include <algorithm>

#include "runtime/batch.h"

namespace tokenmill {

// One sequence's recurrent state in one layer, or the slice of it that one task updates. The task
// works in the page of the sequence's block table.
class SequenceState {
 public:
  // Starts from zeros, or from the page that the batch reads. `start` and `size` count floats.
  SequenceState(const StateLayer& layer, const Batch& batch, int sequence, size_t start,
                size_t size)
      : layer_(layer),
        start_(start),
        data_(in_page(batch.final_state_page(layer.group, sequence))) {
    const float* initial = in_page(batch.initial_state_page(layer.group, sequence));
    if (batch.past_lens[sequence] == 0) {
      std::fill_n(data_, size, 0.0f);
    } else if (initial != data_) {
      std::copy_n(initial, size, data_);
    }
  }

  float* data() const { return data_; }
  float* in_page(int page) const { return reinterpret_cast<float*>(layer_.page(page)) + start_; }

 private:
  const StateLayer& layer_;
  size_t start_;
  float* data_;
};

// Calls step(row, state) for each row of a sequence, and copies the state to the pages that the
// batch names after that row. `start` and `size` are those of `SequenceState`.
template <class Step>
void scan_rows(const StateLayer& layer, const Batch& batch, int sequence, size_t start, size_t size,
               Step step) {
  const SequenceState state(layer, batch, sequence, start, size);
  for (int row = batch.row_starts[sequence]; row < batch.row_starts[sequence + 1]; ++row) {
    step(row, state.data());
    for (const StateWrite& write : batch.writes_after(row, row + 1)) {
      if (write.group == layer.group) std::copy_n(state.data(), size, state.in_page(write.page));
    }
  }
}

}  // namespace tokenmill
