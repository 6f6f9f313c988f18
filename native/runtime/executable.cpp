#include "runtime/executable.h"

namespace tokenmill {

Executable::Executable(Device& device, std::span<const uint8_t> lowered, WeightBlocks blocks,
                       Communicator* communicator)
    : resources_{device, communicator, Weights(device, std::move(blocks)), {}} {
  load(lowered);
}

Executable::Executable(Device& device, std::span<const uint8_t> records, WeightBlocks blocks,
                       Capacity& capacity)
    : resources_{device, nullptr, Weights(device, std::move(blocks)), {}, &capacity} {
  load(records);
}

void Executable::load(std::span<const uint8_t> bytes) {
  std::string place;
  try {
    std::span<const uint8_t> records = resources_.capacity ? bytes : records_in(bytes);
    for (size_t index = 0; !records.empty(); ++index) {
      place = "in record " + std::to_string(index) + ", ";
      Record record(records);
      add(record);
      record.require_all_read();
    }
  } catch (const std::invalid_argument& error) {
    refuse("The lowered program cannot be loaded: ", place, error.what(), ".");
  }
}

void Executable::add(Record& record) {
  const std::string_view kind = record.kind();
  if (kind == "format") return resources_.weights.add_format(record);
  if (kind == "order") return resources_.weights.add_order(record);
  if (kind == "vector") return resources_.weights.add_vector(record);
  if (kind == "stack") return resources_.weights.add_stack(record);
  if (kind == "state") return add_state(record);
  if (kind == "program") return add_program(record);
  if (kind == "buffer") return last_program().add_buffer(record);
  if (kind == "value") return last_program().add_named_value(record);
  if (kind == "instruction") return last_program().add_instruction(record);
  refuse("'", kind, "' is not a known kind of record");
}

void Executable::add_state(Record& record) {
  const int index = static_cast<int>(resources_.state.size());
  if (resources_.capacity) {
    resources_.state.emplace_back(index, record, *resources_.capacity);
  } else {
    resources_.state.emplace_back(index, record);
  }
}

void Executable::add_program(Record& record) {
  const std::string name(record.text("name"));
  const auto [entry, is_new] = programs_.try_emplace(name, resources_, record);
  require(is_new, "the name '", name, "' is taken");
  last_program_ = &entry->second;
}

Program& Executable::last_program() {
  require(last_program_, "no program has begun");
  return *last_program_;
}

Program& Executable::program(const std::string& name) {
  require(programs_.contains(name), "there is no program '", name, "'");
  return programs_.at(name);
}

}  // namespace tokenmill
