// The kernels that compute only with floats.
#include "kernels/float_matrix.h"
#include "kernels/logits.h"
#include "kernels/matrix_table.h"
#include "kernels/recurrence.h"
#include "kernels/rowwise.h"
#include "kernels/scale_search.h"

namespace tokenmill::TOKENMILL_ISA {

void add_float_kernels(Kernels& kernels) {
  kernels.matrix[static_cast<int>(Coding::f32)] = matrix_kernels<FloatMatrix<Float32>>();
  kernels.matrix[static_cast<int>(Coding::f16)] = matrix_kernels<FloatMatrix<Float16>>();
  kernels.matrix[static_cast<int>(Coding::bf16)] = matrix_kernels<FloatMatrix<BFloat16>>();
  kernels.matrix[static_cast<int>(Coding::e4m3)] = matrix_kernels<FloatMatrix<FloatE4M3>>();
  kernels.matrix[static_cast<int>(Coding::e5m2)] = matrix_kernels<FloatMatrix<FloatE5M2>>();
  kernels.store_tile = store_tile;
  kernels.store_gated = store_gated;
  kernels.activate = activate;
  kernels.gate = gate;
  kernels.clamped_gate = clamped_gate;
  kernels.combine = combine;
  kernels.add_product = add_product;
  kernels.add_taps = add_taps;
  kernels.norm = norm;
  kernels.rope = rope;
  kernels.recur = recur;
  kernels.peak = peak;
  kernels.exponentiate = exponentiate;
  kernels.find_at_least = find_at_least;
  kernels.search_scales = search_scales;
  kernels.read_memory = read_memory;
}

}  // namespace tokenmill::TOKENMILL_ISA
