#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <vector>

namespace tokenmill {

// Throws what Python sees as a ValueError, with the parts joined as its message.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(Parts... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) refuse(parts...);
}

inline void require_index(int64_t value, int64_t lowest, int64_t limit, const char* what) {
  require(value >= lowest && value < limit, what, " ", value, " is outside ", lowest, " to ",
          limit - 1);
}

inline void require_within(const std::vector<int32_t>& values, int lowest, int limit,
                           const char* what) {
  for (int32_t value : values) require_index(value, lowest, limit, what);
}

// The entry of a table that an unchecked index names.
template <class Table>
auto& entry_of(Table& table, int64_t index, const char* what) {
  require_index(index, 0, table.size(), what);
  return table[index];
}

}  // namespace tokenmill
