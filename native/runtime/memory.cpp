#include "runtime/memory.h"

#include <sys/mman.h>

#include <new>
#include <string>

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
  void* mapping = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) throw OutOfMemory(bytes);
  mapping_ = {mapping, Unmap{mapped}};
#ifdef MADV_HUGEPAGE
  // This fails, harmlessly, on a kernel that was built without huge pages.
  if (size_t(bytes) >= kHugePage) madvise(mapping, mapped, MADV_HUGEPAGE);
#endif
  data_ = static_cast<uint8_t*>(mapping) + -reinterpret_cast<uintptr_t>(mapping) % kHugePage;
}

void Memory::Unmap::operator()(void* mapping) const { munmap(mapping, bytes); }

}  // namespace tokenmill
