// The byte format of a lowered program. backends/cpu/records.py writes it.
//
// All numbers are little-endian, and nothing is padded:
//
//   program = "TMPROGRM", u32 version, u32 CRC-32 of the records, u64 bytes of the records, records
//   record  = name (its kind), u8 number of fields, fields
//   field   = name, u8 type, u32 number of elements, elements
//   name    = u8 length, printable ASCII
//   type    = 'i' (int32), 'q' (int64), 'f' (float32), 's' (printable ASCII) or 'b' (bytes)
//
// A single number is a list of one, and an optional field is left out. A field that the runtime
// does not know is an error, so no option is ever ignored. runtime/executable.h lists the kinds
// of record.
#pragma once

#include <algorithm>
#include <climits>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "runtime/require.h"

namespace tokenmill {

// Packages store these records, and must open in every later release. So a new field is optional,
// and a new meaning takes a new name. Raising this, and VERSION in records.py, is the last resort,
// and the runtime must then go on reading the earlier versions.
constexpr uint32_t kProgramVersion = 1;

// One record's fields. Every getter throws if its field is missing, mistyped or out of range.
class Record {
 public:
  // Consumes one record from the front of `bytes`, which must outlive it.
  explicit Record(std::span<const uint8_t>& bytes);

  std::string_view kind() const { return kind_; }
  bool has(std::string_view name) const;

  int integer(std::string_view name, int lowest = 0, int highest = INT_MAX / 2);
  bool flag(std::string_view name) { return integer(name, 0, 1); }
  // A count of bytes, which may exceed an int.
  size_t size(std::string_view name);
  float number(std::string_view name);
  std::string_view text(std::string_view name);
  std::span<const uint8_t> bytes(std::string_view name) { return read(name, "b").data; }

  std::vector<int64_t> wide_integers(std::string_view name);
  std::vector<int32_t> integers(std::string_view name, int lowest = 0, int highest = INT_MAX / 2);
  std::vector<float> numbers(std::string_view name);

  // A text that names a value of `Enum`. `names` are in the order of the values.
  template <class Enum>
  Enum choice(std::string_view name, std::initializer_list<std::string_view> names) {
    const std::string_view given = text(name);
    const auto found = std::ranges::find(names, given);
    require(found != names.end(), "'", given, "' is not a known ", name);
    return static_cast<Enum>(found - names.begin());
  }

  // Throws if no getter has asked for one of the fields.
  void require_all_read() const;

 private:
  struct Entry {
    std::string_view name;
    char type;
    std::span<const uint8_t> data;
    bool is_read = false;
  };

  // `types` are those that the caller accepts.
  const Entry& read(std::string_view name, std::string_view types);

  std::string_view kind_;
  std::vector<Entry> entries_;
};

// The checksum of zlib and PNG.
uint32_t crc32(std::span<const uint8_t> bytes);

// The version in a program's header.
uint32_t version_of(std::span<const uint8_t> program);

// Checks a program's header and checksum, and returns the bytes of its records.
std::span<const uint8_t> records_in(std::span<const uint8_t> program);

}  // namespace tokenmill
