// Stands in for native/runtime/x86.cpp.
#include "processor.h"

#include <cstdio>
#include <cstdlib>

namespace tokenmill {

void model::fault_unless(bool condition, const char* reason) {
  if (condition) return;
  std::fprintf(stderr, "The processor would fault: %s.\n", reason);
  std::abort();
}

x86::Registers x86::cpuid(uint32_t leaf, uint32_t subleaf) {
  if (leaf == 1) return {0, 0, model::processor.leaf_1_ecx, 0};
  if (leaf == 7 && subleaf == 0) return model::processor.leaf_7;
  if (leaf == 7 && subleaf == 1) return {model::processor.leaf_7_1_eax, 0, 0, 0};
  if (leaf == 0x1d && subleaf == 1) return model::processor.tile_palette;
  return {};
}

uint64_t x86::saved_state() {
  model::fault_unless(model::processor.leaf_1_ecx >> 27 & 1, "XGETBV needs OSXSAVE");
  return model::processor.saved_state;
}

bool x86::request_tiles() { return model::has_tile_permission = model::processor.grants_tiles; }

}  // namespace tokenmill
