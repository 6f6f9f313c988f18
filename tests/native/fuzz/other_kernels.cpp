// For a build with the kernels of only one instruction set. The other sets add nothing to those.
#include "kernels/kernels.h"

#define TOKENMILL_NO_KERNELS(isa)                         \
  namespace tokenmill::isa {                              \
  [[gnu::weak]] void add_float_kernels(Kernels&) {}       \
  [[gnu::weak]] void add_integer_kernels(Kernels&) {}     \
  [[gnu::weak]] void add_attention_kernels(Kernels&) {}   \
  [[gnu::weak]] void add_matrix_unit_kernels(Kernels&) {} \
  }
TOKENMILL_NO_KERNELS(avx2)
TOKENMILL_NO_KERNELS(avx_vnni)
TOKENMILL_NO_KERNELS(avx512)
TOKENMILL_NO_KERNELS(avx512_vnni)
TOKENMILL_NO_KERNELS(amx)
