// The product with a block-diagonal matrix. ir/ops/grouped_linear.py describes it.
#include <algorithm>

#include "ops/linear.h"
#include "ops/operations.h"

namespace tokenmill {
namespace {

// With fewer tasks than this for each thread, a group's rows are shared out too.
constexpr int kTasksPerThread = 4;

// One group's product for one pass of tokens, or a slice of that product's rows.
struct Task {
  int group;
  int token;
  int tokens;
  int first_row;  // of the whole matrix
  int end_row;
};

// A group's inputs are few, so each task prepares its own, and one parallel region is enough.
// backends/cpu/footprint.py counts that memory.
struct GroupedLinear {
  const Matrix& matrix;
  int groups;
  int passed;
  Rows x;
  Rows out;

  int outputs() const { return matrix.rows / groups; }
  const float* input(int group, int token) const {
    return x[token] + group * (matrix.columns + passed);
  }
  float* output(int group, int token) const { return out[token] + group * (outputs() + passed); }

  void run(Device& device, int tokens) const;
  // `memory` has room for the task's tokens as floats, and then as prepared inputs.
  void multiply(const MatrixPart& part, const Task& task, uint8_t* memory) const;
};

size_t float_bytes(const Matrix& matrix, int tokens) {
  return size_t(tokens) * ceil_div(matrix.columns, kBlockColumns) * kBlockColumns * sizeof(float);
}

void GroupedLinear::multiply(const MatrixPart& part, const Task& task, uint8_t* memory) const {
  const PackedMatrix& packed = part.packed;
  const int first = std::max(0, task.first_row - part.first_row);
  const int end = std::min(packed.rows, task.end_row - part.first_row);
  if (first >= end) return;

  const float* inputs = input(task.group, task.token);
  ptrdiff_t stride = x.stride;
  if (!part.order.empty()) {
    float* ordered = reinterpret_cast<float*>(memory);
    for (int t = 0; t < task.tokens; ++t) {
      std::ranges::transform(part.order, ordered + size_t(t) * matrix.columns,
                             [&](int i) { return inputs[t * stride + i]; });
    }
    inputs = ordered;
    stride = matrix.columns;
  }

  uint8_t* prepared = memory + float_bytes(matrix, task.tokens);
  const int count = ceil_div(task.tokens, packed.kernels.group_tokens);
  int starts[kMaxPassTokens + 1];
  for (int i = 0; i <= count; ++i) starts[i] = task.tokens * i / count;
  for (int i = 0; i < count; ++i) {
    packed.kernels.prepare(inputs + starts[i] * stride, stride, starts[i + 1] - starts[i],
                           matrix.columns, prepared + starts[i] * packed.token_bytes());
  }

  // A tile at either end may hold rows of another group, whose products are dropped.
  const int first_column = part.first_row - task.group * outputs();
  for (int tile = first / kTileRows; tile * kTileRows < end; tile += 2) {
    alignas(64) float products[kMaxPassTokens * kPanelRows];
    const int next = std::min(tile + 1, (end - 1) / kTileRows);
    packed.kernels.multiply(packed.layout, packed.tile(tile), packed.tile(next),
                            {starts, count, prepared, packed.token_bytes()}, products);
    const int top = tile * kTileRows;
    const int from = std::max(first, top), to = std::min(end, top + kPanelRows);
    for (int t = 0; t < task.tokens; ++t) {
      std::copy_n(products + t * kPanelRows + (from - top), to - from,
                  output(task.group, task.token + t) + (first_column + from));
    }
  }
}

void GroupedLinear::run(Device& device, int tokens) const {
  if (tokens == 0) return;
  size_t token_bytes = 0;
  for (const MatrixPart& part : matrix.parts) {
    token_bytes = std::max(token_bytes, part.packed.token_bytes());
  }
  const size_t fitting = device.scratch_per_thread() / (float_bytes(matrix, 1) + token_bytes);
  const int most_tokens = std::clamp<size_t>(fitting, 1, std::min(tokens, kMaxPassTokens));
  const size_t worker_bytes =
      (float_bytes(matrix, most_tokens) + most_tokens * token_bytes + 63) & -64;
  const int workers = device.workers_for(worker_bytes);
  uint8_t* memory = device.scratch.reserve<uint8_t>(workers * worker_bytes);

  const int passes = ceil_div(tokens, most_tokens);
  const int panels = ceil_div(outputs(), kPanelRows);
  const int slices = std::min(panels, ceil_div(kTasksPerThread * workers, groups * passes));
  device.pool.run(groups * passes * slices, workers, [&](int index, int worker) {
    const int slice = index % slices, pass = index / slices % passes;
    const int group = index / slices / passes;
    const auto token_of = [&](int own) { return int(int64_t(tokens) * own / passes); };
    const auto row_of = [&](int own) {
      const int panel = int(int64_t(panels) * own / slices);
      return group * outputs() + std::min(outputs(), panel * kPanelRows);
    };
    const Task task{group, token_of(pass), token_of(pass + 1) - token_of(pass), row_of(slice),
                    row_of(slice + 1)};
    for (const MatrixPart& part : matrix.parts)
      multiply(part, task, memory + worker * worker_bytes);
    if (slice > 0) return;
    for (int token = task.token; token < task.token + task.tokens; ++token) {
      std::copy_n(input(group, token) + matrix.columns, passed, output(group, token) + outputs());
    }
  });
}

}  // namespace

Instruction load_grouped_linear(InstructionReader& in) {
  const Matrix& matrix = in.matrix("weight");
  const int groups = in.fields.integer("groups", 1, kLargestHead);
  const int passed = in.fields.integer("passed", 0, kLargestHead);
  const int64_t width = int64_t(groups) * (matrix.columns + passed);
  require(matrix.rows % groups == 0 && width <= kLargestSide, "a ", matrix.rows, " x ",
          matrix.columns, " matrix does not make ", groups, " groups");
  const GroupedLinear op{matrix, groups, passed, in.value("x", int(width)),
                         in.value("out", matrix.rows + groups * passed)};
  return [op, rows = in.rows, &device = in.device](const Batch& batch) {
    op.run(device, batch.count(rows));
  };
}

}  // namespace tokenmill
