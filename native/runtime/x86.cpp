#include "runtime/x86.h"

#include <cpuid.h>

#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace tokenmill::x86 {

Registers cpuid(uint32_t leaf, uint32_t subleaf) {
  Registers values{};
  __get_cpuid_count(leaf, subleaf, &values.eax, &values.ebx, &values.ecx, &values.edx);
  return values;
}

uint64_t saved_state() {
  uint32_t low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
#ifdef __APPLE__
  low |= 0xe0;  // macOS turns AVX-512's registers on when a thread first uses them.
#endif
  return uint64_t(high) << 32 | low;
}

// Linux refuses before 5.16, in some sandboxes, and if a thread's signal stack is too small for the
// tiles. Its permission outlasts a fork.
bool request_tiles() {
#ifdef __linux__
  constexpr long kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr long kTileData = 18;               // XFEATURE_XTILEDATA
  static const bool granted = syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  return granted;
#else
  return false;
#endif
}

}  // namespace tokenmill::x86
