// The kernels of each format of the KV cache.
#pragma once

#include "kernels/attention.h"
#include "kernels/attention_integer.h"
#include "kernels/attention_q4.h"
#include "kernels/attention_records.h"

namespace tokenmill::TOKENMILL_ISA {

constexpr CacheKernels kF16CacheKernels = {
    .cache_token = cache_token<F16Cache>,
    .cache_record = cache_record<F16Cache>,
    .gather_page = gather_page<F16Cache>,
    .prepare_query = prepare_float_query,
    .attend = attend_floats,
    .finish = finish_attention,
    .read_key = read_key<F16Cache>,
};

template <class Format>
constexpr CacheKernels integer_cache_kernels() {
  return {
      .cache_token = cache_token<Format>,
      .cache_record = cache_record<Format>,
      .gather_page = gather_page<Format>,
      .prepare_query = prepare_integer_query,
      .attend = attend_integers<Format>,
      .finish = finish_attention,
      .read_key = read_key<Format>,
  };
}

constexpr CacheKernels kQ4CacheKernels = {
    .cache_token = nullptr,
    .cache_record = cache_q4_record,
    .gather_page = gather_q4_page,
    .prepare_query = prepare_q4_query,
    .attend = attend_integers<Q16Cache>,
    .finish = finish_q4_attention,
    .read_key = read_q4_key,
};

}  // namespace tokenmill::TOKENMILL_ISA
