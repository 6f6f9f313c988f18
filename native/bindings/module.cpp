// The extension module. src/tokenmill/native/_native.pyi gives its Python types.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <chrono>
#include <optional>

#include "bindings/arrays.h"
#include "bindings/suffix_ring.h"
#include "bindings/weights.h"
#include "runtime/executable.h"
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
  Sampling(TimedSampler& sampler, Floats logits, Bytes params, Bytes adjustments, Masks masks,
           Dense<uint8_t, 2> out)
      : sampler(sampler),
        logits(logits),
        params(structs_of<RowParams>(params)),
        adjustments(structs_of<Adjustment>(adjustments)),
        masks(masks),
        out(out) {
    require_plain_rows(logits);
    require(out.shape(0) == this->params.size() && out.shape(1) % sizeof(ScoredToken) == 0,
            "the result needs a row of scored tokens for each row of sampling parameters");
  }

  void run() const {
    const auto start = std::chrono::steady_clock::now();
    sampler.run(rows_of(logits), params, adjustments, {masks.data(), masks.size()},
                reinterpret_cast<ScoredToken*>(out.data()),
                static_cast<int>(out.shape(1) / sizeof(ScoredToken)));
    sampler.seconds +=
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

  TimedSampler& sampler;
  Floats logits;
  std::vector<RowParams> params;
  std::vector<Adjustment> adjustments;
  Masks masks;
  Dense<uint8_t, 2> out;
};

// Keeps the shared memory mapped.
struct BoundSharedMemoryCommunicator : SharedMemoryCommunicator {
  BoundSharedMemoryCommunicator(int rank, int size, double timeout_seconds, Dense<uint8_t> memory)
      : SharedMemoryCommunicator(rank, size, timeout_seconds, {memory.data(), memory.size()}),
        memory(memory) {}

  Dense<uint8_t> memory;
};

WeightBlocks blocks_of(const std::vector<Bytes>& arrays, const BoundMappedFile* mapped,
                       ExpertPager* pager) {
  WeightBlocks blocks{{}, mapped ? &mapped->file : nullptr, pager};
  for (const Bytes& array : arrays) blocks.bytes.emplace_back(array.data(), array.size());
  return blocks;
}

// Keeps the blocks of weights alive.
struct BoundExecutable : Executable {
  BoundExecutable(Device& device, nb::bytes lowered, std::vector<Bytes> blocks,
                  Communicator* communicator, const BoundMappedFile* file, ExpertPager* pager)
      : Executable(device, {static_cast<const uint8_t*>(lowered.data()), lowered.size()},
                   blocks_of(blocks, file, pager), communicator),
        blocks(std::move(blocks)) {}

  std::vector<Bytes> blocks;
};

BlockTable table_of(const Indices<2>& array) {
  return {copy_of(array), static_cast<int>(array.shape(1))};
}

std::vector<BlockTable> tables_of(const Indices<3>& stacked) {
  std::vector<BlockTable> tables;
  const size_t size = stacked.shape(1) * stacked.shape(2);
  for (size_t index = 0; index < stacked.shape(0); ++index) {
    const int32_t* first = stacked.data() + index * size;
    tables.push_back({{first, first + size}, static_cast<int>(stacked.shape(2))});
  }
  return tables;
}

using Triples = nb::ndarray<const int32_t, nb::shape<-1, 3>, nb::c_contig, nb::device::cpu>;

int run_program(Program& program, Indices<> tokens, Indices<> positions, Indices<> row_starts,
                Indices<> past_lens, std::vector<Indices<2>> block_tables, Indices<> out_rows,
                Triples copies, std::optional<Floats> features,
                std::optional<Indices<>> token_types, std::optional<Indices<>> adapters,
                std::optional<Indices<>> source_lens, std::optional<Indices<3>> extra_pages,
                std::optional<Indices<2>> state_reads, std::optional<Triples> state_writes,
                int first, double seconds, const Sampling* then) {
  Batch batch{
      .tokens = copy_of(tokens),
      .positions = copy_of(positions),
      .row_starts = copy_of(row_starts),
      .past_lens = copy_of(past_lens),
      .block_tables = {},
      .out_rows = copy_of(out_rows),
      .copies = structs_of<PageCopy>(copies),
      .features = features ? rows_of(*features) : Rows{},
      .token_types = copy_of(token_types),
      .adapters = copy_of(adapters),
      .source_lens = copy_of(source_lens),
      .extra_pages = extra_pages ? tables_of(*extra_pages) : std::vector<BlockTable>{},
      .state_reads = state_reads ? table_of(*state_reads) : BlockTable{},
      .state_writes =
          state_writes ? structs_of<StateWrite>(*state_writes) : std::vector<StateWrite>{},
  };
  for (const auto& table : block_tables) batch.block_tables.push_back(table_of(table));
  require(!then || then->params.size() == out_rows.size(),
          "each output row needs its sampling parameters");
  nb::gil_scoped_release release;
  const int next = program.run(batch, first, seconds);
  if (then && next == 0) then->run();
  return next;
}

nb::ndarray<nb::numpy> array_of(const Value& value) {
  return {value.data,
          {size_t(value.capacity), size_t(value.width)},
          nb::handle(),
          {value.stride, 1},
          value.type == DataType::f32 ? nb::dtype<float>() : nb::dtype<int32_t>()};
}

nb::ndarray<nb::numpy, uint8_t> allocate(size_t bytes) {
  auto* memory = new Memory(bytes, 1);
  nb::capsule owner(memory, [](void* own) noexcept { delete static_cast<Memory*>(own); });
  return {memory->data(), {bytes}, owner};
}

void search_scales(const Device& device, Dense<const float, 2> values,
                   Dense<const float, 2> importance, Dense<const float> targets, float lowest,
                   float highest, Dense<float> scales) {
  require(values.shape(1) <= kLargestSearchGroup && importance.shape(0) == values.shape(0) &&
              importance.shape(1) == values.shape(1) && scales.size() == values.shape(0),
          "the arrays of a search do not fit each other");
  nb::gil_scoped_release release;
  device.kernels.search_scales({values.shape(0), int(values.shape(1)), values.data(),
                                importance.data(), targets.data(), int(targets.size()), lowest,
                                highest, scales.data()});
}

auto exact(const char* name) { return nb::arg(name).noconvert(); }

void bind_communicators(nb::module_& module) {
  nb::exception<PeerLost>(module, "PeerLost", PyExc_RuntimeError);
  nb::class_<Communicator>(module, "Communicator").def("abort", &Communicator::abort);
  nb::class_<BoundSharedMemoryCommunicator, Communicator>(module, "SharedMemoryCommunicator")
      .def(nb::init<int, int, double, Dense<uint8_t>>(), nb::arg("rank"), nb::arg("size"),
           nb::arg("timeout_seconds"), exact("memory"))
      .def_static("bytes_for", &SharedMemoryCommunicator::bytes_for, nb::arg("size"));
  nb::class_<SocketCommunicator, Communicator>(module, "SocketCommunicator")
      .def(nb::init<int, double, const std::vector<platform::Handle>&>(), nb::arg("rank"),
           nb::arg("timeout_seconds"), nb::arg("sockets"));
}

void bind_executable(nb::module_& module) {
  // A program keeps its executable alive, and an array its program.
  constexpr auto kView = nb::rv_policy::reference_internal;
  nb::class_<Program>(module, "Program")
      .def("run", run_program, exact("tokens"), exact("positions"), exact("row_starts"),
           exact("past_lens"), exact("block_tables"), exact("out_rows"), exact("copies"),
           exact("features").none(), exact("token_types").none(), exact("adapters").none(),
           exact("source_lens").none(), exact("extra_pages").none(), exact("state_reads").none(),
           exact("state_writes").none(), nb::arg("first"), nb::arg("seconds"),
           nb::arg("then").none())
      .def(
          "value",
          [](Program& self, const std::string& name) { return array_of(self.named_value(name)); },
          nb::arg("name"), kView)
      .def(
          "buffer", [](Program& self, int index) { return array_of(self.buffer(index)); },
          nb::arg("index"), kView)
      .def("seconds", &Program::seconds, nb::call_guard<nb::gil_scoped_release>());

  nb::class_<BoundExecutable>(module, "Executable")
      .def(nb::init<Device&, nb::bytes, std::vector<Bytes>, Communicator*, const BoundMappedFile*,
                    ExpertPager*>(),
           nb::arg("device"), nb::arg("lowered"), exact("blocks"), nb::arg("communicator").none(),
           nb::arg("file") = nb::none(), nb::arg("pager") = nb::none(), nb::keep_alive<1, 2>(),
           nb::keep_alive<1, 5>(), nb::keep_alive<1, 6>(), nb::keep_alive<1, 7>())
      .def("program", &Executable::program, nb::arg("name"), kView)
      .def(
          "state_memory",
          [](BoundExecutable& self, int group) {
            const std::span<uint8_t> bytes = self.state(group).all_pages();
            return nb::ndarray<nb::numpy, uint8_t>(bytes.data(), {bytes.size()}, nb::handle());
          },
          nb::arg("group"), kView)
      .def(
          "export_page",
          [](BoundExecutable& self, int group, int page) {
            const std::span<const uint8_t> bytes = self.state(group).export_page(page);
            return nb::bytes(bytes.data(), bytes.size());
          },
          nb::arg("group"), nb::arg("page"))
      .def(
          "import_page",
          [](BoundExecutable& self, int group, int page, Bytes data) {
            self.state(group).import_page(page, {data.data(), data.size()});
          },
          nb::arg("group"), nb::arg("page"), exact("data"));
}

void bind(nb::module_& module) {
  // A daemon thread may still hold objects when the interpreter ends; that is no leak to report.
  nb::set_leak_warnings(false);
  module.def("supported_instruction_sets", supported_instruction_sets);
  module.def("allocate", allocate, nb::arg("size"));

  nb::class_<Device>(module, "Device", nb::is_weak_referenceable())
      .def(nb::init<const std::string&, int>(), nb::arg("instruction_set"), nb::arg("threads"))
      .def_prop_ro("parallel_regions", [](Device& self) { return self.pool.parallel_regions(); })
      .def_prop_ro("steal_attempts", [](Device& self) { return self.pool.steal_attempts(); })
      .def_prop_ro("scratch_bytes", [](Device& self) { return self.scratch.bytes(); })
      .def(
          "pin",
          [](Device& self, int worker, const std::vector<int>& cpus) {
            return self.pool.pin(worker, cpus);
          },
          nb::arg("worker"), nb::arg("cpus"))
      .def(
          "read_memory",
          [](Device& self, Bytes data) {
            nb::gil_scoped_release release;
            return self.read_memory(data.data(), data.size());
          },
          exact("data"))
      .def("search_scales", search_scales, exact("values"), exact("importance"), exact("targets"),
           nb::arg("lowest"), nb::arg("highest"), exact("scales"));
  nb::class_<TimedSampler>(module, "Sampler")
      .def(nb::init<Device&>(), nb::keep_alive<1, 2>())
      .def_ro("seconds", &TimedSampler::seconds);
  nb::class_<Sampling>(module, "Sampling")
      .def(nb::init<TimedSampler&, Floats, Bytes, Bytes, Masks, Dense<uint8_t, 2>>(),
           nb::arg("sampler"), exact("logits"), exact("params"), exact("adjustments"),
           exact("masks"), exact("out"), nb::keep_alive<1, 2>())
      .def("run", &Sampling::run, nb::call_guard<nb::gil_scoped_release>());
  bind_communicators(module);
  bind_weights(module);
  bind_executable(module);
  bind_suffix_ring(module);
}

}  // namespace
}  // namespace tokenmill

NB_MODULE(_native, module) { tokenmill::bind(module); }
