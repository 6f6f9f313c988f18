#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <vector>

namespace tokenmill {

// Throws what Python sees as a ValueError, with the parts joined as its message.
template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (condition) return;
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

inline void require_within(const std::vector<int32_t>& values, int lowest, int limit,
                           const char* what) {
  for (int32_t value : values) {
    require(value >= lowest && value < limit, what, " ", value, " is outside ", lowest, " to ",
            limit - 1);
  }
}

}  // namespace tokenmill
