// Lets Python call a Program's methods with arrays, which the program then keeps alive.
#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <optional>

#include "bindings/arrays.h"
#include "runtime/program.h"

namespace tokenmill {

using Floats = Strided<float>;
using Vector = Dense<const float>;
using Indices = Dense<const int32_t>;
using Bytes = Dense<const uint8_t>;

struct Matrix {
  Bytes data;
  MatrixFormat format;
  int rows;
  int columns;
};

struct BoundProgram : Program {
  using Program::Program;

  template <class Array>
  const Array& keep(const Array& array) {
    arrays.emplace_back(array);
    return array;
  }

  std::vector<nb::ndarray<nb::ro>> arrays;
  std::vector<nb::object> children;
};

// For a parameter's type, what Python gives in its place. None stands for an absent operand.
template <class Parameter>
struct Given {
  using Type = Parameter;
  static Parameter convert(BoundProgram&, Type value) { return value; }
};

// Without conversion, only a double that is exactly a float would pass.
template <>
struct Given<float> {
  using Type = double;
  static float convert(BoundProgram&, Type value) { return static_cast<float>(value); }
};

template <>
struct Given<Rows> {
  using Type = std::optional<Floats>;
  static Rows convert(BoundProgram& self, Type array) {
    return array ? rows_of(self.keep(*array)) : Rows{};
  }
};

template <>
struct Given<Weights> {
  using Type = std::optional<Vector>;
  static Weights convert(BoundProgram& self, Type array) {
    return array && array->size() ? Weights{self.keep(*array).data(), array->size()} : Weights{};
  }
};

template <>
struct Given<CacheLayer> {
  using Type = std::optional<Strided<uint8_t>>;
  static CacheLayer convert(BoundProgram& self, Type array) {
    return array ? cache_of(self.keep(*array)) : CacheLayer{};
  }
};

template <>
struct Given<std::vector<int32_t>> {
  using Type = std::optional<Indices>;
  static std::vector<int32_t> convert(BoundProgram&, Type array) { return copy_of(array); }
};

template <>
struct Given<PackedMatrix> {
  using Type = const Matrix&;
  static PackedMatrix convert(BoundProgram& self, Type matrix) {
    const Bytes& bytes = self.keep(matrix.data);
    return {self.device(), matrix.format, matrix.rows, matrix.columns, bytes.data(), bytes.size()};
  }
};

template <>
struct Given<std::optional<PackedMatrix>> {
  using Type = const Matrix*;
  static std::optional<PackedMatrix> convert(BoundProgram& self, Type matrix) {
    if (!matrix) return std::nullopt;
    return Given<PackedMatrix>::convert(self, *matrix);
  }
};

template <>
struct Given<std::vector<Program*>> {
  using Type = nb::list;
  static std::vector<Program*> convert(BoundProgram& self, Type list) {
    std::vector<Program*> programs;
    for (nb::handle item : list) {
      self.children.push_back(nb::borrow(item));
      programs.push_back(item.is_none() ? nullptr : nb::cast<BoundProgram*>(item));
    }
    return programs;
  }
};

// The arguments are positional, and never converted: a view must not point into a copy.
template <class... Parameters>
void bind_instruction(nb::class_<BoundProgram>& bound, const char* name,
                      void (Program::*method)(Parameters...)) {
  bound.def(
      name,
      [method](BoundProgram& self, typename Given<Parameters>::Type... values) {
        (self.*method)(Given<Parameters>::convert(self, values)...);
      },
      (void(sizeof(Parameters)), nb::arg().noconvert().none())...);
}

}  // namespace tokenmill
