#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "kernels/kernels.h"
#include "runtime/thread_pool.h"

namespace tokenmill {

// Names of the instruction sets that this processor and system can run, from lowest to highest.
std::vector<std::string> supported_instruction_sets();

constexpr int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }
constexpr int padded(int head_size) { return ceil_div(head_size, kHeadPadding) * kHeadPadding; }

// Working memory that grows to the largest size asked of it, aligned to a cache line.
class Scratch {
 public:
  template <class T>
  T* reserve(size_t count) {
    const size_t lines = count * sizeof(T) / sizeof(Line) + 1;
    if (lines > lines_.size()) {
      lines_ = std::vector<Line>();  // The old and the new memory are never held together.
      lines_.resize(lines);
    }
    return reinterpret_cast<T*>(lines_.data());
  }

  size_t bytes() const { return lines_.size() * sizeof(Line); }

 private:
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  std::vector<Line> lines_;
};

// One instruction set's kernels and the threads that run them. Programs can share a device; they
// then take turns.
struct Device {
  Device(const std::string& instruction_set, int threads);

  // Reads `data` once on all threads, to measure memory bandwidth. Returns its sum as words.
  uint32_t read_memory(const uint8_t* data, size_t bytes);

  const Kernels& kernels;
  ThreadPool pool;
  // The holder of the pool's turn may use these within one instruction.
  Scratch scratch;
  Scratch temporary_kv_cache;  // for attention that keeps nothing beyond its batch
};

}  // namespace tokenmill
