// NumPy arrays as the runtime's operands. Arguments of these types are bound without conversion,
// so a view never points into a temporary copy.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <climits>
#include <cstring>
#include <optional>
#include <vector>

#include "runtime/operands.h"
#include "runtime/require.h"

namespace tokenmill {

namespace nb = nanobind;

template <class T, int kDimensions = 1>
using Dense = nb::ndarray<T, nb::ndim<kDimensions>, nb::c_contig, nb::device::cpu>;
template <class T>
using StridedArray = nb::ndarray<T, nb::ndim<2>, nb::device::cpu>;

using Floats = StridedArray<float>;
using Bytes = Dense<const uint8_t>;
template <int kDimensions = 1>
using Indices = Dense<const int32_t, kDimensions>;

template <class T>
void require_plain_rows(const StridedArray<T>& array) {
  require(array.shape(0) <= INT_MAX / 2 && array.shape(1) <= INT_MAX / 2, "an array is too large");
  require(array.shape(1) <= 1 || array.stride(1) == 1, "the values of a row must be adjacent");
  require(array.shape(0) <= 1 || array.stride(0) >= int64_t(array.shape(1)),
          "rows must not overlap");
}

inline Rows rows_of(const StridedArray<float>& array) {
  require_plain_rows(array);
  return {array.data(), array.stride(0), int(array.shape(0)), int(array.shape(1))};
}

// Indices are copied, so that no other thread can change them once they are checked.
template <class Array>
std::vector<int32_t> copy_of(const Array& array) {
  return {array.data(), array.data() + array.size()};
}

template <class Array>
std::vector<int32_t> copy_of(const std::optional<Array>& array) {
  return array ? copy_of(*array) : std::vector<int32_t>{};
}

template <class Struct, class Array>
std::vector<Struct> structs_of(const Array& array) {
  require(array.nbytes() % sizeof(Struct) == 0, array.nbytes(), " bytes are not records of ",
          sizeof(Struct));
  std::vector<Struct> structs(array.nbytes() / sizeof(Struct));
  if (!structs.empty()) std::memcpy(structs.data(), array.data(), array.nbytes());
  return structs;
}

}  // namespace tokenmill
