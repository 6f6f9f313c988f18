// The runtime's one entry point: it loads a lowered model, checks it and allocates its memory.
//
// A lowered model is a list of records (runtime/records.h has their encoding). The records of one
// kind form a table, and a record refers to earlier ones by their index in that table.
//
//   format       coding; for each field of the format, its type and `<field>_group`; levels
//   order        inputs: the input that each column of a matrix multiplies (GPTQ's act-order)
//   vector       block, offset, size: float32 weights, in one of the caller's blocks of memory
//   stack        block, rows, columns: one or more packed matrices of that shape. part_rows,
//                part_formats, part_orders (or -1) and part_offsets list their parts, top to bottom
//   state        recurrent, format, pages, page_bytes, layer_starts, layer_bytes: a state group
//   program      name, tokens, outputs: begins a program for batches with up to that many rows
//
// These belong to the program that began last. A value is (buffer, first column, width).
//
//   buffer       type, rows, width
//   value        name, value: an input, as "input.NAME", or an output, as "output.NAME"
//   instruction  op, rows, and the fields that the operation's loader in native/ops/ reads
//
// A package leaves its sizes to a Capacity. Its `program` has only a name, and its `state` has
// recurrent, format, window and sinks.
#pragma once

#include <map>
#include <span>
#include <string>

#include "runtime/program.h"

namespace tokenmill {

class Executable {
 public:
  // Throws std::invalid_argument, with the reason, unless `lowered` is sound. The device, the
  // blocks and the communicator (which may be null) must outlive the executable.
  Executable(Device& device, std::span<const uint8_t> lowered, WeightBlocks blocks,
             Communicator* communicator);
  // Loads the records of a package, whose header is checked already. `capacity` must outlive it.
  Executable(Device& device, std::span<const uint8_t> records, WeightBlocks blocks,
             Capacity& capacity);
  Executable(const Executable&) = delete;

  Program& program(const std::string& name);
  StateGroup& state(int group) { return entry_of(resources_.state, group, "state group"); }
  std::span<const StateGroup> state_groups() const { return resources_.state; }

 private:
  void load(std::span<const uint8_t> bytes);
  void add(Record& record);
  void add_state(Record& record);
  void add_program(Record& record);
  Program& last_program();

  Resources resources_;
  std::map<std::string, Program> programs_;
  Program* last_program_ = nullptr;
};

}  // namespace tokenmill
