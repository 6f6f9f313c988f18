// Expands a stretch's fields to 32 bits each, so that the matrix kernels need not know how they are
// stored.
#pragma once

#include "kernels/codebook.h"
#include "kernels/streaming.h"
#include "kernels/tile_layout.h"
#include "simd/byte_dot.h"

namespace tokenmill::TOKENMILL_ISA {

// How a kernel applies the scales. `integers` is for sub-scales under a superscale.
enum class Scaling { floats, integers };

// What a kernel reads of one stretch of a panel. A weight is its code, less the middle of the
// codes' range, times its scale, plus its offset. Both change every "step" of inputs.
struct Stretch {
  static constexpr int kMostSteps = kStretchColumns / 8;

  union {
    alignas(64) float scales[kMostSteps][kPanelRows];
    // With Scaling::integers, a scale is a sub-scale times a superscale.
    alignas(64) int32_t subscales[kMostSteps][kPanelRows];  // in the form of `as_multiplier`
  };
  alignas(64) float superscales[kPanelRows];
  alignas(64) float offsets[kMostSteps][kPanelRows];
  alignas(64) uint8_t expanded[2][kStretchLines * kCacheLine];
  alignas(64) uint8_t unpacked[2][kStretchColumns * kTileRows];
  const uint8_t* codes[2];
  WeightPrefetcher prefetcher;
  const uint8_t* levels;
  int blocks;
  bool has_offsets;
};

template <class Element>
class FloatReader {
 public:
  FloatReader(const uint8_t* field, int row) : next_(field + row * Element::kBytes) {}
  TOKENMILL_INLINE F32 read() {
    const F32 value = Element::widen(next_);
    next_ += kTileRows * Element::kBytes;
    return value;
  }

 private:
  const uint8_t* next_;
};

template <int kBits, bool kSigned = false>
class IntegerReader {
 public:
  IntegerReader(const uint8_t* field, int row) : next_(field + 2 * row) {}
  TOKENMILL_INLINE F32 read() { return to_float(read_integer()); }
  TOKENMILL_INLINE I32 read_integer() {
    if (available_ < kBits) {
      bits_ |= load_u16(next_) << available_;
      next_ += 2 * kTileRows;
      available_ += 16;
    }
    const I32 value =
        kSigned ? (I32)(bits_ << (32 - kBits)) >> (32 - kBits) : (I32)(bits_ & ((1 << kBits) - 1));
    bits_ >>= kBits;
    available_ -= kBits;
    return value;
  }

 private:
  const uint8_t* next_;
  U32 bits_{};
  int available_ = 0;
};

// 2^(byte - 128), which is subnormal for the two lowest bytes.
class PowerReader : IntegerReader<8> {
 public:
  using IntegerReader::IntegerReader;
  TOKENMILL_INLINE F32 read() {
    const I32 exponent = read_integer();
    return (F32)(exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23);
  }
};

class OddReader : IntegerReader<4> {
 public:
  using IntegerReader::IntegerReader;
  TOKENMILL_INLINE F32 read() { return to_float(read_integer()); }
  TOKENMILL_INLINE I32 read_integer() { return 2 * IntegerReader::read_integer() + 1; }
};

// An e4m3 float without a sign or a NaN.
class SmallFloatReader : IntegerReader<8> {
 public:
  using IntegerReader::IntegerReader;
  TOKENMILL_INLINE F32 read() {
    const I32 bits = read_integer();
    return bits < 8 ? to_float(bits) * 0x1p-9f : (F32)((bits << 20) + (120 << 23));
  }
};

// Expands kLanes rows of both tiles.
template <int kStep>
class ScaleExpander {
 public:
  ScaleExpander(const TileLayout& tile, int index, const uint8_t* const (&starts)[2], int row)
      : tile_(tile),
        layout_(index + 1 < tile.stretches ? tile.whole : tile.last),
        starts_(starts),
        first_column_(index * kStretchColumns),
        row_(row) {}

  TOKENMILL_INLINE void expand(float middle, Stretch& out) const {
    const auto at = [&](auto& values, int step, int side) {
      return values[step] + side * kTileRows + row_;
    };
    const F32 superscales[2] = {factor(kSuperscale, 0), factor(kSuperscale, 1)};
    spread<kScale>([&](int step, int side, F32 scale) {
      store(at(out.scales, step, side), scale * superscales[side]);
    });
    if (tile_.fields[kOffset].group) {
      const F32 superoffsets[2] = {factor(kSuperoffset, 0), factor(kSuperoffset, 1)};
      spread<kOffset>([&](int step, int side, F32 offset) {
        const F32 scale = load<F32>(at(out.scales, step, side));
        store(at(out.offsets, step, side), fma(scale, splat(middle), offset * superoffsets[side]));
      });
    } else if (tile_.fields[kZero].group) {
      spread<kZero>([&](int step, int side, F32 zero) {
        store(at(out.offsets, step, side), (middle - zero) * load<F32>(at(out.scales, step, side)));
      });
    }
  }

  // For Scaling::integers, where each step has a sub-scale of its own and there is no zero point.
  TOKENMILL_INLINE void expand_integers(float middle, Stretch& out) const {
    using enum FieldType;
    switch (tile_.fields[kScale].type) {
      case u4:
        return expand_integers_with<IntegerReader<4>, true>(middle, out);
      case u6:
        return expand_integers_with<IntegerReader<6>, true>(middle, out);
      case i6:
        return expand_integers_with<IntegerReader<6, true>, false>(middle, out);
      case i8:
        return expand_integers_with<IntegerReader<8, true>, false>(middle, out);
      default:
        return expand_integers_with<OddReader, false>(middle, out);
    }
  }

 private:
  template <class Reader, bool kHasOffsets>
  TOKENMILL_INLINE void expand_integers_with(float middle, Stretch& out) const {
    constexpr int kSteps = kStretchColumns / kStep;
    const int steps = layout_.blocks * kBlockColumns / kStep;
    for (int side = 0; side < 2; ++side) {
      const int place = side * kTileRows + row_;
      const F32 superscale = factor(kSuperscale, side), superoffset = factor(kSuperoffset, side);
      store(out.superscales + place, superscale);
      Reader scales(data(kScale, side), row_), offsets(data(kOffset, side), row_);
      TOKENMILL_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        if (step == steps) break;
        const I32 scale = scales.read_integer();
        store(out.subscales[step] + place, as_multiplier(scale));
        if constexpr (kHasOffsets) {
          F32 offset = offsets.read() * superoffset;
          if (middle != 0) offset = fma(to_float(scale), superscale * middle, offset);
          store(out.offsets[step] + place, offset);
        }
      }
    }
  }

  TOKENMILL_INLINE const uint8_t* data(FieldRole role, int side) const {
    return starts_[side] + layout_.field_starts[role];
  }

  TOKENMILL_INLINE F32 factor(FieldRole role, int side) const {
    if (!tile_.fields[role].group) return splat(tile_.factor);
    const bool is_half = tile_.fields[role].type == FieldType::f16;
    const uint8_t* field = data(role, side);
    return (is_half ? load_f16(field + 2 * row_) : load<F32>(field + 4 * row_)) * tile_.factor;
  }

  // Calls use(step, side, value) for every step of the stretch.
  template <FieldRole kRole, class Use>
  TOKENMILL_INLINE void spread(Use use) const {
    using enum FieldType;
    switch (tile_.fields[kRole].type) {
      case f32:
        return spread_as<kRole, f32, FloatReader<Float32>>(use);
      case f16:
        return spread_as<kRole, f16, FloatReader<Float16>>(use);
      case bf16:
        return spread_as<kRole, bf16, FloatReader<BFloat16>>(use);
      case e8m0:
        return spread_as<kRole, e8m0, PowerReader>(use);
      case u4:
        return spread_as<kRole, u4, IntegerReader<4>>(use);
      case u6:
        return spread_as<kRole, u6, IntegerReader<6>>(use);
      case u8:
        return spread_as<kRole, u8, IntegerReader<8>>(use);
      case i6:
        return spread_as<kRole, i6, IntegerReader<6, true>>(use);
      case i8:
        return spread_as<kRole, i8, IntegerReader<8, true>>(use);
      case odd4:
        return spread_as<kRole, odd4, OddReader>(use);
      case ue4m3:
        return spread_as<kRole, ue4m3, SmallFloatReader>(use);
    }
  }

  template <FieldRole kRole, FieldType kType, class Reader, class Use>
  TOKENMILL_INLINE void spread_as(Use use) const {
    if constexpr (types_of(kRole) >> static_cast<int>(kType) & 1) spread_with<Reader>(kRole, use);
  }

  template <class Reader, class Use>
  TOKENMILL_INLINE void spread_with(FieldRole role, Use use) const {
    const Field field = tile_.fields[role];
    const int steps = layout_.blocks * kBlockColumns / kStep;
    Reader first(data(role, 0), row_), second(data(role, 1), row_);
    // The usual case is unrolled, so that the readers' shifts are known when compiling.
    if (constexpr int kSteps = kStretchColumns / kStep; field.group == kStep && steps == kSteps) {
      TOKENMILL_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        use(step, 0, first.read());
        use(step, 1, second.read());
      }
      return;
    }
    int left = field.group - (field.crosses_stretches ? first_column_ % field.group : 0);
    for (int step = 0; step < steps; left = field.group) {
      const F32 values[2] = {first.read(), second.read()};
      do {
        use(step, 0, values[0]);
        use(step, 1, values[1]);
      } while (++step < steps && (left -= kStep) > 0);
    }
  }

  const TileLayout& tile_;
  const StretchLayout& layout_;
  const uint8_t* const (&starts_)[2];
  int first_column_;
  int row_;
};

// One copy serves all the codings that have this step.
template <int kStep, Scaling kScaling>
__attribute__((noinline)) void expand_scales(const TileLayout& tile, int index,
                                             const uint8_t* const (&starts)[2], float middle,
                                             Stretch& out) {
  for (int row = 0; row < kTileRows; row += kLanes) {
    const ScaleExpander<kStep> expander(tile, index, starts, row);
    if constexpr (kScaling == Scaling::integers) {
      expander.expand_integers(middle, out);
    } else {
      expander.expand(middle, out);
    }
  }
}

// `Matrix` is one of the kernels' structures.
template <class Matrix>
TOKENMILL_INLINE void open_stretch(const TileLayout& tile, const uint8_t* first_tile,
                                   const uint8_t* second_tile, int index, Stretch& out) {
  const StretchLayout& layout = index + 1 < tile.stretches ? tile.whole : tile.last;
  const size_t start = size_t(index) * tile.whole.bytes;
  const uint8_t* const starts[2] = {first_tile + start, second_tile + start};
  for (int side = 0; side < 2; ++side) {
    if (Matrix::kHasLevels && tile.is_compact) {
      expand_codes(tile, layout, starts[side], out.expanded[side]);
      out.codes[side] = out.expanded[side];
      continue;
    }
    out.codes[side] = starts[side] + layout.codes_start;
  }
  out.levels = tile.levels;
  out.blocks = layout.blocks;
  out.has_offsets = tile.fields[kOffset].group || tile.fields[kZero].group;
  if constexpr (Matrix::kStep > 0)
    expand_scales<Matrix::kStep, Matrix::kScaling>(tile, index, starts, Matrix::kMiddle, out);
}

}  // namespace tokenmill::TOKENMILL_ISA
