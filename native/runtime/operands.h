// Views of the memory that instructions read and write.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace tokenmill {

// The most columns of a value, and the most rows or columns of a matrix.
constexpr int kLargestSide = 1 << 28;

// A range of columns in a buffer that has a row for each token. An absent operand has no data.
template <class Element>
struct RowsOf {
  Element* data = nullptr;
  ptrdiff_t stride = 0;
  int capacity = 0;
  int width = 0;

  Element* operator[](int row) const { return data + row * stride; }
  RowsOf columns(int start, int count) const {
    return data ? RowsOf{data + start, stride, capacity, count} : RowsOf{};
  }
  RowsOf from_row(int row) const { return {(*this)[row], stride, capacity - row, width}; }
};

using Rows = RowsOf<float>;
using IntegerRows = RowsOf<int32_t>;

// A vector of weights. It is empty if it is absent.
using Vector = std::span<const float>;

// One layer's part of every page of a state group.
struct StateLayer {
  int group = 0;
  uint8_t* data = nullptr;
  ptrdiff_t page_stride = 0;

  uint8_t* page(int number) const { return data + number * page_stride; }
};

}  // namespace tokenmill
