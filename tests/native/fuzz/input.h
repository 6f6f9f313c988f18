// The fuzzer's input is a byte of settings, and then the records of a model.bin without its header.
// This reads and writes those records apart from the runtime's own reader.
#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

namespace fuzz {

struct Settings {
  uint8_t wild_weights : 2;  // If it is 3, they are any bytes, and so may be NaN or infinite.
  uint8_t chunk : 2;
  uint8_t threads : 2;
  uint8_t header : 2;  // If it is 3 and `threads` is 0, a byte of the header is damaged.
};

// Returns whether the input opened as a package and ran to its end.
bool run_input(std::string_view input);

// Tells the mutator of an input that opened and ran.
void note_runnable(std::string_view input);

struct Field {
  std::string name;
  char type;
  std::string data;

  size_t element_bytes() const { return type == 's' || type == 'b' ? 1 : type == 'q' ? 8 : 4; }
  size_t size() const { return data.size() / element_bytes(); }
  bool has_integers() const { return (type == 'i' || type == 'q') && size() > 0; }

  int64_t integer(size_t index) const {
    int64_t value = 0;
    std::memcpy(&value, &data[index * element_bytes()], element_bytes());
    return type == 'q' ? value : int32_t(value);
  }
  void set_integer(size_t index, int64_t value) {
    std::memcpy(&data[index * element_bytes()], &value, element_bytes());
  }
};

struct Record {
  std::string kind;
  std::vector<Field> fields;

  Field* find(std::string_view name) {
    for (Field& field : fields) {
      if (field.name == name) return &field;
    }
    return nullptr;
  }
};

// Takes the whole records from the front of `bytes`, up to `most` of them.
inline std::vector<Record> take_records(std::string_view& bytes, size_t most = SIZE_MAX) {
  std::string_view rest = bytes;
  bool is_whole = true;
  const auto take = [&](uint64_t count) {
    is_whole &= count <= rest.size();
    const std::string_view front = rest.substr(0, count);
    rest.remove_prefix(front.size());
    return std::string(front);
  };
  const auto take_number = [&](size_t width) {
    uint32_t number = 0;
    const std::string own = take(width);
    std::memcpy(&number, own.data(), own.size());
    return uint64_t(number);
  };
  std::vector<Record> records;
  while (!rest.empty() && records.size() < most) {
    Record record{take(take_number(1)), {}};
    record.fields.resize(take_number(1));
    for (Field& field : record.fields) {
      field.name = take(take_number(1));
      field.type = char(take_number(1));
      field.data = take(take_number(4) * field.element_bytes());
    }
    if (!is_whole) break;
    records.push_back(std::move(record));
    bytes = rest;
  }
  return records;
}

template <class Number>
std::string bytes_of(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

inline std::string bytes_of(const std::vector<Record>& records) {
  std::string bytes;
  for (const Record& record : records) {
    bytes += char(record.kind.size()) + record.kind + char(record.fields.size());
    for (const Field& field : record.fields) {
      bytes += char(field.name.size()) + field.name + field.type;
      bytes += bytes_of(uint32_t(field.size())) + field.data;
    }
  }
  return bytes;
}

}  // namespace fuzz
