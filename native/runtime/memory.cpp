#include "runtime/memory.h"

#include <new>
#include <string>

#include "runtime/platform.h"
#include "runtime/require.h"

namespace tokenmill {
namespace {

constexpr size_t kHugePage = 2 << 20;
#ifdef __wasm__
// WebAssembly has no pages to align to, and a browser lets one block have most of the 4 GiB.
constexpr size_t kAlignment = 64;
constexpr size_t kMostBytes = SIZE_MAX - kAlignment;
#else
constexpr size_t kAlignment = kHugePage;
constexpr size_t kMostBytes = PTRDIFF_MAX;
#endif

struct OutOfMemory : std::bad_alloc {
  explicit OutOfMemory(size_t bytes)
      : message("the system refuses " + std::to_string(bytes) + " bytes of memory") {}
  const char* what() const noexcept override { return message.c_str(); }

  std::string message;
};

}  // namespace

Memory::Memory(size_t count, size_t item_bytes) {
  size_t bytes;
  require(!__builtin_mul_overflow(count, item_bytes, &bytes) && bytes <= kMostBytes, count,
          " times ", item_bytes, " bytes cannot be addressed");
  const size_t mapped = bytes + kAlignment;
  void* mapping = platform::map_zeros(mapped);
  if (!mapping) throw OutOfMemory(bytes);
  mapping_ = {mapping, Unmap{mapped}};
  if (bytes >= kHugePage) {
    platform::advise({static_cast<uint8_t*>(mapping), mapped}, platform::Advice::huge_pages);
  }
  data_ = static_cast<uint8_t*>(mapping) + -reinterpret_cast<uintptr_t>(mapping) % kAlignment;
}

void Memory::Unmap::operator()(void* mapping) const { platform::unmap(mapping, bytes); }

}  // namespace tokenmill
