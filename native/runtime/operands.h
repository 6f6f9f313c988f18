// Views of memory that Python owns.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tokenmill {

// Activations: a row for each token. An absent operand has no data.
struct Rows {
  float* data = nullptr;
  ptrdiff_t stride = 0;
  int capacity = 0;
  int width = 0;

  float* operator[](int row) const { return data + row * stride; }
};

// One layer's part of every cache page.
struct CacheLayer {
  uint8_t* data = nullptr;
  ptrdiff_t page_stride = 0;
  int pages = 0;
  size_t width = 0;
};

}  // namespace tokenmill
