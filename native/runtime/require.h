#pragma once

#include <sstream>
#include <stdexcept>

namespace tokenmill {

// Throws what Python sees as a ValueError, with the parts joined as its message.
template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (condition) return;
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

}  // namespace tokenmill
