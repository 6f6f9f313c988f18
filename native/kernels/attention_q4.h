// The 4-bit KV cache. backends/reference/cache_formats.py has the same rounding.
//
// Keys and values are first rotated by a Hadamard matrix, which spreads their outliers and leaves
// nearly normal numbers (QuaRot, arXiv:2404.00456). Queries get the same rotation, and results its
// inverse. An element is then one of 16 levels, times a signed byte for its group of 32, times the
// head's scale. A head is stored as all its codes, its groups' bytes, and its scale. Element i of a
// group is nibble i / 8 of the group's 16-bit word i % 8.
#pragma once

#include "kernels/attention_integer.h"
#include "kernels/attention_records.h"

namespace tokenmill::TOKENMILL_ISA {

// Fitted to normal numbers with Lloyd's algorithm. A group's extreme element goes near the first.
constexpr int kQ4Levels[] = {-127, -99, -78, -61, -46, -32, -20, -7,
                             5,    17,  30,  43,  57,  73,  91,  113};
// The multiplier that fits a head's largest element, and how far each group searches around its
// own.
constexpr int kQ4Multiplier = 30, kQ4Search = 2;
constexpr int kQ4Largest = 127 * (kQ4Multiplier + kQ4Search);
static_assert(kQ4Largest <= kLargestValue);
constexpr int kQ4CodeBytes = kQ4Group / 2;

// Rotations work within blocks, so that a latent value stays the start of its key.
TOKENMILL_INLINE int rotation_block(const HeadShape& shape) {
  return 1 << __builtin_ctz(shape.key_size | shape.value_size);
}

// The steps of the fast Walsh-Hadamard transform whose partners lie within one vector.
template <int kDistance, int... kLane>
TOKENMILL_INLINE F32 rotate_lanes(F32 x, int block, std::integer_sequence<int, kLane...> lanes) {
  if constexpr (kDistance < kLanes) {
    if (kDistance < block) {
      const F32 partners = __builtin_shufflevector(x, x, (kLane ^ kDistance)...);
      constexpr F32 kSigns = {(kLane & kDistance ? -1.0f : 1.0f)...};
      return rotate_lanes<2 * kDistance>(fma(x, kSigns, partners), block, lanes);
    }
  }
  return x;
}

// Writes the rotated head, padded with zeros to `dim`. The rotation is its own inverse.
inline void rotate(const Head& head, int dim, int block, float* out) {
  const float factor = 1 / __builtin_sqrtf(block);
  for (int i = 0; i < dim; i += kLanes) {
    store(out + i, rotate_lanes<1>(head.lanes(i) * factor, block,
                                   std::make_integer_sequence<int, kLanes>{}));
  }
  for (int distance = kLanes; distance < block; distance *= 2) {
    for (int start = 0; start < head.size; start += 2 * distance) {
      for (int i = start; i < start + distance; i += kLanes) {
        const F32 a = load<F32>(out + i), b = load<F32>(out + i + distance);
        store(out + i, a + b);
        store(out + i + distance, a - b);
      }
    }
  }
}

// One group, in multiples of a trial scale. The search is in integers, so that every instruction
// set makes the same choices.
struct Q4Group {
  int16_t elements[kQ4Group];

  int32_t squared_error(int multiplier) const {
    int16_t errors[kQ4Group];
    for (int16_t& error : errors) error = kLargestWord;
    for (int level : kQ4Levels) {
      for (int i = 0; i < kQ4Group; ++i) {
        const int16_t difference = elements[i] - int16_t(level * multiplier);
        errors[i] = min(errors[i], max<int16_t>(difference, -difference));
      }
    }
    int32_t sum = 0;
    for (int16_t error : errors) sum += error * error;
    return sum;
  }

  int best_multiplier() const {
    int16_t lowest = 0, highest = 0;
    for (int16_t element : elements) {
      lowest = min(lowest, element);
      highest = max(highest, element);
    }
    const int sign = highest > -lowest ? -1 : 1;
    const int fitting = (max<int>(highest, -lowest) + 126) / 127;
    int best = 0;
    int32_t least_error = INT32_MAX;
    for (int size = max(1, fitting - kQ4Search); size <= fitting + kQ4Search; ++size) {
      if (const int32_t error = squared_error(sign * size); error < least_error) {
        least_error = error;
        best = sign * size;
      }
    }
    return best;
  }

  // Stores the codes of the nearest levels, and returns the dot product of those with the elements.
  int32_t encode(int multiplier, uint8_t* out) const {
    const int16_t twice = multiplier < 0 ? -2 : 2, size = max(multiplier, -multiplier);
    int16_t codes[kQ4Group] = {};
    for (int code = 1; code < 16; ++code) {
      const int16_t border = (kQ4Levels[code - 1] + kQ4Levels[code]) * size;
      for (int i = 0; i < kQ4Group; ++i) codes[i] += int16_t(twice * elements[i]) > border;
    }
    int32_t product = 0;
    for (int i = 0; i < kQ4Group; ++i) product += kQ4Levels[codes[i]] * elements[i];
    for (int i = 0; i < 8; ++i) {
      store<uint16_t>(out + 2 * i,
                      codes[i] | codes[i + 8] << 4 | codes[i + 16] << 8 | codes[i + 24] << 12);
    }
    return product * multiplier;
  }
};

TOKENMILL_INLINE int q4_groups(int dim) { return (dim + kQ4Group - 1) / kQ4Group; }

inline void cache_q4_head(const Head& head, int dim, int block, uint8_t* out) {
  const int groups = q4_groups(dim);
  alignas(64) float rotated[kLargestHead];
  rotate(head, groups * kQ4Group, block, rotated);
  const float trial_scale = largest_magnitude(rotated, dim) / (127 * kQ4Multiplier);
  const float factor = factor_of(trial_scale);
  int64_t squares = 0, product = 0;
  for (int index = 0; index < groups; ++index) {
    Q4Group group;
    for (int i = 0; i < kQ4Group; i += kLanes) {
      const F32 lanes = load<F32>(rotated + index * kQ4Group + i) * factor;
      store(group.elements + i, factor == 0 ? LaneU16{} : round_to_words(lanes));
    }
    const int multiplier = group.best_multiplier();
    store<int8_t>(out + groups * kQ4CodeBytes + index, multiplier);
    product += group.encode(multiplier, out + index * kQ4CodeBytes);
    for (int16_t element : group.elements) squares += element * element;
  }
  // This scale leaves an error at right angles to the head. Least squares would shrink every score.
  const float correction = product > 0 ? float(squares) / float(product) : 0;
  store(out + groups * (kQ4CodeBytes + 1), trial_scale * correction);
}

inline void cache_q4_record(const float* key, const float* value, const HeadShape& shape,
                            uint8_t* record) {
  cache_q4_head(key_head(key, shape), shape.key_dim, rotation_block(shape), record);
  if (shape.values_in_keys) return;
  cache_q4_head(value_head(value, shape), shape.value_dim, rotation_block(shape),
                record + value_start(CacheFormat::q4, shape));
}

// Writes the levels times the multiplier of one group of a head that has so many.
TOKENMILL_INLINE void expand_q4_group(const uint8_t* head, int groups, int group, uint8_t* words) {
  static constexpr struct Tables {
    uint8_t levels[16];  // less the first, so that the high byte of a word looks up zero
    uint32_t shifts[kQ4Group / 2];
  } kTables = [] {
    Tables tables{};
    for (int i = 0; i < 16; ++i) tables.levels[i] = kQ4Levels[i] - kQ4Levels[0];
    for (int i = 0; i < kQ4Group / 2; ++i) tables.shifts[i] = i / 4 * 4;
    return tables;
  }();
  const U32 codes = load_byte_table(head + group * kQ4CodeBytes);
  const int16_t multiplier = load<int8_t>(head + groups * kQ4CodeBytes + group);
  TOKENMILL_UNROLL
  for (int i = 0; i < kQ4Group / 2; i += kLanes) {
    const U32 indices = codes >> load<U32>(kTables.shifts + i) & 0x000f000f;
    const I16 levels = (I16)look_up_bytes(load_byte_table(kTables.levels), indices);
    store(words + i * sizeof(uint32_t), (levels + int16_t(kQ4Levels[0])) * multiplier);
  }
}

inline void gather_q4_page(const uint8_t* const* records, const HeadShape& shape, uint8_t* page) {
  prefetch_records(records + kPageTokens, CacheFormat::q4, shape);
  gather_scales<Q16Cache>(records, CacheFormat::q4, shape, page);
  const PageLayout<Q16Cache> layout{shape.key_dim, shape.value_dim};
  alignas(64) uint8_t words[kPageTokens][kQ4Group * sizeof(int16_t)];
  const uint8_t* rows[kPageTokens];
  for (int slot = 0; slot < kPageTokens; ++slot) rows[slot] = words[slot];
  const auto expand = [&](int start, int dim, int i) {
    for (int slot = 0; slot < kPageTokens; ++slot) {
      expand_q4_group(records[slot] + start, q4_groups(dim), i / kQ4Group, words[slot]);
    }
  };
  for (int i = 0; i < max(shape.key_dim, shape.value_dim); i += kQ4Group) {
    if (i < shape.key_dim) {
      expand(0, shape.key_dim, i);
      gather_keys<Q16Cache>(rows, min(kQ4Group, shape.key_dim - i), page + layout.key(0, i));
    }
    if (i >= shape.value_dim) continue;
    if (!shape.values_in_keys) expand(value_start(CacheFormat::q4, shape), shape.value_dim, i);
    gather_values<Q16Cache>(rows, 0, min(kQ4Group, shape.value_dim - i), page + layout.value(0, i));
  }
}

inline void prepare_q4_query(const float* query, float scale, const HeadShape& shape, int row,
                             void* queries) {
  alignas(64) float rotated[kLargestHead];
  rotate({query, shape.key_size, 0}, shape.key_dim, rotation_block(shape), rotated);
  // The norm of a wide key may exceed the usual bound, so the query's must be as much smaller.
  // Rounding adds at most half of `root` to that.
  const float root = __builtin_sqrtf(shape.key_size);
  const float norm =
      min(kLargestNorm, kLargestNorm * kLargestNorm / (kQ4Largest * root) - root / 2);
  round_query({rotated, shape.key_size, 0}, scale, norm, shape.key_dim, row, queries);
}

inline void finish_q4_attention(float* total, const HeadShape& shape, float* out) {
  rotate(value_head(total, shape), shape.value_dim, rotation_block(shape), total);
  finish_attention(total, shape, out);
}

inline void read_q4_key(const uint8_t* record, const HeadShape& shape, float* key) {
  const float scale = load<float>(record + scale_start(CacheFormat::q4, shape, kKeys));
  for (int first = 0; first < shape.key_dim; first += kQ4Group) {
    alignas(64) uint8_t words[kQ4Group * sizeof(int16_t)];
    expand_q4_group(record, q4_groups(shape.key_dim), first / kQ4Group, words);
    for (int i = 0; i < min(kQ4Group, shape.key_dim - first); i += kLanes) {
      store(key + first + i, Q16Cache::widen(words + i * sizeof(int16_t)) * scale);
    }
  }
  rotate(key_head(key, shape), shape.key_dim, rotation_block(shape), key);
}

}  // namespace tokenmill::TOKENMILL_ISA
