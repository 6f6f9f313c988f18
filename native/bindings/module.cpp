// The extension module. src/tokenmill/native/_native.pyi gives its Python types.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <chrono>
#include <optional>

#include "bindings/bound_program.h"
#include "bindings/communicator.h"
#include "runtime/sampler.h"

namespace tokenmill {
namespace {

using Masks = Dense<const uint32_t, 2>;

struct TimedSampler : Sampler {
  using Sampler::Sampler;
  double seconds = 0;
};

// Sampling that is ready to run, alone or straight after a program.
struct Sampling {
  Sampling(TimedSampler& sampler, Floats logits, Bytes rules, Bytes adjustments, Masks masks,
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
    const auto start = std::chrono::steady_clock::now();
    sampler.run(rows_of(logits), rules, adjustments, {masks.data(), masks.size()},
                reinterpret_cast<ScoredToken*>(out.data()),
                static_cast<int>(out.shape(1) / sizeof(ScoredToken)));
    sampler.seconds +=
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

  TimedSampler& sampler;
  Floats logits;
  std::vector<SampleRule> rules;
  std::vector<Adjustment> adjustments;
  Masks masks;
  Dense<uint8_t, 2> out;
};

std::vector<PageTable> tables_of(const Dense<const int32_t, 3>& stacked) {
  std::vector<PageTable> tables;
  const size_t size = stacked.shape(1) * stacked.shape(2);
  for (size_t index = 0; index < stacked.shape(0); ++index) {
    const int32_t* first = stacked.data() + index * size;
    tables.push_back({{first, first + size}, static_cast<int>(stacked.shape(2))});
  }
  return tables;
}

int run_program(BoundProgram& program, Indices tokens, Indices positions, Indices row_starts,
                Indices past_lens, std::vector<Dense<const int32_t, 2>> page_tables,
                Indices out_rows, std::optional<Floats> features,
                std::optional<Indices> token_types, std::optional<Indices> adapters,
                std::optional<Indices> source_lens,
                std::optional<Dense<const int32_t, 3>> extra_pages, int first, double seconds,
                const Sampling* then) {
  Batch batch{
      .tokens = copy_of(tokens),
      .positions = copy_of(positions),
      .row_starts = copy_of(row_starts),
      .past_lens = copy_of(past_lens),
      .page_tables = {},
      .out_rows = copy_of(out_rows),
      .features = features ? rows_of(*features) : Rows{},
      .token_types = copy_of(token_types),
      .adapters = copy_of(adapters),
      .source_lens = copy_of(source_lens),
      .extra_pages = extra_pages ? tables_of(*extra_pages) : std::vector<PageTable>{},
  };
  for (const auto& table : page_tables) {
    batch.page_tables.push_back({copy_of(table), static_cast<int>(table.shape(1))});
  }
  require(!then || then->rules.size() == out_rows.size(), "each output row needs a sampling rule");
  nb::gil_scoped_release release;
  const int next = program.run(batch, first, seconds);
  if (then && next == 0) then->run();
  return next;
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
  nb::class_<AttentionRule>(module, "AttentionRule")
      .def(nb::init<int, int, float, Reach, int, int, float, int, CacheFormat>(),
           nb::arg("head_size"), nb::arg("kv_heads"), nb::arg("scale"), nb::arg("reach"),
           nb::arg("window"), nb::arg("sinks"), nb::arg("softcap"), nb::arg("state_group"),
           nb::arg("cache_format"));
  nb::class_<BoundProgram> bound(module, "Program");
  bound.def(nb::init<Device&>(), nb::keep_alive<1, 2>())
      .def("run", run_program, exact("tokens"), exact("positions"), exact("row_starts"),
           exact("past_lens"), exact("page_tables"), exact("out_rows"), exact("features").none(),
           exact("token_types").none(), exact("adapters").none(), exact("source_lens").none(),
           exact("extra_pages").none(), nb::arg("first"), nb::arg("seconds"),
           nb::arg("then").none())
      .def("seconds", &Program::seconds, nb::call_guard<nb::gil_scoped_release>());
  bind_instruction(bound, "embed", &Program::embed);
  bind_instruction(bound, "constant", &Program::constant);
  bind_instruction(bound, "activate", &Program::activate);
  bind_instruction(bound, "gate", &Program::gate);
  bind_instruction(bound, "combine", &Program::combine);
  bind_instruction(bound, "norm", &Program::norm);
  bind_instruction(bound, "rotation", &Program::rotation);
  bind_instruction(bound, "rope", &Program::rope);
  bind_instruction(bound, "output_rows", &Program::output_rows);
  bind_instruction(bound, "mean_rows", &Program::mean_rows);
  bind_instruction(bound, "attention", &Program::attention);
  bind_instruction(bound, "convolve", &Program::convolve);
  bind_instruction(bound, "recurrence", &Program::recurrence);
  bind_instruction(bound, "linear", &Program::linear);
  bind_instruction(bound, "branches", &Program::branches);
  bind_communicators(module, bound);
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
  bind_enum<Activation>(module, "Activation",
                        {"identity", "silu", "gelu", "gelu_tanh", "quick_gelu", "relu",
                         "relu_squared", "tanh", "sigmoid", "exp", "softplus"});
  bind_enum<Combination>(module, "Combination", {"add", "subtract", "multiply"});
  bind_enum<EmbedIndex>(module, "EmbedIndex", {"tokens", "positions", "token_types"});
  bind_enum<Reach>(module, "Reach", {"causal", "whole", "source"});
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
  nb::class_<TimedSampler>(module, "Sampler")
      .def(nb::init<Device&>(), nb::keep_alive<1, 2>())
      .def_ro("seconds", &TimedSampler::seconds);
  nb::class_<Sampling>(module, "Sampling")
      .def(nb::init<TimedSampler&, Floats, Bytes, Bytes, Masks, Dense<uint8_t, 2>>(),
           nb::arg("sampler"), exact("logits"), exact("rules"), exact("adjustments"),
           exact("masks"), exact("out"), nb::keep_alive<1, 2>())
      .def("run", &Sampling::run, nb::call_guard<nb::gil_scoped_release>());
  bind_program(module);
}

}  // namespace
}  // namespace tokenmill

NB_MODULE(_native, module) { tokenmill::bind(module); }
