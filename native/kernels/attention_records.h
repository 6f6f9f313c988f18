// The cache of latent and sparse attention, which has a record for each token.
#pragma once

#include "kernels/attention_formats.h"

namespace tokenmill::TOKENMILL_ISA {

// Where a record's value begins, in bytes.
TOKENMILL_INLINE int value_start(CacheFormat format, const HeadShape& shape) {
  return shape.values_in_keys ? 0 : stored_bytes(format, shape.key_dim);
}

// Where the scale of a record's key or value lies, in bytes.
TOKENMILL_INLINE int scale_start(CacheFormat format, const HeadShape& shape, CacheHalf half) {
  const bool is_second = half == kValues && !shape.values_in_keys;
  const int second_bytes = is_second ? stored_bytes(format, shape.value_dim) : 0;
  return stored_bytes(format, shape.key_dim) + second_bytes - sizeof(float);
}

template <class Format>
void cache_record(const float* key, const float* value, const HeadShape& shape, uint8_t* record) {
  const auto narrow = [&](const Head& head, int dim, uint8_t* out) {
    const float scale = Format::narrow(
        head, dim, [&](int i, auto lanes) { store(out + i * Format::kBytes, lanes); });
    if constexpr (kHasScales<Format>) store(out + dim * Format::kBytes, scale);
  };
  narrow(key_head(key, shape), shape.key_dim, record);
  if (shape.values_in_keys) return;
  narrow(value_head(value, shape), shape.value_dim, record + value_start(Format::kFormat, shape));
}

template <class Format>
void read_key(const uint8_t* record, const HeadShape& shape, float* key) {
  for (int i = 0; i < shape.key_dim; i += kLanes) {
    F32 lanes = Format::widen(record + i * Format::kBytes);
    if constexpr (kHasScales<Format>) lanes *= load<float>(record + shape.key_dim * Format::kBytes);
    store(key + i, lanes);
  }
}

// Every instruction set can interleave vectors of 16 bytes in one step.
typedef uint8_t Bytes16 __attribute__((vector_size(16)));

template <int kBytes, int kHalf, int... kByte>
TOKENMILL_INLINE Bytes16 interleave_bytes(Bytes16 a, Bytes16 b,
                                          std::integer_sequence<int, kByte...>) {
  return __builtin_shufflevector(
      a, b,
      (kByte / kBytes % 2 * 16 + kHalf * 8 + kByte / (2 * kBytes) * kBytes + kByte % kBytes)...);
}

// Alternates the elements in the low (0) or high (1) halves of `a` and `b`.
template <int kBytes, int kHalf>
TOKENMILL_INLINE Bytes16 interleave(Bytes16 a, Bytes16 b) {
  return interleave_bytes<kBytes, kHalf>(a, b, std::make_integer_sequence<int, 16>{});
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

// Writes the first `count` elements of kPageTokens keys as a page has them.
template <class Format>
TOKENMILL_INLINE void gather_keys(const uint8_t* const* keys, int count, uint8_t* out) {
  constexpr int kBytes = Format::kDepth * Format::kBytes, kSide = sizeof(Bytes16) / kBytes;
  for (int offset = 0; offset < count * Format::kBytes; offset += sizeof(Bytes16)) {
    TOKENMILL_UNROLL
    for (int slot = 0; slot < kPageTokens; slot += kSide) {
      transpose_square<kBytes>(keys + slot, offset, out + offset * kPageTokens + slot * kBytes);
    }
  }
}

// The same for values of integers, which lie `start` bytes into their records.
template <class Format>
TOKENMILL_INLINE void gather_values(const uint8_t* const* records, int start, int count,
                                    uint8_t* out) {
  constexpr int kBytes = Format::kBytes, kBlockBytes = kHeadPadding * kBytes;
  for (int block = start; block < start + count * kBytes; block += kBlockBytes) {
    TOKENMILL_UNROLL
    for (int slot = 0; slot < kPageTokens; slot += 2) {
      TOKENMILL_UNROLL
      for (int i = 0; i < kBlockBytes; i += sizeof(Bytes16), out += 2 * sizeof(Bytes16)) {
        const auto even = load<Bytes16>(records[slot] + block + i);
        const auto odd = load<Bytes16>(records[slot + 1] + block + i);
        store(out, interleave<kBytes, 0>(even, odd));
        store(out + sizeof(Bytes16), interleave<kBytes, 1>(even, odd));
      }
    }
  }
}

template <class Format>
TOKENMILL_INLINE void gather_scales(const uint8_t* const* records, CacheFormat stored,
                                    const HeadShape& shape, uint8_t* page) {
  const PageLayout<Format> layout{shape.key_dim, shape.value_dim};
  const int key = scale_start(stored, shape, kKeys), value = scale_start(stored, shape, kValues);
  for (int slot = 0; slot < kPageTokens; ++slot) {
    store(page + layout.scale(kKeys, slot), load<float>(records[slot] + key));
    store(page + layout.scale(kValues, slot), load<float>(records[slot] + value));
  }
}

TOKENMILL_INLINE void prefetch_records(const uint8_t* const* records, CacheFormat format,
                                       const HeadShape& shape) {
  const int bytes = scale_start(format, shape, kValues) + sizeof(float);
  for (int slot = 0; slot < kPageTokens; ++slot) {
    for (int offset = 0; offset < bytes; offset += kCacheLine) {
      __builtin_prefetch(records[slot] + offset, 0, kSecondLevel);
    }
  }
}

template <class Format>
void gather_page(const uint8_t* const* records, const HeadShape& shape, uint8_t* page) {
  const PageLayout<Format> layout{shape.key_dim, shape.value_dim};
  const int start = value_start(Format::kFormat, shape);
  prefetch_records(records + kPageTokens, Format::kFormat, shape);
  gather_keys<Format>(records, shape.key_dim, page);
  if constexpr (kHasScales<Format>) {
    gather_scales<Format>(records, Format::kFormat, shape, page);
    gather_values<Format>(records, start, shape.value_dim, page + layout.value(0, 0));
  } else {
    for (int slot = 0; slot < kPageTokens; ++slot) {
      __builtin_memcpy(page + layout.value(slot, 0), records[slot] + start,
                       shape.value_dim * Format::kBytes);
    }
  }
}

}  // namespace tokenmill::TOKENMILL_ISA
