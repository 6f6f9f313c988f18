// How a matrix lies in memory. backends/cpu/packing.py writes it.
//
// A matrix is a list of tiles of 16 output rows, which lie in vector lanes, so that nothing is
// summed across lanes. A tile is a list of stretches of up to 256 inputs. A stretch has its fields
// (scales and the like), then any entries of a codebook, then its codes in blocks of 32 inputs.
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
  levels,
  levels_by_16,
  small_levels  // from -16 to 15, whose products can be summed in 16 bits
};
constexpr int kCodings = 15;

// These have a second kernel, for integer sub-scales under a superscale, as in GGUF's K and IQ
// types.
constexpr Coding kSubscaledCodings[] = {Coding::u2_by_16,     Coding::u3_by_16,    Coding::u4,
                                        Coding::u5,           Coding::u6_by_16,    Coding::levels,
                                        Coding::levels_by_16, Coding::small_levels};
constexpr int kMatrixKernels = kCodings + sizeof(kSubscaledCodings) / sizeof(Coding);

// quant/formats.py gives these their meaning.
enum class FieldType { f32, f16, bf16, e8m0, u4, u6, u8, i6, i8, odd4, ue4m3 };
enum FieldRole { kSuperscale, kScale, kSuperoffset, kOffset, kZero, kFieldRoles };

// Each pair of a role and a type is code in every kernel file, so only those in use are there.
consteval uint32_t types_of(FieldRole role) {
  using enum FieldType;
  const auto set = [](auto... types) { return ((1u << static_cast<int>(types)) | ...); };
  if (role == kScale) return ~0u;
  if (role == kOffset) return set(f32, f16, u4, u6);
  return role == kZero ? set(u4, u8) : set(f32, f16);
}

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
  int entries_start;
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
  float factor;        // of every weight
  uint8_t levels[16];  // each plus 128

  // The four bits that pick a level may be stored in less: as an entry of a codebook for each
  // `entry_group` inputs, as a top bit for each input, or both. Entries lie as a field does.
  bool is_compact;
  bool has_top_bits;
  int entry_group;  // 4 or 8; 0 if there is no codebook
  int entry_bits;
  const uint32_t* codebook;  // each entry's codes, as they lie in a row's lane of a line
};

}  // namespace tokenmill
