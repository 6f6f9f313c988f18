#pragma once

#include <sstream>
#include <stdexcept>

#include "tokenmill.h"

namespace tokenmill {

// An error with its code. The runtime's own refusals have none, and always blame the package.
struct Error : std::runtime_error {
  Error(tokenmill_status status, const std::string& message)
      : std::runtime_error(message), status(status) {}

  tokenmill_status status;
};

template <class... Parts>
[[noreturn]] void fail(tokenmill_status status, const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(status, message.str());
}

template <class... Parts>
void require_argument(bool condition, const Parts&... parts) {
  if (!condition) fail(TOKENMILL_BAD_ARGUMENT, parts...);
}

}  // namespace tokenmill
