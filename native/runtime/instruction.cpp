#include "runtime/instruction.h"

namespace tokenmill {

InstructionReader::InstructionReader(Record& record, const Program& program, Resources& resources,
                                     BatchLimits& limits)
    : fields(record),
      device(resources.device),
      communicator(resources.communicator),
      weights(resources.weights),
      limits(limits),
      rows(record.choice<RowSet>("rows", {"tokens", "outputs"})),
      program_(program),
      state_(resources.state) {}

void InstructionReader::require_rows(RowSet needed) const {
  require(rows == needed, "the operation needs a row for each ",
          needed == RowSet::tokens ? "token" : "output");
}

Value InstructionReader::checked_value(std::string_view name, DataType type, RowSet row_set,
                                       int width) {
  const Value value = program_.read_value(fields, name);
  require(value.type == type, "the value '", name, "' has the wrong data type");
  require(value.row_set == row_set, "the value '", name, "' has the wrong set of rows");
  require(width == kAnyWidth || value.width == width, "the value '", name, "' has ", value.width,
          " columns where the operation needs ", width);
  return value;
}

Rows InstructionReader::value(std::string_view name, int width) {
  return checked_value(name, DataType::f32, rows, width).as<float>();
}

Rows InstructionReader::optional_value(std::string_view name, int width) {
  return fields.has(name) ? value(name, width) : Rows{};
}

Rows InstructionReader::token_value(std::string_view name, int width) {
  return checked_value(name, DataType::f32, RowSet::tokens, width).as<float>();
}

IntegerRows InstructionReader::integer_value(std::string_view name, int width) {
  return checked_value(name, DataType::i32, rows, width).as<int32_t>();
}

Activation InstructionReader::activation(std::string_view name) {
  return fields.choice<Activation>(
      name, {"identity", "silu", "gelu", "gelu_tanh", "quick_gelu", "relu", "relu_squared", "tanh",
             "sigmoid", "exp", "softplus"});
}

StateGroup& InstructionReader::state_group() {
  return entry_of(state_, fields.integer("state"), "state group");
}

StateLayer InstructionReader::state_layer(size_t bytes, bool is_recurrent) {
  StateGroup& group = state_group();
  require(group.is_recurrent == is_recurrent, "the state group is of the wrong kind");
  const StateLayer layer = group.layer(fields.integer("layer"), bytes);
  limits.state[layer.group] = {group.pages, is_recurrent};
  return layer;
}

}  // namespace tokenmill
