// Several residual streams, and the hashed n-gram embeddings that are added to them.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/operations.h"
#include "ops/sequence_state.h"
#include "ops/tables.h"

namespace tokenmill {
namespace {

// Of Sinkhorn's, where models take 20. A damaged count would make a step run for hours.
constexpr int kMostIterations = 4096;

Instruction load_mix_streams(InstructionReader& in) {
  const Rows x = in.value("x"), out = in.value("out");
  const int size = in.fields.integer("size", 1);
  const int inputs = x.width / size, outputs = out.width / size;
  require(x.width % size == 0 && out.width % size == 0 && std::max(inputs, outputs) <= kLargestHead,
          "the columns are not streams of ", size);
  const Rows weights = in.optional_value("weights", inputs * outputs);
  return in.for_each_row([=](const Kernels& kernels, const Batch&, int row) {
    std::fill_n(out[row], out.width, 0.0f);
    for (int input = 0; input < inputs; ++input) {
      for (int output = 0; output < outputs; ++output) {
        const float weight = weights.data ? weights[row][input * outputs + output] : 1;
        kernels.add_product(x[row] + input * size, &weight, true, size, out[row] + output * size);
      }
    }
  });
}

// Divides each row or each column of a square matrix by its sum plus `epsilon`. A line starts at a
// multiple of `across`, and its values are `along` apart.
void normalize_lines(float* matrix, int size, int across, int along, float epsilon) {
  for (int line = 0; line < size; ++line) {
    float* values = matrix + line * across;
    float sum = 0;
    for (int i = 0; i < size; ++i) sum += values[i * along];
    for (int i = 0; i < size; ++i) values[i * along] /= sum + epsilon;
  }
}

void sinkhorn(const Kernels& kernels, float* matrix, int size, int iterations, float epsilon) {
  for (float* row = matrix; row < matrix + size * size; row += size) {
    const double total = kernels.exponentiate(row, size, kernels.peak(row, size), 1, row);
    for (int i = 0; i < size; ++i) row[i] = row[i] / float(total) + epsilon;
  }
  for (int iteration = 0; iteration < iterations; ++iteration) {
    if (iteration > 0) normalize_lines(matrix, size, size, 1, epsilon);
    normalize_lines(matrix, size, 1, size, epsilon);
  }
}

Instruction load_stream_weights(InstructionReader& in) {
  const int streams = in.fields.integer("streams", 1, kLargestHead);
  const Vector scales = in.vector("scales"), bias = in.vector("bias");
  const bool only_reads = scales.size() == 1;
  const int width = only_reads ? streams : streams * (streams + 2);
  require((only_reads || scales.size() == 3) && bias.size() == size_t(width),
          "each part needs a scale, and each logit a bias");
  const Rows logits = in.value("logits", width), out = in.value("out", width);
  const float epsilon = in.fields.number("epsilon");
  const int iterations = in.fields.integer("iterations", 1, kMostIterations);
  return in.for_each_row([=](const Kernels& kernels, const Batch&, int row) {
    float* reads = out[row];
    for (int i = 0; i < width; ++i) {
      reads[i] = logits[row][i] * scales[std::min(i / streams, 2)] + bias[i];
    }
    kernels.activate(Activation::sigmoid, reads, streams, 1, 1, reads);
    kernels.combine(Combination::add, reads, &epsilon, true, streams, reads);
    if (only_reads) return;
    float* writes = reads + streams;
    kernels.activate(Activation::sigmoid, writes, streams, 1, 2, writes);
    sinkhorn(kernels, writes + streams, streams, iterations, epsilon);
  });
}

Instruction load_stream_gate(InstructionReader& in) {
  const Rows out = in.value("out"), keys = in.value("keys");
  const Rows queries = in.value("queries", keys.width);
  require(keys.width % out.width == 0, keys.width, " columns are not ", out.width, " streams");
  const int size = keys.width / out.width;
  const float smallest = in.fields.number("smallest_score");
  return in.for_each_row([=](const Kernels& kernels, const Batch&, int row) {
    for (int stream = 0; stream < out.width; ++stream) {
      const float* key = keys[row] + stream * size;
      const double product = std::inner_product(key, key + size, queries[row] + stream * size, 0.0);
      const float score = float(product / std::sqrt(size));
      const float root = std::sqrt(std::max(std::abs(score), smallest));
      out[row][stream] = score == 0 ? 0 : std::copysign(root, score);
    }
    kernels.activate(Activation::sigmoid, out[row], out.width, 1, 1, out[row]);
  });
}

// Its state is the earlier tokens, the latest first, each less the separator.
struct NGramEmbed {
  std::vector<const PackedMatrix*> tables;
  std::vector<int64_t> first_rows;  // of each table, then the end of the last
  std::vector<int64_t> multipliers;
  std::vector<int32_t> starts;
  std::vector<int32_t> sizes;
  int separator;
  Rows out;
  StateLayer layer;

  int orders() const { return static_cast<int>(multipliers.size()) - 1; }
  int heads() const { return static_cast<int>(sizes.size()); }

  void step(int token, float* earlier, float* result) const {
    uint64_t hash = uint64_t(token) * multipliers[0];
    for (int order = 0, head = 0; order < orders(); ++order) {
      hash ^= uint64_t(std::llround(earlier[order] + separator)) * multipliers[order + 1];
      for (; head < (order + 1) * (heads() / orders()); ++head) {
        const int64_t row = starts[head] + hash % sizes[head];
        const size_t table = std::ranges::upper_bound(first_rows, row) - first_rows.begin() - 1;
        read_table_row(*tables[table], int(row - first_rows[table]),
                       result + head * (out.width / heads()));
      }
    }
    std::shift_right(earlier, earlier + orders(), 1);
    earlier[0] = float(token) - separator;
    if (token == separator) std::fill_n(earlier, orders(), 0.0f);
  }
};

Instruction load_ngram_embed(InstructionReader& in) {
  in.require_rows(RowSet::tokens);
  NGramEmbed op{};
  op.out = in.value("out");
  op.multipliers = in.fields.wide_integers("multipliers");
  op.starts = in.fields.integers("starts");
  op.sizes = in.fields.integers("sizes", 1);
  op.separator = in.fields.integer("separator");
  require(op.orders() > 0 && op.heads() > 0 && op.heads() % op.orders() == 0 &&
              op.starts.size() == op.sizes.size() && op.out.width % op.heads() == 0,
          "the heads do not fit the n-grams and the result");
  op.first_rows = {0};
  for (int table : in.fields.integers("tables")) {
    op.tables.push_back(&as_table(in.weights.matrix(table), op.out.width / op.heads()));
    op.first_rows.push_back(op.first_rows.back() + op.tables.back()->rows);
  }
  for (int head = 0; head < op.heads(); ++head) {
    require(op.starts[head] + op.sizes[head] <= op.first_rows.back(), "the rows of head ", head,
            " end beyond the tables");
  }
  op.layer = in.recurrent_state(padded(op.orders()));
  return [op, &device = in.device](const Batch& batch) {
    device.pool.run(batch.sequences(), [&](int sequence, int) {
      scan_rows(op.layer, batch, sequence, 0, op.orders(),
                [&](int row, float* state) { op.step(batch.tokens[row], state, op.out[row]); });
    });
  };
}

}  // namespace

const Operations kStreamOperations = {{"mix_streams", load_mix_streams},
                                      {"stream_weights", load_stream_weights},
                                      {"stream_gate", load_stream_gate},
                                      {"ngram_embed", load_ngram_embed}};

}  // namespace tokenmill
