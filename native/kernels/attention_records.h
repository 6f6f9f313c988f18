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

// Every instruction set can interleave within each 16 bytes of a vector in one step.
constexpr int kPartBytes = 16;
// With more parts, the squares of 2-byte elements would span more records than a page has.
constexpr int kShuffleBytes = kVectorBytes == kPartBytes ? kPartBytes : 2 * kPartBytes;
typedef uint8_t Bytes16 __attribute__((vector_size(kPartBytes)));
typedef uint8_t ByteVector __attribute__((vector_size(kShuffleBytes)));

constexpr int interleaved_source(int byte, int element_bytes, int half) {
  const int element = byte % kPartBytes / element_bytes;
  const int start = element % 2 * kShuffleBytes + byte / kPartBytes * kPartBytes + half * 8;
  return start + element / 2 * element_bytes + byte % element_bytes;
}

// Alternates the elements in the low (0) or high (1) halves of each part of `a` and `b`.
template <int kBytes, int kHalf, int... kByte>
TOKENMILL_INLINE ByteVector interleave(ByteVector a, ByteVector b,
                                       std::integer_sequence<int, kByte...>) {
  return __builtin_shufflevector(a, b, interleaved_source(kByte, kBytes, kHalf)...);
}

// Loads the first part from `first`, and a second, if there is one, from `second`.
template <int... kByte>
TOKENMILL_INLINE ByteVector load_parts(const uint8_t* first, const uint8_t* second,
                                       std::integer_sequence<int, kByte...>) {
  return __builtin_shufflevector(load<Bytes16>(first), load<Bytes16>(second), kByte...);
}

// Transposes the squares of elements that lie `offset` bytes into some records, to rows of a page's
// keys. Each part of a vector holds a square, and log2(side) perfect shuffles are its transpose.
template <int kBytes>
TOKENMILL_INLINE void transpose_squares(const uint8_t* const* records, int offset, uint8_t* keys) {
  constexpr int kSide = kPartBytes / kBytes, kLastPart = kShuffleBytes / kPartBytes - 1;
  constexpr std::make_integer_sequence<int, kShuffleBytes> kAll;
  ByteVector rows[kSide];
  TOKENMILL_UNROLL
  for (int row = 0; row < kSide; ++row) {
    rows[row] = load_parts(records[row] + offset, records[kLastPart * kSide + row] + offset, kAll);
  }
  TOKENMILL_UNROLL
  for (int round = 0; round < __builtin_ctz(kSide); ++round) {
    ByteVector shuffled[kSide];
    TOKENMILL_UNROLL
    for (int row = 0; row < kSide / 2; ++row) {
      shuffled[2 * row] = interleave<kBytes, 0>(rows[row], rows[kSide / 2 + row], kAll);
      shuffled[2 * row + 1] = interleave<kBytes, 1>(rows[row], rows[kSide / 2 + row], kAll);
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
  constexpr int kBytes = Format::kDepth * Format::kBytes;
  for (int offset = 0; offset < count * Format::kBytes; offset += kPartBytes) {
    TOKENMILL_UNROLL
    for (int slot = 0; slot < kPageTokens; slot += kShuffleBytes / kBytes) {
      transpose_squares<kBytes>(keys + slot, offset, out + offset * kPageTokens + slot * kBytes);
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
      for (int i = block; i < block + kBlockBytes;
           i += kLanes * kBytes, out += 2 * kLanes * kBytes) {
        if constexpr (kBytes == 2) {
          store(out, load_u16(records[slot] + i) | load_u16(records[slot + 1] + i) << 16);
        } else {
          store(out, (load_i8_as_u16(records[slot] + i) & 0xff) |
                         load_i8_as_u16(records[slot + 1] + i) << 8);
        }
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
