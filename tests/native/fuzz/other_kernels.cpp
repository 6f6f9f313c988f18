// The fuzzer is built with only the portable kernels, so every other set adds nothing to those.
#include "kernels/kernels.h"

#define TOKENMILL_NO_KERNELS(isa)           \
  namespace tokenmill::isa {                \
  void add_float_kernels(Kernels&) {}       \
  void add_integer_kernels(Kernels&) {}     \
  void add_attention_kernels(Kernels&) {}   \
  void add_matrix_unit_kernels(Kernels&) {} \
  }
TOKENMILL_NO_KERNELS(avx2)
TOKENMILL_NO_KERNELS(avx_vnni)
TOKENMILL_NO_KERNELS(avx512)
TOKENMILL_NO_KERNELS(avx512_vnni)
TOKENMILL_NO_KERNELS(amx)
