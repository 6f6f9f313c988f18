// How a matrix lies in memory. backends/cpu/packing.py writes it.
//
// A matrix is a list of tiles of 16 output rows, which lie in vector lanes, so that nothing is
// summed across lanes. A tile is a list of stretches of up to 256 inputs. A stretch has its fields
// (scales and the like), then its codes in blocks of 32 inputs.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tokenmill {

constexpr int kTileRows = 16;
constexpr int kBlockColumns = 32;
constexpr int kStretchBlocks = 8;
constexpr int kStretchColumns = kStretchBlocks * kBlockColumns;
// A panel is two tiles multiplied together; they share each broadcast of an activation.
constexpr int kPanelRows = 2 * kTileRows;

// Each has its own kernel. "by" gives the inputs between changes of scale, where that is not 32.
enum class Coding {
  f32,
  f16,
  bf16,
  e4m3,
  e5m2,
  u2_by_16,
  u3_by_16,
  u3_by_8,
  u4,
  u5,
  u6_by_16,
  u8,
  levels
};
constexpr int kCodings = 13;

// quant/formats.py gives these their meaning.
enum class FieldType { f32, f16, bf16, e8m0, u4, u6, u8, i6, i8 };
enum FieldRole { kSuperscale, kScale, kSuperoffset, kOffset, kZero, kFieldRoles };

// Floats are stored as [value][row]. Narrower values are a stream of bits for each row, lowest
// first, stored as [16 bits][row].
struct Field {
  FieldType type = FieldType::f16;
  int group = 0;  // inputs that share a value; 0 if the field is absent
  bool crosses_stretches = false;
};

struct StretchLayout {
  int blocks;
  int field_starts[kFieldRoles];
  int codes_start;
  int bytes;
};

struct TileLayout {
  int columns;
  int stretches;
  Field fields[kFieldRoles];
  StretchLayout whole;
  StretchLayout last;
  size_t bytes;
  uint8_t levels[16];  // of Coding::levels, each plus 128
};

}  // namespace tokenmill
