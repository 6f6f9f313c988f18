// The kernels of attention and of the KV cache.
#include "kernels/attention_kernels.h"
#include "kernels/block_keys.h"
#include "kernels/kernels.h"

namespace tokenmill::TOKENMILL_ISA {

void add_attention_kernels(Kernels& kernels) {
  kernels.cache[static_cast<int>(CacheFormat::f16)] = kF16CacheKernels;
  kernels.cache[static_cast<int>(CacheFormat::q16)] = integer_cache_kernels<Q16Cache>();
  kernels.cache[static_cast<int>(CacheFormat::q8)] = integer_cache_kernels<Q8Cache>();
  kernels.cache[static_cast<int>(CacheFormat::q4)] = kQ4CacheKernels;
  kernels.add_small_product = add_small_product;
  kernels.merge_partial = merge_partial;
}

}  // namespace tokenmill::TOKENMILL_ISA
