#include "runtime/memory.h"

#include <new>
#include <string>

#include "runtime/platform.h"
#include "runtime/require.h"

namespace tokenmill {
namespace {

constexpr size_t kHugePage = 2 << 20;

struct OutOfMemory : std::bad_alloc {
  explicit OutOfMemory(size_t bytes)
      : message("the system refuses " + std::to_string(bytes) + " bytes of memory") {}
  const char* what() const noexcept override { return message.c_str(); }

  std::string message;
};

}  // namespace

Memory::Memory(size_t count, size_t item_bytes) {
  ptrdiff_t bytes;
  require(!__builtin_mul_overflow(count, item_bytes, &bytes), count, " times ", item_bytes,
          " bytes cannot be addressed");
  const size_t mapped = size_t(bytes) + kHugePage;
  void* mapping = platform::map_zeros(mapped);
  if (!mapping) throw OutOfMemory(bytes);
  mapping_ = {mapping, Unmap{mapped}};
  if (size_t(bytes) >= kHugePage) {
    platform::advise({static_cast<uint8_t*>(mapping), mapped}, platform::Advice::huge_pages);
  }
  data_ = static_cast<uint8_t*>(mapping) + -reinterpret_cast<uintptr_t>(mapping) % kHugePage;
}

void Memory::Unmap::operator()(void* mapping) const { platform::unmap(mapping, bytes); }

}  // namespace tokenmill
