#include "runtime/records.h"

#include <array>
#include <bit>
#include <cstring>

namespace tokenmill {
namespace {

static_assert(std::endian::native == std::endian::little);

using Bytes = std::span<const uint8_t>;

constexpr std::string_view kMagic = "TMPROGRM";

Bytes take(Bytes& bytes, uint64_t count) {
  require(count <= bytes.size(), "it is truncated");
  const Bytes front = bytes.first(count);
  bytes = bytes.subspan(count);
  return front;
}

template <class Number>
Number take_number(Bytes& bytes) {
  Number number;
  std::memcpy(&number, take(bytes, sizeof(Number)).data(), sizeof(Number));
  return number;
}

// Texts appear in error messages, which must stay readable.
std::string_view text_of(Bytes bytes) {
  require(std::ranges::all_of(bytes, [](uint8_t byte) { return byte >= ' ' && byte <= '~'; }),
          "a text is not printable ASCII");
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

std::string_view take_name(Bytes& bytes) {
  const uint8_t length = take_number<uint8_t>(bytes);
  return text_of(take(bytes, length));
}

template <class Element>
std::vector<Element> elements_of(Bytes bytes) {
  std::vector<Element> elements(bytes.size() / sizeof(Element));
  if (!bytes.empty()) std::memcpy(elements.data(), bytes.data(), bytes.size());
  return elements;
}

template <class Element>
Element single(const std::vector<Element>& elements, std::string_view name) {
  require(elements.size() == 1, "the field '", name, "' must be one number");
  return elements[0];
}

// Entry [n][byte] is the remainder of that byte followed by n zero bytes.
constexpr auto kCrcTables = [] {
  std::array<std::array<uint32_t, 256>, 16> tables{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t remainder = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) remainder = remainder >> 1 ^ (remainder & 1) * 0xedb88320;
      table[byte] = remainder;
    }
  }
  return tables;
}();

uint32_t take_version(Bytes& program) {
  require(std::ranges::equal(take(program, kMagic.size()), kMagic), "it does not begin with ",
          kMagic);
  return take_number<uint32_t>(program);
}

}  // namespace

// It takes 16 bytes at a time ("slicing by 16"), since all of a package's weights pass through it.
uint32_t crc32(Bytes bytes) {
  uint32_t remainder = ~0u;
  for (; bytes.size() >= kCrcTables.size(); bytes = bytes.subspan(kCrcTables.size())) {
    uint32_t next = 0;
    for (size_t index = 0; index < kCrcTables.size(); ++index) {
      const uint8_t carried = index < 4 ? remainder >> 8 * index : 0;
      next ^= kCrcTables[kCrcTables.size() - 1 - index][bytes[index] ^ carried];
    }
    remainder = next;
  }
  for (uint8_t byte : bytes) remainder = remainder >> 8 ^ kCrcTables[0][(remainder ^ byte) & 0xff];
  return ~remainder;
}

uint32_t version_of(Bytes program) { return take_version(program); }

Bytes records_in(Bytes program) {
  const uint32_t version = take_version(program);
  require(version == kProgramVersion, "it has version ", version,
          ", and this runtime reads version ", kProgramVersion);
  const auto checksum = take_number<uint32_t>(program);
  const auto size = take_number<uint64_t>(program);
  const Bytes records = take(program, size);
  require(program.empty() && crc32(records) == checksum, "it is damaged");
  return records;
}

Record::Record(Bytes& bytes) : kind_(take_name(bytes)) {
  entries_.resize(take_number<uint8_t>(bytes));
  for (Entry& entry : entries_) {
    entry.name = take_name(bytes);
    entry.type = take_number<char>(bytes);
    const bool has_bytes = entry.type == 's' || entry.type == 'b';
    const uint64_t element_bytes = has_bytes ? 1 : entry.type == 'q' ? 8 : 4;
    const uint64_t count = take_number<uint32_t>(bytes);
    entry.data = take(bytes, count * element_bytes);
  }
}

bool Record::has(std::string_view name) const {
  return std::ranges::find(entries_, name, &Entry::name) != entries_.end();
}

const Record::Entry& Record::read(std::string_view name, std::string_view types) {
  const auto found = std::ranges::find(entries_, name, &Entry::name);
  require(found != entries_.end(), "the field '", name, "' is missing");
  require(types.find(found->type) != types.npos, "the field '", name, "' has the wrong type");
  found->is_read = true;
  return *found;
}

std::vector<int64_t> Record::wide_integers(std::string_view name) {
  const Entry& entry = read(name, "iq");
  if (entry.type == 'q') return elements_of<int64_t>(entry.data);
  const std::vector<int32_t> narrow = elements_of<int32_t>(entry.data);
  return {narrow.begin(), narrow.end()};
}

std::vector<int32_t> Record::integers(std::string_view name, int lowest, int highest) {
  const std::vector<int64_t> wide = wide_integers(name);
  for (int64_t value : wide) {
    require(value >= lowest && value <= highest, name, " ", value, " is outside ", lowest, " to ",
            highest);
  }
  return {wide.begin(), wide.end()};
}

int Record::integer(std::string_view name, int lowest, int highest) {
  return single(integers(name, lowest, highest), name);
}

size_t Record::size(std::string_view name) {
  const int64_t value = single(wide_integers(name), name);
  require(value >= 0 && value <= PTRDIFF_MAX, name, " cannot be ", value);
  return value;
}

std::vector<float> Record::numbers(std::string_view name) {
  return elements_of<float>(read(name, "f").data);
}

float Record::number(std::string_view name) { return single(numbers(name), name); }

std::string_view Record::text(std::string_view name) { return text_of(read(name, "s").data); }

void Record::require_all_read() const {
  for (const Entry& entry : entries_) {
    require(entry.is_read, "the field '", entry.name, "' is not known here");
  }
}

}  // namespace tokenmill
