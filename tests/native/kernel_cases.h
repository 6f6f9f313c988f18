// What the files of compare_kernels share.
#pragma once

#include <functional>
#include <random>
#include <string>
#include <vector>

#include "runtime/device.h"

namespace tokenmill {

using Floats = std::vector<float>;
using Bytes = std::vector<uint8_t>;
// Gives the results of some kernels. It may also throw to report a failure.
using Case = std::function<Floats(Device&)>;
using Cases = std::vector<std::pair<std::string, Case>>;

inline Floats normal(size_t count, unsigned seed) {
  std::mt19937 generator(seed);
  std::normal_distribution<float> distribution;
  Floats values(count);
  for (float& value : values) value = distribution(generator);
  return values;
}

// With `checks_batches`, each also requires the same bits for any number of tokens.
Cases matrix_cases(const Kernels& kernels, bool checks_batches);

}  // namespace tokenmill
