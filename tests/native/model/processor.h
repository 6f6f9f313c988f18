// The x86-64 processor and system that the model reports in place of the real ones.
#pragma once

#include "runtime/x86.h"

namespace tokenmill::model {

// The values of CPUID are those of real processors, from InstLatx64's dumps.
struct Processor {
  uint32_t leaf_1_ecx = 0;
  x86::Registers leaf_7 = {};
  uint32_t leaf_7_1_eax = 0;
  x86::Registers tile_palette = {};
  uint64_t saved_state = 0;
  bool grants_tiles = false;
};

// It has every instruction set.
constexpr Processor kSapphireRapids = {
    .leaf_1_ecx = 0x7ffefbff,
    .leaf_7 = {2, 0xf3bfbffb, 0xbb417fee, 0xffdd4430},
    .leaf_7_1_eax = 0x1c30,
    .tile_palette = {0x04002000, 0x00080040, 0x10, 0},
    .saved_state = 0x602e7,
    .grants_tiles = true,
};

inline Processor processor = kSapphireRapids;
inline bool has_tile_permission = false;

// Aborts with the reason, where a processor would raise an exception.
void fault_unless(bool condition, const char* reason);

}  // namespace tokenmill::model
