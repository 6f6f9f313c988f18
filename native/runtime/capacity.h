#pragma once

#include <cstdint>
#include <new>
#include <string>

namespace tokenmill {

struct OverMemoryLimit : std::bad_alloc {
  explicit OverMemoryLimit(uint64_t limit)
      : message("the model needs more than the limit of " + std::to_string(limit >> 20) + " MiB") {}
  const char* what() const noexcept override { return message.c_str(); }

  std::string message;
};

// The sizes that a package leaves to the machine that opens it, for one sequence with one output
// row. It also counts the memory that loading takes.
struct Capacity {
  int chunk_tokens;
  int context_tokens;
  uint64_t most_bytes;
  uint64_t bytes = 0;

  void take(uint64_t count, uint64_t item_bytes) {
    if (count > 0 && item_bytes > (most_bytes - bytes) / count) throw OverMemoryLimit(most_bytes);
    bytes += count * item_bytes;
  }
};

}  // namespace tokenmill
