#pragma once

#include <string_view>

#include "runtime/program.h"

namespace tokenmill {

// Turns the fields of one instruction into operands, and checks each against the tables.
class InstructionReader {
 public:
  static constexpr int kAnyWidth = -1;

  InstructionReader(Record& record, const Program& program, Resources& resources,
                    BatchLimits& limits);

  void require_rows(RowSet needed) const;

  // Values have the instruction's `rows`, apart from `token_value`, which has a row for each token.
  Rows value(std::string_view name, int width = kAnyWidth);
  Rows optional_value(std::string_view name, int width = kAnyWidth);
  Rows token_value(std::string_view name, int width = kAnyWidth);
  IntegerRows integer_value(std::string_view name, int width = kAnyWidth);

  Vector vector(std::string_view name) { return weights.vector(fields.integer(name)); }
  Vector optional_vector(std::string_view name) {
    return fields.has(name) ? vector(name) : Vector{};
  }
  const Matrix& matrix(std::string_view name) { return weights.matrix(fields.integer(name)); }
  const Stack& stack(std::string_view name) { return weights.stack(fields.integer(name)); }
  Activation activation(std::string_view name);

  // The fields "state" and "layer" name a state group and a layer in it, which must have this size.
  StateGroup& state_group();
  StateLayer kv_cache(size_t bytes) { return state_layer(bytes, false); }
  StateLayer recurrent_state(size_t floats) { return state_layer(floats * sizeof(float), true); }

  // An instruction that calls body(kernels, batch, row) for each row, on all threads.
  template <class Body>
  Instruction for_each_row(Body body) const {
    return [body, rows = rows, &device = device](const Batch& batch) {
      device.pool.for_rows(batch.count(rows), [&](int row) { body(device.kernels, batch, row); });
    };
  }

  Record& fields;
  Device& device;
  Communicator* const communicator;
  const Weights& weights;
  BatchLimits& limits;
  const RowSet rows;  // of the instruction's results
  // The loader of an instruction that can take long sets this, for the runs that must pause.
  SlicedInstruction sliced;

 private:
  Value checked_value(std::string_view name, DataType type, RowSet row_set, int width);
  StateLayer state_layer(size_t bytes, bool is_recurrent);

  const Program& program_;
  std::vector<StateGroup>& state_;
};

}  // namespace tokenmill
