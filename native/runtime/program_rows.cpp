// The instructions that need neither a matrix product nor state.
#include <algorithm>
#include <cmath>

#include "runtime/program.h"
#include "runtime/require.h"

namespace tokenmill {

void Program::embed(std::optional<PackedMatrix> table, EmbedIndex index, int offset, Rows out) {
  use(RowSet::tokens, out, table ? table->layout.columns : out.width);
  require(offset >= 0 && (table ? offset < table->rows : index == EmbedIndex::tokens),
          "the table has no row ", offset);
  int& limit = limits_.indices[static_cast<int>(index)];
  limit = std::min(limit, table ? table->rows - offset : 0);
  if (index == EmbedIndex::tokens) {
    // Tables of different widths leave no width that features could have.
    const bool agrees = limits_.feature_width == 0 || limits_.feature_width == out.width;
    limits_.feature_width = agrees ? out.width : -1;
  }
  limits_.reads_batch = true;
  each_row(RowSet::tokens, [=](const Batch& batch, int row) {
    const auto& indices = index == EmbedIndex::tokens      ? batch.tokens
                          : index == EmbedIndex::positions ? batch.positions
                                                           : batch.token_types;
    const int given = indices.empty() ? 0 : indices[row];
    if (given < 0) return void(std::copy_n(batch.features[-1 - given], out.width, out[row]));
    const int place = given + offset;
    table->kernels.read_row(table->layout, table->tile(place / kTileRows), place % kTileRows,
                            out[row]);
  });
}

void Program::constant(RowSet rows, Weights values, Rows out) {
  use(rows, out, static_cast<int>(values.size()));
  each_row(rows, [=](const Batch&, int row) { std::ranges::copy(values, out[row]); });
}

void Program::activate(RowSet rows, Activation function, Rows input, float before, float after,
                       Rows out) {
  for (const Rows& operand : {input, out}) use(rows, operand, out.width);
  each_row(rows, [=, this](const Batch&, int row) {
    device_.kernels.activate(function, input[row], out.width, before, after, out[row]);
  });
}

void Program::gate(RowSet rows, Activation function, Rows input, Rows out) {
  use(rows, input, 2 * out.width);
  use(rows, out, out.width);
  each_row(rows, [=, this](const Batch&, int row) {
    device_.kernels.gate(function, input[row], input[row] + out.width, out.width, out[row]);
  });
}

void Program::combine(RowSet rows, Combination how, Rows a, Rows b, Rows out) {
  for (const Rows& operand : {a, out}) use(rows, operand, out.width);
  use(rows, b, b.width == 1 ? 1 : out.width);
  each_row(rows, [=, this](const Batch&, int row) {
    device_.kernels.combine(how, a[row], b[row], b.width == 1, out.width, out[row]);
  });
}

void Program::norm(RowSet rows, Rows input, Weights weight, Weights bias, int group, float epsilon,
                   bool centers, Rows out) {
  require(group > 0 && out.width % group == 0, "a norm of ", group, " values does not divide ",
          out.width, " columns");
  for (const Weights& own : {weight, bias}) {
    require(own.size() % group == 0, "a norm of ", group, " values cannot have ", own.size(),
            " weights");
  }
  for (const Rows& operand : {input, out}) use(rows, operand, out.width);
  each_row(rows, [=, this](const Batch&, int row) {
    for (int start = 0; start < out.width; start += group) {
      const auto part = [&](Weights own) {
        return own.empty() ? nullptr : &own[start % own.size()];
      };
      device_.kernels.norm(input[row] + start, part(weight), part(bias), group, epsilon, centers,
                           out[row] + start);
    }
  });
}

void Program::rotation(std::vector<float> frequencies, float scale, Rows out) {
  const int half = static_cast<int>(frequencies.size());
  use(RowSet::tokens, out, 2 * half);
  limits_.reads_batch = true;
  each_row(RowSet::tokens, [=](const Batch& batch, int row) {
    for (int i = 0; i < half; ++i) {
      const float angle = static_cast<float>(batch.positions[row]) * frequencies[i];
      out[row][i] = std::cos(angle) * scale;
      out[row][half + i] = std::sin(angle) * scale;
    }
  });
}

void Program::rope(Rows input, Rows rotation, int head_size, bool pairs_neighbours, Rows out) {
  const int rotated = rotation.width;
  use(RowSet::tokens, rotation, rotated);
  require(rotated % 2 == 0 && rotated <= head_size && out.width % head_size == 0, rotated,
          " values of heads of ", head_size, " cannot be rotated in ", out.width, " columns");
  for (const Rows& operand : {input, out}) use(RowSet::tokens, operand, out.width);
  each_row(RowSet::tokens, [=, this](const Batch&, int row) {
    for (int start = 0; start < out.width; start += head_size) {
      const float* head = input[row] + start;
      device_.kernels.rope(head, rotation[row], rotated, pairs_neighbours, out[row] + start);
      std::copy(head + rotated, head + head_size, out[row] + start + rotated);
    }
  });
}

void Program::output_rows(Rows input, Rows out) {
  use(RowSet::tokens, input, input.width);
  const int span = out.width / input.width;
  use(RowSet::outputs, out, span * input.width);
  limits_.output_span = std::max(limits_.output_span, span);
  each_row(RowSet::outputs, [=](const Batch& batch, int row) {
    for (int next = 0; next < span; ++next) {
      std::copy_n(input[batch.out_rows[row] + next], input.width, out[row] + next * input.width);
    }
  });
}

void Program::mean_rows(Rows input, Rows out) {
  use(RowSet::tokens, input, out.width);
  use(RowSet::outputs, out, out.width);
  limits_.needs_output_a_sequence = true;
  each_row(RowSet::outputs, [=, this](const Batch& batch, int sequence) {
    const int first = batch.out_rows[sequence], end = batch.row_starts[sequence + 1];
    const float share = 1.0f / std::max(1, end - first);
    std::fill_n(out[sequence], out.width, 0.0f);
    for (int row = first; row < end; ++row) {
      device_.kernels.add_product(input[row], &share, true, out.width, out[sequence]);
    }
  });
}

}  // namespace tokenmill
