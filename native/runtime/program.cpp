#include "runtime/program.h"

#include <chrono>
#include <cmath>

#include "ops/operations.h"
#include "runtime/mapped_file.h"

namespace tokenmill {
namespace {

InstructionLoader loader_of(std::string_view name) {
  for (const Operations* table : kAllOperations) {
    const auto found = std::ranges::find(*table, name, &Operation::name);
    if (found != table->end()) return found->load;
  }
  refuse("this runtime has no operation '", name, "'");
}

}  // namespace

Program::Program(Resources& resources, Record& record) : resources_(resources) {
  const Capacity* capacity = resources.capacity;
  limits_.tokens = capacity ? capacity->chunk_tokens : record.integer("tokens", 0, kLargestSide);
  limits_.outputs = capacity ? 1 : record.integer("outputs", 0, kLargestSide);
}

void Program::add_buffer(Record& record) {
  const auto type = record.choice<DataType>("type", {"f32", "i32"});
  const auto row_set = record.choice<RowSet>("rows", {"tokens", "outputs"});
  const int width = record.integer("width", 1, kLargestSide);
  const int capacity = row_set == RowSet::tokens ? limits_.tokens : limits_.outputs;
  if (resources_.capacity) resources_.capacity->take(capacity, width * sizeof(float));
  const Memory& memory = memory_.emplace_back(capacity, width * sizeof(float));
  buffers_.push_back({type, row_set, memory.data(), width, capacity, width});
}

Value Program::read_value(Record& record, std::string_view field) const {
  const std::vector<int32_t> numbers = record.integers(field, 0, kLargestSide);
  require(numbers.size() == 3, "the value '", field, "' needs a buffer, a column and a width");
  const int start = numbers[1], width = numbers[2];
  Value value = buffer(numbers[0]);
  require(width > 0 && start + width <= value.width, "the value '", field,
          "' lies outside its buffer");
  value.data = static_cast<float*>(value.data) + start;
  value.width = width;
  return value;
}

void Program::add_named_value(Record& record) {
  const std::string name(record.text("name"));
  require(named_values_.emplace(name, read_value(record, "value")).second, "the name '", name,
          "' is taken");
}

const Value& Program::named_value(const std::string& name) const {
  require(named_values_.contains(name), "the program has no value '", name, "'");
  return named_values_.at(name);
}

void Program::add_instruction(Record& record) {
  const InstructionLoader load = loader_of(record.text("op"));
  InstructionReader reader(record, *this, resources_, limits_);
  const Instruction whole = load(reader);
  instructions_.push_back({whole, reader.sliced});
}

int Program::run(const Batch& batch, int first, double seconds) {
  using Clock = std::chrono::steady_clock;
  const int count = static_cast<int>(instructions_.size());
  int next = first > 0 && count > 0 ? first % count : 0;
  int slice = first > 0 && count > 0 ? first / count : 0;
  require(first == next || (slice > 0 && instructions_[next].run_slice), "there is no instruction ",
          first);
  limits_.check(batch);
  std::lock_guard turn(resources_.device.pool.turn());
  if (first == 0) {
    for (const auto& [group, source, target] : batch.copies) {
      entry_of(resources_.state, group, "state group").copy_page(source, target);
    }
  }
  Clock::time_point start = Clock::now();
  while (next < count) {
    if (const int place = next + slice * count; place != first && seconds <= 0) return place;
    TimedInstruction& instruction = instructions_[next];
    const bool is_sliced = instruction.run_slice && (slice > 0 || std::isfinite(seconds));
    if (!is_sliced) instruction.run(batch);
    slice = is_sliced && instruction.run_slice(batch, slice) ? slice + 1 : 0;
    next += slice == 0;
    const Clock::time_point end = Clock::now();
    const double spent = std::chrono::duration<double>(end - start).count();
    instruction.seconds += spent;
    seconds -= spent;
    start = end;
  }
  if (const MappedFile* file = resources_.weights.blocks().file) file->require_intact();
  return 0;
}

std::vector<double> Program::seconds() const {
  std::lock_guard turn(resources_.device.pool.turn());
  std::vector<double> seconds;
  for (const TimedInstruction& instruction : instructions_) seconds.push_back(instruction.seconds);
  return seconds;
}

}  // namespace tokenmill
