// The cache of latent and sparse attention, which has a record for each token.
#pragma once

#include "kernels/attention.h"

namespace tokenmill::TOKENMILL_ISA {

// Where a record's scales begin, in bytes.
template <class Element>
TOKENMILL_INLINE int record_scales_offset(const HeadShape& shape) {
  return (shape.key_dim + (shape.values_in_keys ? 0 : shape.value_dim)) * Element::kBytes;
}

template <class Element>
void cache_record(const float* key, const float* value, const HeadShape& shape, uint8_t* record) {
  uint8_t* scales = record + record_scales_offset<Element>(shape);
  const auto narrow = [&](CacheHalf half, const float* head, int size, int dim, int first) {
    const float scale = narrow_head<Element>(head, size, dim, [&](int i, auto lanes) {
      store(record + (first + i) * Element::kBytes, lanes);
    });
    if constexpr (kHasScales<Element>) store(scales + half * sizeof(float), scale);
  };
  narrow(kKeys, key, shape.key_size, shape.key_dim, 0);
  if (shape.values_in_keys) return;
  narrow(kValues, value, shape.value_size, shape.value_dim, shape.key_dim);
}

// Every instruction set can interleave vectors of 16 bytes in one step.
typedef uint8_t Bytes16 __attribute__((vector_size(16)));

// Alternates the elements in the low (0) or high (1) halves of `a` and `b`.
template <int kBytes, int kHalf>
TOKENMILL_INLINE Bytes16 interleave(Bytes16 a, Bytes16 b) {
  constexpr int i = 8 * kHalf, j = 16 + i;
  if constexpr (kBytes == 1) {
    return __builtin_shufflevector(a, b, i, j, i + 1, j + 1, i + 2, j + 2, i + 3, j + 3, i + 4,
                                   j + 4, i + 5, j + 5, i + 6, j + 6, i + 7, j + 7);
  } else {
    return __builtin_shufflevector(a, b, i, i + 1, j, j + 1, i + 2, i + 3, j + 2, j + 3, i + 4,
                                   i + 5, j + 4, j + 5, i + 6, i + 7, j + 6, j + 7);
  }
}

// Transposes the square of elements that lies `offset` bytes into some records, to rows of a page's
// keys. log2(side) perfect shuffles of a square are its transpose.
template <int kBytes>
TOKENMILL_INLINE void transpose_square(const uint8_t* const* records, int offset, uint8_t* keys) {
  constexpr int kSide = sizeof(Bytes16) / kBytes;
  Bytes16 rows[kSide];
  TOKENMILL_UNROLL
  for (int row = 0; row < kSide; ++row) rows[row] = load<Bytes16>(records[row] + offset);
  TOKENMILL_UNROLL
  for (int round = 0; round < __builtin_ctz(kSide); ++round) {
    Bytes16 shuffled[kSide];
    TOKENMILL_UNROLL
    for (int row = 0; row < kSide / 2; ++row) {
      shuffled[2 * row] = interleave<kBytes, 0>(rows[row], rows[kSide / 2 + row]);
      shuffled[2 * row + 1] = interleave<kBytes, 1>(rows[row], rows[kSide / 2 + row]);
    }
    TOKENMILL_UNROLL
    for (int row = 0; row < kSide; ++row) rows[row] = shuffled[row];
  }
  TOKENMILL_UNROLL
  for (int row = 0; row < kSide; ++row) store(keys + row * kPageTokens * kBytes, rows[row]);
}

template <class Element>
void gather_page(const uint8_t* const* records, const HeadShape& shape, uint8_t* page) {
  constexpr int kBytes = Element::kBytes, kSide = sizeof(Bytes16) / kBytes;
  const int key_bytes = shape.key_dim * kBytes, value_bytes = shape.value_dim * kBytes;
  const int scales = record_scales_offset<Element>(shape);
  const int dims = shape.key_dim + shape.value_dim;
  for (int slot = 0; slot < kPageTokens; ++slot) {
    for (int offset = 0; offset < scales; offset += kCacheLine) {
      __builtin_prefetch(records[kPageTokens + slot] + offset, 0, kSecondLevel);
    }
    __builtin_memcpy(page + kPageTokens * key_bytes + slot * value_bytes,
                     records[slot] + (shape.values_in_keys ? 0 : key_bytes), value_bytes);
    if constexpr (kHasScales<Element>) {
      const uint8_t* key_scale = records[slot] + scales;
      const uint8_t* value_scale = key_scale + (shape.values_in_keys ? 0 : sizeof(float));
      store(page + scales_offset(dims, kKeys) + slot * sizeof(float), load<float>(key_scale));
      store(page + scales_offset(dims, kValues) + slot * sizeof(float), load<float>(value_scale));
    }
  }
  for (int offset = 0; offset < key_bytes; offset += sizeof(Bytes16)) {
    for (int slot = 0; slot < kPageTokens; slot += kSide) {
      transpose_square<kBytes>(records + slot, offset, page + offset * kPageTokens + slot * kBytes);
    }
  }
}

}  // namespace tokenmill::TOKENMILL_ISA
