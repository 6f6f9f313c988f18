// Mixtures of experts and LoRA adapters. Both send each token through its own choice among many
// pairs of matrices, and add up the results.
//
// An assignment is one token's visit to one expert. Assignments are sorted by expert, so that an
// expert's weights are read once for all of its tokens. A run then has at most three parallel
// regions, however many experts there are:
//
// 1. Each token's inputs are quantized, once for all of its experts.
// 2. The first product of all experts, with the gate fused in.
// 3. The second product of all experts. The thread that finishes the last of a token's experts in
//    some columns adds them up, in the order of the token's slots. So no bit depends on the batch
//    or on the threads.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <optional>
#include <utility>

#include "ops/linear.h"
#include "ops/operations.h"
#include "runtime/expert_pager.h"

namespace tokenmill {
namespace {

// An expert's gate and up projections, then its down projection; or a LoRA's A, then its B.
struct Expert {
  const Matrix* first = nullptr;
  const Matrix* second = nullptr;
  const float* first_bias = nullptr;
  const float* second_bias = nullptr;
};

// out = base + the sum, over a token's slots, of weight * second(activation(first(x))).
struct Mixture {
  Rows x;
  Rows base;  // or absent, for zero
  Rows out;
  bool gated;
  Activation activation;
  std::vector<Expert> experts;
  // Set for a gate that needs more than its activation: a clamp, a bias or the slot's weight.
  std::optional<ClampedGate> clamped_gate = {};
  bool weighs_inputs = false;  // in place of the results
  size_t thread_bytes = 0;     // the scratch memory that a thread may have

  // The following are set by `add`.
  int hidden_width = 0;
  // A matrix whose kernels read the inputs as region 1 quantizes them; or null.
  const PackedMatrix* quantizer = nullptr;
  size_t pass_bytes = 0;    // of the largest pass of prepared tokens
  size_t spare_floats = 0;  // of the largest group of tokens, and one more token
  size_t token_bytes = 0;   // of the largest prepared token
  size_t columns = 0;       // of the widest matrix

  static size_t spare_floats_of(const PackedMatrix& matrix) {
    return size_t(matrix.kernels.group_tokens + 1) * matrix.layout.columns;
  }

  // Each thread prepares passes of its own, so they are shorter where there are many threads.
  int pass_tokens(const PackedMatrix& matrix) const {
    const int group_tokens = matrix.kernels.group_tokens;
    const size_t room =
        thread_bytes - std::min(thread_bytes, sizeof(float) * spare_floats_of(matrix));
    const size_t fitting = room / (group_tokens * matrix.token_bytes());
    return group_tokens * std::clamp<size_t>(fitting, 1, groups_per_pass(matrix));
  }

  bool fuses_gate(const Expert& expert) const {
    return gated && !clamped_gate && can_fuse_gate(*expert.first);
  }

  void add(const Expert& expert) {
    const Matrix &first = *expert.first, &second = *expert.second;
    require(first.columns == x.width && second.rows == out.width &&
                first.rows == (gated ? 2 : 1) * second.columns,
            "an expert's matrices do not fit each other, its input or its output");
    require(second.parts.size() == 1, "an expert's second matrix must have one format");
    experts.push_back(expert);
    hidden_width = std::max(hidden_width, fuses_gate(expert) ? second.columns : first.rows);
    for (const MatrixPart& part : first.parts) {
      if (!quantizer && part.packed.has_integer_codes && part.order.empty())
        quantizer = &part.packed;
      make_room_for(part.packed);
    }
    make_room_for(second.parts[0].packed);
  }

  void make_room_for(const PackedMatrix& matrix) {
    pass_bytes = std::max(pass_bytes, pass_tokens(matrix) * matrix.token_bytes());
    spare_floats = std::max(spare_floats, spare_floats_of(matrix));
    token_bytes = std::max<size_t>(token_bytes, matrix.token_bytes());
    columns = std::max<size_t>(columns, matrix.layout.columns);
  }
};

// Each token's experts. A token has an expert in all of its slots, or -1 in its only one.
struct Routing {
  int tokens;
  IntegerRows experts;  // [token][slot]
  Rows weights;         // the same; or absent, for 1
};

// Up to kMaxPassTokens assignments of one expert, and the part of a matrix that they multiply.
struct Pass {
  Linear product;  // Its output begins at the pass's first assignment.
  const Expert* expert;
  int first;  // among the sorted assignments
  int count;
  int first_task;
};

// The tasks of one parallel region, pass by pass.
struct Schedule {
  const Mixture& op;
  std::vector<Pass> passes = {};
  int tasks = 0;

  // Cuts an expert's assignments into passes of even size.
  void add(Linear product, const Expert& expert, int first, int count, int tasks_per_pass) {
    const Rows out = product.out;
    const int number = ceil_div(count, op.pass_tokens(product.matrix));
    for (int pass = 0; pass < number; ++pass) {
      const int start = first + int64_t(count) * pass / number;
      const int end = first + int64_t(count) * (pass + 1) / number;
      product.out = out.from_row(start);
      passes.push_back({product, &expert, start, end - start, tasks});
      tasks += tasks_per_pass;
    }
  }

  const Pass& pass_of(int task) const {
    return *(std::ranges::upper_bound(passes, task, {}, &Pass::first_task) - 1);
  }
};

// One call of the operation.
class MixtureRun {
 public:
  MixtureRun(const Mixture& op, Device& device, const Routing& routing)
      : op_(op), device_(device), routing_(routing), slots_(routing.experts.width) {}

  void run() {
    sort_by_expert();
    if (token_at_.empty()) return;
    reserve_memory();
    if (op_.quantizer) quantize_inputs();
    run_first_products();
    run_second_products();
  }

 private:
  // A worker keeps the inputs of its latest pass, since most of its next tasks have the same.
  struct alignas(64) Worker {
    const Pass* pass = nullptr;
    uint8_t* prepared;
    float* spare;
  };

  // A pass's tokens in groups of even size.
  struct Groups {
    explicit Groups(const Pass& pass)
        : count(ceil_div(pass.count, pass.product.matrix.kernels.group_tokens)) {
      for (int group = 0; group <= count; ++group) starts[group] = pass.count * group / count;
    }
    int count;
    int starts[kMaxPassTokens + 1];
  };

  // A counting sort.
  void sort_by_expert() {
    const int experts = static_cast<int>(op_.experts.size());
    expert_starts_.assign(experts + 1, 0);
    for_each_assignment([&](int, int, int expert) { ++expert_starts_[expert + 1]; });
    for (int expert = 0; expert < experts; ++expert) {
      expert_starts_[expert + 1] += expert_starts_[expert];
    }
    std::vector<int> next(expert_starts_);
    token_at_.resize(expert_starts_.back());
    place_of_.resize(routing_.tokens * slots_);
    if (op_.weighs_inputs) weight_at_.resize(token_at_.size());
    for_each_assignment([&](int token, int slot, int expert) {
      const int place = next[expert]++;
      token_at_[place] = token;
      place_of_[token * slots_ + slot] = place;
      if (op_.weighs_inputs) weight_at_[place] = routing_.weights[token][slot];
    });
  }

  template <class Body>
  void for_each_assignment(Body body) const {
    for (int token = 0; token < routing_.tokens; ++token) {
      for (int slot = 0; slot < slots_; ++slot) {
        if (const int expert = routing_.experts[token][slot]; expert >= 0)
          body(token, slot, expert);
      }
    }
  }

  // Calls body(expert, its first assignment, their number) for each expert that has any.
  template <class Body>
  void for_each_chosen_expert(Body body) const {
    for (size_t index = 0; index < op_.experts.size(); ++index) {
      const int first = expert_starts_[index], count = expert_starts_[index + 1] - first;
      if (count > 0) body(op_.experts[index], first, count);
    }
  }

  // backends/cpu/footprint.py counts this memory.
  void reserve_memory() {
    const auto lines = [](size_t bytes) { return (bytes + 63) / 64 * 64; };
    const int assignments = static_cast<int>(token_at_.size());
    const size_t quantized = op_.quantizer ? routing_.tokens * op_.quantizer->token_bytes() : 0;
    const size_t hidden = sizeof(float) * assignments * op_.hidden_width;
    const size_t results = sizeof(float) * assignments * op_.out.width;
    size_t most = 0;  // assignments of one expert
    for_each_chosen_expert([&](const Expert&, int, size_t count) { most = std::max(most, count); });
    const size_t prepared = std::min(op_.pass_bytes, most * op_.token_bytes);
    const size_t spare = sizeof(float) * std::min(op_.spare_floats, (most + 1) * op_.columns);
    const size_t own = lines(prepared) + lines(spare);
    workers_.resize(device_.workers_for(own));
    uint8_t* next = device_.scratch.reserve<uint8_t>(lines(quantized) + lines(hidden) +
                                                     lines(results) + workers_.size() * own);
    const auto take = [&](size_t bytes) { return std::exchange(next, next + lines(bytes)); };
    const auto take_floats = [&](size_t bytes) { return reinterpret_cast<float*>(take(bytes)); };
    quantized_ = take(quantized);
    hidden_ = {take_floats(hidden), op_.hidden_width, assignments, op_.hidden_width};
    results_ = {take_floats(results), op_.out.width, assignments, op_.out.width};
    for (Worker& worker : workers_) {
      worker.prepared = take(prepared);
      worker.spare = take_floats(spare);
    }
  }

  uint8_t* quantized_input(int token) const {
    return quantized_ + token * op_.quantizer->token_bytes();
  }

  void quantize_inputs() {
    device_.pool.for_rows(routing_.tokens, [&](int token) {
      op_.quantizer->kernels.prepare(op_.x[token], 0, 1, op_.x.width, quantized_input(token));
    });
  }

  // Integer kernels read a group as [block][token], and quantize each token's block alone.
  void gather_quantized(int first, int count, uint8_t* prepared) const {
    const size_t block_bytes = op_.quantizer->kernels.prepared_block_bytes;
    const int blocks = op_.quantizer->blocks();
    for (int index = 0; index < count; ++index) {
      const uint8_t* input = quantized_input(token_at_[first + index]);
      for (size_t block = 0; block < size_t(blocks); ++block) {
        std::memcpy(prepared + (block * count + index) * block_bytes, input + block * block_bytes,
                    block_bytes);
      }
    }
  }

  // Prepares a group of assignments from floats. input_at(place, room) gives the inputs of one, and
  // may compute them in `room`.
  template <class InputAt>
  static void prepare_group(const Linear& product, int first, int count, float* spare,
                            uint8_t* prepared, InputAt input_at) {
    const int columns = product.matrix.layout.columns;
    for (int index = 0; index < count; ++index) {
      const float* input = input_at(first + index, spare + size_t(count) * columns);
      float* gathered = spare + size_t(index) * columns;
      if (product.order.empty()) {
        std::copy_n(input, columns, gathered);
      } else {
        std::ranges::transform(product.order, gathered, [&](int i) { return input[i]; });
      }
    }
    product.matrix.kernels.prepare(spare, columns, count, columns, prepared);
  }

  // Multiplies a pass with some panels. prepare(first, count, prepared) lays out one of its groups.
  template <class Prepare>
  void multiply(const Pass& pass, int first_panel, int end_panel, Worker& worker, Prepare prepare) {
    const Groups groups(pass);
    const size_t token_bytes = pass.product.matrix.token_bytes();
    if (std::exchange(worker.pass, &pass) != &pass) {
      for (int group = 0; group < groups.count; ++group) {
        const int start = groups.starts[group];
        prepare(pass.first + start, groups.starts[group + 1] - start,
                worker.prepared + start * token_bytes);
      }
    }
    for (int panel = first_panel; panel < end_panel; ++panel) {
      pass.product.run_panel(device_.kernels, panel,
                             {groups.starts, groups.count, worker.prepared, token_bytes});
    }
  }

  // A task is one panel of one pass.
  void run_first_products() {
    for_each_chosen_expert([&](const Expert& expert, int first, int count) {
      const bool gated = op_.fuses_gate(expert);
      const Activation function = gated || !op_.gated ? op_.activation : Activation::identity;
      for (const auto& [matrix, first_row, order] : expert.first->parts) {
        const Rows out = hidden_.columns(first_row, gated ? matrix.rows / 2 : matrix.rows);
        const float* bias = expert.first_bias ? expert.first_bias + first_row : nullptr;
        first_products_.add({{}, matrix, order, bias, function, gated, {}, out}, expert, first,
                            count, matrix.panels());
      }
    });
    device_.pool.run(first_products_.tasks, workers_.size(), [&](int task, int worker_index) {
      Worker& worker = workers_[worker_index];
      const Pass& pass = first_products_.pass_of(task);
      const Linear& product = pass.product;
      const int panel = task - pass.first_task;
      multiply(pass, panel, panel + 1, worker, [&](int first, int count, uint8_t* prepared) {
        if (op_.quantizer && &product.matrix.kernels == &op_.quantizer->kernels &&
            product.order.empty()) {
          return gather_quantized(first, count, prepared);
        }
        prepare_group(product, first, count, worker.spare, prepared,
                      [&](int place, float*) { return op_.x[token_at_[place]]; });
      });
    });
  }

  const float* hidden_input(const Expert& expert, int place, float* room) const {
    if (!op_.gated || op_.fuses_gate(expert)) return hidden_[place];
    const int width = expert.second->columns;
    const float *gates = hidden_[place], *up = gates + width;
    if (op_.clamped_gate) {
      ClampedGate how = *op_.clamped_gate;
      // The first product is linear, so a weight on its input may be applied to its result.
      if (op_.weighs_inputs) how.factor = weight_at_[place];
      device_.kernels.clamped_gate(how, gates, up, width, room);
    } else {
      device_.kernels.gate(op_.activation, gates, up, width, room);
    }
    return room;
  }

  // A task is one slab of consecutive panels of one pass. Wide slabs make the counting and the sums
  // cheaper, and narrow ones balance the threads.
  int choose_slab_panels(int panels) const {
    constexpr int kTasksPerThread = 64, kMostSlabPanels = 16;
    int64_t all_panels = 0;
    for_each_chosen_expert([&](const Expert&, int, int count) {
      all_panels += int64_t(panels) * ceil_div(count, kMaxPassTokens);
    });
    return std::clamp<int64_t>(all_panels / (kTasksPerThread * device_.pool.size()), 1,
                               kMostSlabPanels);
  }

  void run_second_products() {
    const int panels = ceil_div(op_.out.width, kPanelRows);
    const int slab_panels = choose_slab_panels(panels);
    const int slabs = ceil_div(panels, slab_panels);
    for_each_chosen_expert([&](const Expert& expert, int first, int count) {
      const MatrixPart& part = expert.second->parts[0];
      second_products_.add({{},
                            part.packed,
                            part.order,
                            expert.second_bias,
                            Activation::identity,
                            false,
                            {},
                            results_},
                           expert, first, count, slabs);
    });
    std::vector<std::atomic<int>> finished_slots(size_t(routing_.tokens) * slabs);

    device_.pool.run(second_products_.tasks, workers_.size(), [&](int task, int worker_index) {
      Worker& worker = workers_[worker_index];
      const Pass& pass = second_products_.pass_of(task);
      const int slab = task - pass.first_task;
      const int first_panel = slab * slab_panels;
      const int end_panel = std::min(panels, first_panel + slab_panels);
      multiply(pass, first_panel, end_panel, worker, [&](int first, int count, uint8_t* prepared) {
        prepare_group(
            pass.product, first, count, worker.spare, prepared,
            [&](int place, float* room) { return hidden_input(*pass.expert, place, room); });
      });
      for (int token : std::span(token_at_).subspan(pass.first, pass.count)) {
        std::atomic<int>& finished = finished_slots[size_t(token) * slabs + slab];
        if (finished.fetch_add(1, std::memory_order_acq_rel) + 1 < slots_) continue;
        // A panel has one tile in each half of the columns.
        add_up(token, first_panel, end_panel);
        add_up(token, panels + first_panel, panels + end_panel);
      }
    });
  }

  void add_up(int token, int first_tile, int end_tile) const {
    const int column = first_tile * kTileRows;
    const int count = std::min(end_tile * kTileRows, op_.out.width) - column;
    if (count <= 0) return;
    float* sum = op_.out[token] + column;
    if (op_.base.data) {
      std::copy_n(op_.base[token] + column, count, sum);
    } else {
      std::fill_n(sum, count, 0.0f);
    }
    const bool weighs_results = routing_.weights.data && !op_.weighs_inputs;
    for (int slot = 0; slot < slots_; ++slot) {
      const float weight = weighs_results ? routing_.weights[token][slot] : 1;
      const float* result = results_[place_of_[token * slots_ + slot]] + column;
      device_.kernels.add_product(result, &weight, true, count, sum);
    }
  }

  const Mixture& op_;
  Device& device_;
  const Routing& routing_;
  const int slots_;
  std::vector<Worker> workers_;

  // A "place" is an assignment's index in sorted order.
  std::vector<int> expert_starts_;  // each expert's first place, then the number of places
  std::vector<int> token_at_;       // [place]
  std::vector<int> place_of_;       // [token][slot]
  std::vector<float> weight_at_;    // [place], if the weights apply to the inputs
  Schedule first_products_{op_};
  Schedule second_products_{op_};

  uint8_t* quantized_ = nullptr;  // [token][block]
  Rows hidden_;                   // [place], from the first product
  Rows results_;                  // [place], from the second
};

// A member's part of the biases of a stack, or null if there are none.
const float* bias_of(Vector biases, const Stack& stack, size_t member) {
  if (biases.empty()) return nullptr;
  const size_t rows = stack[member].rows;
  require(biases.size() == stack.size() * rows, "each row of each expert needs a bias");
  return &biases[member * rows];
}

Mixture read_mixture(InstructionReader& in) {
  Mixture op{
      in.value("x"), {}, in.value("out"), in.fields.flag("gated"), in.activation("function"), {}};
  op.thread_bytes = in.device.scratch_per_thread();
  const Vector gate_up_bias = in.optional_vector("gate_up_bias");
  const Vector down_bias = in.optional_vector("down_bias");
  const bool has_limit = in.fields.has("limit");
  const float limit = has_limit ? in.fields.number("limit") : INFINITY;
  const float up_offset = in.fields.number("up_offset");
  op.weighs_inputs = in.fields.flag("weighs_inputs");
  const bool changes_gate = has_limit || up_offset != 0 || op.weighs_inputs;
  require(op.gated || !changes_gate, "a limit, an offset or weighted inputs need a gate");
  require(!op.weighs_inputs || gate_up_bias.empty(), "weighted inputs take no bias");
  if (changes_gate || !gate_up_bias.empty()) op.clamped_gate = {op.activation, limit, up_offset};

  const Stack &gate_up = in.stack("gate_up"), &down = in.stack("down");
  require(gate_up.size() == down.size(), "the two stacks must have the same number of experts");
  for (size_t index = 0; index < down.size(); ++index) {
    op.add({&gate_up[index], &down[index], bias_of(gate_up_bias, gate_up, index),
            bias_of(down_bias, down, index)});
  }
  return op;
}

Instruction load_moe(InstructionReader& in) {
  const Mixture op = read_mixture(in);
  const IntegerRows ids = in.integer_value("expert_ids");
  const Rows weights = in.value("expert_weights", ids.width);
  require(int64_t(ids.capacity) * ids.width <= kLargestSide, "a batch may choose too many experts");
  ExpertPager* pager = in.weights.blocks().pager;
  const int layer = pager ? pager->add_layer(in.stack("gate_up"), in.stack("down")) : 0;

  return [=, rows = in.rows, &device = in.device](const Batch& batch) {
    const int tokens = batch.count(rows);
    for (int token = 0; token < tokens; ++token) {
      for (int id : std::span(ids[token], ids.width))
        require_index(id, 0, op.experts.size(), "expert");
    }
    if (pager) pager->fetch(layer, ids, tokens);
    MixtureRun(op, device, {tokens, ids, weights}).run();
  };
}

Instruction load_lora(InstructionReader& in) {
  const Rows out = in.value("out");
  Mixture op{in.value("x"), in.value("base", out.width), out, false, Activation::identity, {}};
  op.thread_bytes = in.device.scratch_per_thread();
  // An adapter that leaves this weight alone has -1 in both.
  const std::vector<int32_t> down = in.fields.integers("down", -1),
                             up = in.fields.integers("up", -1);
  require(down.size() == up.size(), "each adapter needs two matrices");
  for (size_t adapter = 0; adapter < down.size(); ++adapter) {
    if (down[adapter] < 0) {
      op.experts.emplace_back();
    } else {
      op.add({&in.weights.matrix(down[adapter]), &in.weights.matrix(up[adapter])});
    }
  }

  return [op, rows = in.rows, &device = in.device](const Batch& batch) {
    const int tokens = batch.count(rows);
    std::vector<int32_t> adapters(tokens, -1);
    for (int row = 0; row < tokens && !batch.adapters.empty(); ++row) {
      const int adapter = batch.adapters[rows == RowSet::tokens ? row : batch.out_rows[row]];
      if (size_t(adapter) < op.experts.size() && op.experts[adapter].first) adapters[row] = adapter;
    }
    if (std::ranges::count(adapters, -1) > 0) {
      device.pool.for_rows(tokens, [&](int row) {
        if (adapters[row] < 0) std::copy_n(op.base[row], op.out.width, op.out[row]);
      });
    }
    MixtureRun(op, device, {tokens, {adapters.data(), 1, tokens, 1}, {}}).run();
  };
}

}  // namespace

const Operations kExpertOperations = {{"moe", load_moe}, {"lora", load_lora}};

}  // namespace tokenmill
