// What an x86-64 processor and its operating system report. tests/native/model stands in for both.
#pragma once

#include <cstdint>

namespace tokenmill::x86 {

struct Registers {
  uint32_t eax, ebx, ecx, edx;
};

// All zero for a leaf above the processor's last.
Registers cpuid(uint32_t leaf, uint32_t subleaf);

// XCR0: the sets of registers that the system saves. Call it only if CPUID reports OSXSAVE.
uint64_t saved_state();

// Asks the system to let all threads of this process use AMX's tiles. Returns whether they may.
bool request_tiles();

}  // namespace tokenmill::x86
