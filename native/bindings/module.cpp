// The extension module. src/tokenmill/native/_native.pyi gives its Python types.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <optional>

#include "bindings/arrays.h"
#include "runtime/program.h"
#include "runtime/sampler.h"

namespace tokenmill {
namespace {

using Floats = Strided<float>;
using Vector = Dense<const float>;
using Indices = Dense<const int32_t>;
using Bytes = Dense<const uint8_t>;
using Masks = Dense<const uint32_t, 2>;

struct Matrix {
  Bytes data;
  MatrixFormat format;
  int rows;
  int columns;
};

// A program that keeps alive every array that its instructions point into.
struct BoundProgram : Program {
  using Program::Program;

  template <class Array>
  const Array& keep(const Array& array) {
    arrays.emplace_back(array);
    return array;
  }
  Rows rows(const Floats& array) { return rows_of(keep(array)); }
  PackedMatrix matrix(const Matrix& matrix) {
    return {device(),          matrix.format, matrix.rows, matrix.columns, keep(matrix.data).data(),
            matrix.data.size()};
  }

  std::vector<nb::ndarray<nb::ro>> arrays;
};

// Sampling that is ready to run, alone or straight after a program.
struct Sampling {
  Sampling(Sampler& sampler, Floats logits, Bytes rules, Bytes adjustments, Masks masks,
           Dense<uint8_t, 2> out)
      : sampler(sampler),
        logits(logits),
        rules(records_of<SampleRule>(rules)),
        adjustments(records_of<Adjustment>(adjustments)),
        masks(masks),
        out(out) {
    require_plain_rows(logits);
    require(out.shape(0) == this->rules.size() && out.shape(1) % sizeof(ScoredToken) == 0,
            "the result needs a row of scored tokens for each rule");
  }

  void run() const {
    sampler.run(rows_of(logits), rules, adjustments, {masks.data(), masks.size()},
                reinterpret_cast<ScoredToken*>(out.data()),
                static_cast<int>(out.shape(1) / sizeof(ScoredToken)));
  }

  Sampler& sampler;
  Floats logits;
  std::vector<SampleRule> rules;
  std::vector<Adjustment> adjustments;
  Masks masks;
  Dense<uint8_t, 2> out;
};

void run_program(BoundProgram& program, Indices tokens, Indices positions, Indices row_starts,
                 Indices past_lens, std::vector<Dense<const int32_t, 2>> page_tables,
                 Indices out_rows, const Sampling* then) {
  Batch batch{copy_of(tokens),  copy_of(positions), copy_of(row_starts), copy_of(past_lens), {},
              copy_of(out_rows)};
  for (const auto& table : page_tables) {
    batch.page_tables.push_back({copy_of(table), static_cast<int>(table.shape(1))});
  }
  require(!then || then->rules.size() == out_rows.size(), "each output row needs a sampling rule");
  nb::gil_scoped_release release;
  program.run(batch);
  if (then) then->run();
}

void search_scales(const Device& device, Dense<const float, 2> values,
                   Dense<const float, 2> importance, Vector targets, float lowest, float highest,
                   Dense<float> scales) {
  require(values.shape(1) <= kLargestSearchGroup && importance.shape(0) == values.shape(0) &&
              importance.shape(1) == values.shape(1) && scales.size() == values.shape(0),
          "the arrays of a search do not fit each other");
  nb::gil_scoped_release release;
  device.kernels.search_scales({values.shape(0), int(values.shape(1)), values.data(),
                                importance.data(), targets.data(), int(targets.size()), lowest,
                                highest, scales.data()});
}

// `names` are in the order of the values.
template <class Enum>
void bind_enum(nb::module_& module, const char* name, std::initializer_list<const char*> names) {
  nb::enum_<Enum> bound(module, name);
  int value = 0;
  for (const char* member : names) bound.value(member, static_cast<Enum>(value++));
}

auto exact(const char* name) { return nb::arg(name).noconvert(); }

void bind_program(nb::module_& module) {
  using Self = BoundProgram;
  nb::class_<Self>(module, "Program")
      .def(nb::init<Device&>(), nb::keep_alive<1, 2>())
      .def(
          "embed",
          [](Self& self, const Matrix& table, Floats out) {
            self.embed(self.matrix(table), self.rows(out));
          },
          nb::arg("table"), exact("out"))
      .def(
          "linear",
          [](Self& self, RowSet rows, Floats input, const Matrix& matrix,
             std::optional<Indices> order, std::optional<Vector> bias,
             std::optional<Floats> residual, bool gated, Floats out) {
            const Linear op{self.rows(input),
                            self.matrix(matrix),
                            order ? copy_of(*order) : std::vector<int32_t>{},
                            bias ? self.keep(*bias).data() : nullptr,
                            residual ? self.rows(*residual) : Rows{},
                            gated,
                            self.rows(out)};
            self.linear(rows, op, bias ? bias->size() : 0);
          },
          nb::arg("rows"), exact("input"), nb::arg("matrix"), exact("order").none(),
          exact("bias").none(), exact("residual").none(), nb::arg("gated"), exact("out"))
      .def(
          "add",
          [](Self& self, RowSet rows, Floats a, Floats b, Floats out) {
            self.add(rows, self.rows(a), self.rows(b), self.rows(out));
          },
          nb::arg("rows"), exact("a"), exact("b"), exact("out"))
      .def(
          "swiglu",
          [](Self& self, RowSet rows, Floats input, Floats out) {
            self.swiglu(rows, self.rows(input), self.rows(out));
          },
          nb::arg("rows"), exact("input"), exact("out"))
      .def(
          "rms_norm",
          [](Self& self, RowSet rows, Floats input, Vector weight, float epsilon, Floats out) {
            self.rms_norm(rows, self.rows(input), {self.keep(weight).data(), weight.size()},
                          epsilon, self.rows(out));
          },
          nb::arg("rows"), exact("input"), exact("weight"), nb::arg("epsilon"), exact("out"))
      .def(
          "rotation",
          [](Self& self, std::vector<float> frequencies, float scale, Floats out) {
            self.rotation(std::move(frequencies), scale, self.rows(out));
          },
          nb::arg("frequencies"), nb::arg("scale"), exact("out"))
      .def(
          "rope",
          [](Self& self, Floats input, Floats rotation, Floats out) {
            self.rope(self.rows(input), self.rows(rotation), self.rows(out));
          },
          exact("input"), exact("rotation"), exact("out"))
      .def(
          "attention",
          [](Self& self, Floats queries, Floats keys, Floats values, int head_size, float scale,
             int state_group, CacheFormat cache_format, Strided<uint8_t> cache, Floats out) {
            self.attention({self.rows(queries), self.rows(keys), self.rows(values), head_size,
                            scale, state_group, cache_format, cache_of(self.keep(cache)),
                            self.rows(out)});
          },
          exact("queries"), exact("keys"), exact("values"), nb::arg("head_size"), nb::arg("scale"),
          nb::arg("state_group"), nb::arg("cache_format"), exact("cache"), exact("out"))
      .def(
          "output_rows",
          [](Self& self, Floats input, Floats out) {
            self.output_rows(self.rows(input), self.rows(out));
          },
          exact("input"), exact("out"))
      .def("run", run_program, exact("tokens"), exact("positions"), exact("row_starts"),
           exact("past_lens"), exact("page_tables"), exact("out_rows"), nb::arg("then").none())
      .def("seconds", &Program::seconds, nb::call_guard<nb::gil_scoped_release>());
}

void bind(nb::module_& module) {
  // A daemon thread may still hold objects when the interpreter ends; that is no leak to report.
  nb::set_leak_warnings(false);
  module.def("supported_instruction_sets", supported_instruction_sets);

  bind_enum<Coding>(module, "Coding",
                    {"f32", "f16", "bf16", "e4m3", "e5m2", "u2_by_16", "u3_by_16", "u3_by_8", "u4",
                     "u5", "u6_by_16", "u8", "levels"});
  bind_enum<FieldType>(module, "FieldType",
                       {"f32", "f16", "bf16", "e8m0", "u4", "u6", "u8", "i6", "i8"});
  bind_enum<FieldRole>(module, "FieldRole",
                       {"superscale", "scale", "superoffset", "offset", "zero"});
  bind_enum<CacheFormat>(module, "CacheFormat", {"f16", "q8"});
  bind_enum<RowSet>(module, "RowSet", {"tokens", "outputs"});

  nb::class_<Device>(module, "Device", nb::is_weak_referenceable())
      .def(nb::init<const std::string&, int>(), nb::arg("instruction_set"), nb::arg("threads"))
      .def(
          "read_memory",
          [](Device& self, Bytes data) {
            nb::gil_scoped_release release;
            return self.read_memory(data.data(), data.size());
          },
          exact("data"))
      .def("search_scales", search_scales, exact("values"), exact("importance"), exact("targets"),
           nb::arg("lowest"), nb::arg("highest"), exact("scales"));
  nb::class_<MatrixFormat>(module, "MatrixFormat")
      .def(nb::init<Coding, decltype(MatrixFormat::fields), decltype(MatrixFormat::levels)>(),
           nb::arg("coding"), nb::arg("fields"), nb::arg("levels").none());
  nb::class_<Matrix>(module, "Matrix")
      .def(nb::init<Bytes, MatrixFormat, int, int>(), exact("data"), nb::arg("format"),
           nb::arg("rows"), nb::arg("columns"));
  nb::class_<Sampler>(module, "Sampler").def(nb::init<Device&>(), nb::keep_alive<1, 2>());
  nb::class_<Sampling>(module, "Sampling")
      .def(nb::init<Sampler&, Floats, Bytes, Bytes, Masks, Dense<uint8_t, 2>>(), nb::arg("sampler"),
           exact("logits"), exact("rules"), exact("adjustments"), exact("masks"), exact("out"),
           nb::keep_alive<1, 2>())
      .def("run", &Sampling::run, nb::call_guard<nb::gil_scoped_release>());
  bind_program(module);
}

}  // namespace
}  // namespace tokenmill

NB_MODULE(_native, module) { tokenmill::bind(module); }
