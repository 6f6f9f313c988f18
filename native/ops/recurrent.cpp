// The operations with recurrent state: short convolutions and linear attention. The state's last
// axis is padded to a multiple of kHeadPadding.
#include <algorithm>
#include <numeric>

#include "ops/operations.h"
#include "ops/sequence_state.h"

namespace tokenmill {
namespace {

// A causal depthwise convolution. Its state is the last `kept()` rows of x, oldest first.
struct Convolution {
  Rows x;
  Rows out;
  int taps;
  int dilation;
  std::vector<float> weights;  // [tap][column]
  std::vector<float> bias;
  StateLayer layer;

  int kept() const { return (taps - 1) * dilation; }
  size_t state_floats() const { return size_t(kept()) * padded(x.width); }

  // Columns are independent, so a task takes some of them through all of a sequence's tokens, with
  // its weights in the first-level cache.
  void run(Device& device, const Batch& batch) const {
    constexpr int kFewestColumns = 128, kMostColumns = 1024;
    const int share = padded(ceil_div(x.width, device.pool.size()));
    const int columns = std::clamp(share, kFewestColumns, kMostColumns);
    const int slices = ceil_div(x.width, columns);
    device.pool.run(batch.sequences() * slices, [&](int task, int) {
      const int column = task % slices * columns;
      run_slice(device.kernels, batch, task / slices, column, std::min(columns, x.width - column));
    });
  }

  void run_slice(const Kernels& kernels, const Batch& batch, int sequence, int column,
                 int count) const {
    const int kept = this->kept();
    const ptrdiff_t stride = padded(x.width);
    const auto state_row = [&](int place) {
      return SequenceState{layer, batch, sequence, size_t(place * stride + column), size_t(count)};
    };
    // A write may replace the page that the batch reads, so the past moves to the final one first.
    for (int place = 0; place < kept; ++place) {
      const SequenceState own = state_row(place);
      own.copy(own.initial(), own.final());
    }
    const int first = batch.row_starts[sequence], end = batch.row_starts[sequence + 1];
    float* const past = state_row(0).final();
    const auto input = [&](int row) {
      return row >= first ? x[row] + column : past + (kept + row - first) * stride;
    };

    for (int row = first; row < end; ++row) {
      float* sum = out[row] + column;
      for (int tap = 0; tap < taps; tap += kTapsAtOnce) {
        const float* rows[kTapsAtOnce];
        const int now = std::min(kTapsAtOnce, taps - tap);
        for (int i = 0; i < now; ++i) rows[i] = input(row - kept + (tap + i) * dilation);
        kernels.add_taps(tap == 0 ? &bias[column] : sum, rows,
                         {&weights[size_t(tap) * x.width + column], x.width}, now, count, sum);
      }
    }

    const auto save_after = [&](int row, float* target) {
      for (int place = 0; place < kept; ++place) {
        std::copy_n(input(row + 1 - kept + place), count, target + place * stride);
      }
    };
    for (const StateWrite& write : batch.writes_after(first, end)) {
      if (write.group == layer.group) save_after(write.row, state_row(0).in_page(write.page));
    }
    save_after(end - 1, past);
  }
};

Instruction load_convolve(InstructionReader& in) {
  in.require_rows(RowSet::tokens);
  Convolution op{};
  op.x = in.value("x");
  op.out = in.value("out", op.x.width);
  const size_t width = op.x.width;
  const Vector by_column = in.optional_vector("weight");
  op.taps = in.fields.integer("taps", 2, by_column.empty() ? 2 : kLargestSide);
  require(by_column.empty() || by_column.size() == op.taps * width, by_column.size(),
          " weights are not ", op.taps, " taps of ", width, " columns");
  op.dilation = in.fields.integer("dilation", 1, kLargestSide / op.taps);
  const Vector bias = in.optional_vector("bias");
  require(bias.empty() || bias.size() == width, "the bias does not fit the columns");
  op.bias.assign(bias.begin(), bias.end());
  op.bias.resize(width);
  op.layer = in.recurrent_state(op.state_floats());

  op.weights.resize(op.taps * width);
  // Without a weight it is a token shift: the older of the two rows passes unchanged.
  if (by_column.empty()) std::fill_n(op.weights.begin(), width, 1.0f);
  for (size_t index = 0; index < by_column.size(); ++index) {
    op.weights[index % op.taps * width + index / op.taps] = by_column[index];
  }
  return [op, &device = in.device](const Batch& batch) { op.run(device, batch); };
}

// A linear attention by one of the rules in ir/ops/recurrence.py. Its state is [head][key][value].
struct Recurrence {
  RecurrentRule rule;
  int key_size;
  int value_size;
  Rows queries;
  Rows keys;
  Rows values;
  Rows decay;
  Rows strength;
  Rows removal;
  Vector bonus;
  Rows out;
  StateLayer layer;

  int heads() const { return values.width / value_size; }
  int key_heads() const { return keys.width / key_size; }
  size_t head_floats() const { return size_t(key_size) * padded(value_size); }
  bool gates_keys() const { return rule == RecurrentRule::rwkv6 || rule == RecurrentRule::rwkv7; }

  void run(const Kernels& kernels, const Batch& batch, int sequence, int head) const {
    const int key = head / (heads() / key_heads()) * key_size, value = head * value_size;
    const int gate = gates_keys() ? key : head;
    const size_t floats = head_floats();
    const auto advance = [&](int first, int end, const float* before, float* after) {
      // The kernel reads a run's queries and keys for each slice of the state, so they must stay
      // in the cache.
      constexpr int kRunTokens = 32;
      for (int row = first; row < end; row += kRunTokens) {
        const auto from = [row](const Rows& rows, int column) {
          return Strided<const float>{rows.data ? rows[row] + column : nullptr, rows.stride};
        };
        kernels.recur({
            .rule = rule,
            .tokens = std::min(kRunTokens, end - row),
            .key_size = key_size,
            .value_size = value_size,
            .dim = padded(value_size),
            .queries = from(queries, key),
            .keys = from(keys, key),
            .values = from(values, value),
            .decay = from(decay, gate),
            .strength = from(strength, gate),
            .removal = from(removal, key),
            .bonus = bonus.empty() ? nullptr : &bonus[gate],
            .initial_state = row == first ? before : after,
            .final_state = after,
            .out = {out[row] + value, out.stride},
        });
      }
    };
    SequenceState{layer, batch, sequence, head * floats, floats}.for_runs(advance);
  }
};

Instruction load_recurrence(InstructionReader& in) {
  in.require_rows(RowSet::tokens);
  Recurrence op{};
  op.key_size = in.fields.integer("key_size", 1, kLargestHead);
  op.value_size = in.fields.integer("value_size", 1, kLargestHead);
  op.keys = in.value("keys");
  op.values = in.value("values");
  op.queries = in.value("queries", op.keys.width);
  op.out = in.value("out", op.values.width);
  require(op.keys.width % op.key_size == 0 && op.values.width % op.value_size == 0 &&
              op.heads() % op.key_heads() == 0 && op.heads() <= kLargestHead,
          "the heads of keys and values do not fit each other");
  using enum RecurrentRule;
  op.rule = in.fields.choice<RecurrentRule>("rule", {"rwkv6", "rwkv7", "delta", "mamba2"});
  const int gates = op.gates_keys() ? op.keys.width : op.heads();
  op.decay = in.value("decay", gates);
  if (op.rule != rwkv6) op.strength = in.value("strength", gates);
  if (op.rule == rwkv7) op.removal = in.value("removal", gates);
  if (op.rule == rwkv6 || op.rule == mamba2) {
    op.bonus = in.vector("bonus");
    require(op.bonus.size() == size_t(gates), "the bonus does not fit the heads");
  }
  op.layer = in.recurrent_state(op.heads() * op.head_floats());

  return [op, &device = in.device](const Batch& batch) {
    const int heads = op.heads();
    device.pool.run(batch.sequences() * heads, [&](int task, int) {
      op.run(device.kernels, batch, task / heads, task % heads);
    });
  };
}

// The sum of each group of neighbouring columns, as RWKV-7 takes over each head.
Instruction load_sum_groups(InstructionReader& in) {
  const Rows x = in.value("x"), out = in.value("out");
  require(x.width % out.width == 0, out.width, " groups do not divide ", x.width, " columns");
  const int size = x.width / out.width;
  return in.for_each_row([=](const Kernels&, const Batch&, int row) {
    for (int group = 0; group < out.width; ++group) {
      const float* first = x[row] + group * size;
      out[row][group] = std::accumulate(first, first + size, 0.0f);
    }
  });
}

}  // namespace

const Operations kRecurrentOperations = {
    {"convolve", load_convolve}, {"recurrence", load_recurrence}, {"sum_groups", load_sum_groups}};

}  // namespace tokenmill
