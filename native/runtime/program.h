#pragma once

#include <climits>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "runtime/attention.h"
#include "runtime/batch.h"
#include "runtime/communicator.h"
#include "runtime/device.h"
#include "runtime/linear.h"

namespace tokenmill {

enum class EmbedIndex { tokens, positions, token_types };

// Empty if it is absent.
using Weights = std::span<const float>;

// A list of instructions over fixed buffers. Shapes are checked as it is built and indices before
// it runs, so that no argument can make a kernel leave its memory. ir/ops.py defines each
// operation.
class Program {
 public:
  explicit Program(Device& device) : device_(device) {}

  const Device& device() const { return device_; }

  // program_rows.cpp
  void embed(std::optional<PackedMatrix> table, EmbedIndex index, int offset, Rows out);
  void constant(RowSet rows, Weights values, Rows out);
  void activate(RowSet rows, Activation function, Rows input, float before, float after, Rows out);
  void gate(RowSet rows, Activation function, Rows input, Rows out);
  void combine(RowSet rows, Combination how, Rows a, Rows b, Rows out);
  void norm(RowSet rows, Rows input, Weights weight, Weights bias, int group, float epsilon,
            bool centers, Rows out);
  void rotation(std::vector<float> frequencies, float scale, Rows out);
  void rope(Rows input, Rows rotation, int head_size, bool pairs_neighbours, Rows out);
  void output_rows(Rows input, Rows out);
  void mean_rows(Rows input, Rows out);

  // program_state.cpp
  void attention(AttentionRule rule, Rows queries, Rows keys, Rows values, Weights slopes,
                 Weights distance_biases, CacheLayer cache, Rows out);
  void convolve(Rows input, Weights taps, int state_group, CacheLayer state, Rows out);
  void recurrence(Rows queries, Rows keys, Rows values, Rows decay, Rows strength, Weights bonus,
                  int key_size, int value_size, int state_group, CacheLayer state, Rows out);

  // program_matrices.cpp
  void linear(RowSet rows, Rows input, PackedMatrix matrix, std::vector<int32_t> order,
              Weights bias, Activation function, bool gated, Rows residual, Rows out);
  // Each branch, unless it is null, turns `branch_in` into `branch_out`.
  void branches(RowSet rows, Rows input, Rows base, Rows scores, int chosen, bool normalizes,
                std::vector<Program*> branches, Rows branch_in, Rows branch_out, Rows out);

  // program_exchange.cpp
  // The sum of every rank's input, or with `edges` their inputs side by side.
  void exchange(RowSet rows, Communicator* ranks, Rows input, std::vector<int32_t> edges,
                bool only_to_first, Rows out);

  // Starts at the instruction `first`, and pauses once `seconds` have passed. Returns the next
  // instruction, or 0 at the end.
  int run(const Batch& batch, int first, double seconds);

  // Seconds that each instruction has taken so far.
  std::vector<double> seconds() const;

 private:
  struct Instruction {
    std::function<void(const Batch&)> run;
    double seconds = 0;
  };
  struct StateLimits {
    int pages = INT_MAX;
    bool has_page_a_token = false;
  };
  // What the instructions so far allow a batch to hold.
  struct Limits {
    int tokens = INT_MAX;
    int outputs = INT_MAX;
    int indices[3] = {INT_MAX, INT_MAX, INT_MAX};  // by EmbedIndex
    int feature_width = 0;
    int output_span = 1;
    bool needs_output_a_sequence = false;
    bool needs_whole_sequences = false;
    bool reads_batch = false;  // beyond its number of rows, so that it cannot be a branch
    std::vector<StateLimits> state;
  };

  void use(RowSet rows, Rows operand, int width);
  void use_state(int group, CacheLayer layer, size_t bytes, bool has_page_a_token);
  void check(const Batch& batch) const;
  void check_state(const Batch& batch) const;
  void add(std::function<void(const Batch&)> run) { instructions_.push_back({std::move(run)}); }

  // Calls body(row) for each row, on all threads.
  template <class Body>
  void for_rows(int total, Body body) {
    // Fewer rows than this are not worth handing to another core.
    constexpr int kRowsPerTask = 4;
    device_.pool.run(ceil_div(total, kRowsPerTask), [&](int task, int) {
      const int end = std::min(total, (task + 1) * kRowsPerTask);
      for (int row = task * kRowsPerTask; row < end; ++row) body(row);
    });
  }

  // Adds an instruction that calls body(batch, row) for each row.
  template <class Body>
  void each_row(RowSet rows, Body body) {
    add([=, this](const Batch& batch) {
      for_rows(batch.count(rows), [&](int row) { body(batch, row); });
    });
  }

  Device& device_;
  Limits limits_;
  std::vector<Instruction> instructions_;
};

}  // namespace tokenmill
