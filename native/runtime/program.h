#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "runtime/batch.h"
#include "runtime/communicator.h"
#include "runtime/device.h"
#include "runtime/memory.h"
#include "runtime/records.h"
#include "runtime/state.h"
#include "runtime/weights.h"

namespace tokenmill {

// What all the programs of a model share.
struct Resources {
  Device& device;
  Communicator* communicator;  // or null, without tensor parallelism
  Weights weights;
  std::vector<StateGroup> state;
  Capacity* capacity = nullptr;  // only for a package
};

enum class DataType { f32, i32 };

// A range of columns in one of a program's buffers. Both data types take 4 bytes.
struct Value {
  DataType type;
  RowSet row_set;
  void* data;
  ptrdiff_t stride;
  int capacity;
  int width;

  template <class Element>
  RowsOf<Element> as() const {
    return {static_cast<Element*>(data), stride, capacity, width};
  }
};

using Instruction = std::function<void(const Batch&)>;
// Runs the slice of an instruction that has this number, and returns whether another follows. The
// slices give the same bits as the whole, and share nothing but the program's buffers.
using SlicedInstruction = std::function<bool(const Batch&, int slice)>;

// The multiplications that each thread is to do in a slice: 10 to 50 ms of work.
constexpr int64_t kSliceWork = 1 << 30;

// A list of instructions over buffers of its own. Shapes are checked as it is loaded and indices
// before it runs, so that neither a program nor a batch can make a kernel leave its memory.
class Program {
 public:
  Program(Resources& resources, Record& record);
  Program(const Program&) = delete;

  void add_buffer(Record& record);
  void add_named_value(Record& record);
  void add_instruction(Record& record);

  // All the columns of a buffer.
  const Value& buffer(int index) const { return entry_of(buffers_, index, "buffer"); }
  // The value that a record's field gives as (buffer, first column, width).
  Value read_value(Record& record, std::string_view field) const;
  // An input, which the caller fills before a run, or an output.
  const Value& named_value(const std::string& name) const;

  // Starts at the place `first`, and pauses once `seconds` have passed. Returns the next place, or
  // 0 at the end. A place is an instruction's index, plus their count for each of its slices that
  // is done. A start at 0 first makes the batch's page copies.
  int run(const Batch& batch, int first, double seconds);

  // Seconds that each instruction has taken so far.
  std::vector<double> seconds() const;

 private:
  struct TimedInstruction {
    Instruction run;
    SlicedInstruction run_slice;  // or null
    double seconds = 0;
  };

  Resources& resources_;
  BatchLimits limits_;
  std::vector<Memory> memory_;
  std::vector<Value> buffers_;
  std::map<std::string, Value> named_values_;
  std::vector<TimedInstruction> instructions_;
};

}  // namespace tokenmill
