#include "runtime/x86.h"

#include <cpuid.h>

#include "runtime/platform.h"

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

bool request_tiles() { return platform::request_amx_tiles(); }

}  // namespace tokenmill::x86
