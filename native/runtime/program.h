#pragma once

#include <climits>
#include <functional>
#include <span>
#include <vector>

#include "runtime/attention.h"
#include "runtime/batch.h"
#include "runtime/device.h"
#include "runtime/linear.h"
#include "runtime/operands.h"

namespace tokenmill {

// Whether an instruction has a row for each token of the batch, or only for its output rows.
enum class RowSet { tokens, outputs };

// A list of instructions over fixed buffers. Shapes are checked as it is built and indices before
// it runs, so that no argument can make a kernel leave its memory. ir/ops.py defines each
// operation.
class Program {
 public:
  explicit Program(Device& device) : device_(device) {}

  const Device& device() const { return device_; }

  void embed(PackedMatrix table, Rows out);
  void linear(RowSet rows, const Linear& op, size_t bias_size);
  void add(RowSet rows, Rows a, Rows b, Rows out);
  void swiglu(RowSet rows, Rows input, Rows out);
  void rms_norm(RowSet rows, Rows input, std::span<const float> weight, float epsilon, Rows out);
  void rotation(std::vector<float> frequencies, float scale, Rows out);
  void rope(Rows input, Rows rotation, Rows out);
  void attention(const Attention& op);
  void output_rows(Rows input, Rows out);

  void run(const Batch& batch);

  // Seconds that each instruction has taken so far.
  std::vector<double> seconds() const;

 private:
  struct Instruction {
    std::function<void(const Batch&)> run;
    double seconds = 0;
  };
  // What the instructions so far allow a batch to hold.
  struct Limits {
    int tokens = INT_MAX;
    int outputs = INT_MAX;
    int vocabulary = INT_MAX;
    std::vector<int> pages;  // by state group
  };

  void use(RowSet rows, Rows operand, int width);
  void check(const Batch& batch) const;
  // Adds an instruction that calls body(batch, row) for each row.
  template <class Body>
  void each_row(RowSet rows, Body body);

  Device& device_;
  Scratch scratch_;
  Limits limits_;
  std::vector<Instruction> instructions_;
};

}  // namespace tokenmill
