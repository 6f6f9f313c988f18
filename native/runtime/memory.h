#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace tokenmill {

// Zeroed bytes that cost nothing until they are touched. They lie on huge pages where the system
// gives those, since weights and caches stream faster from them.
class Memory {
 public:
  // Room for `count` items. Throws std::bad_alloc, with a message, if the system has none.
  Memory(size_t count, size_t item_bytes);

  uint8_t* data() const { return data_; }

 private:
  struct Unmap {
    size_t bytes;
    void operator()(void* mapping) const;
  };

  std::unique_ptr<void, Unmap> mapping_;
  uint8_t* data_;
};

}  // namespace tokenmill
