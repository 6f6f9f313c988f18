// The operations that need neither a matrix product nor state.
#include <algorithm>
#include <cmath>

#include "ops/operations.h"
#include "ops/tables.h"

namespace tokenmill {
namespace {

// A source of row numbers for an embedding table, and the limit that the table puts on it.
struct EmbedIndex {
  std::vector<int32_t> Batch::* indices;
  int BatchLimits::* limit;
};

Instruction load_embed(InstructionReader& in) {
  constexpr EmbedIndex kIndices[] = {{&Batch::tokens, &BatchLimits::vocabulary},
                                     {&Batch::positions, &BatchLimits::positions},
                                     {&Batch::token_types, &BatchLimits::token_types}};
  in.require_rows(RowSet::tokens);
  const EmbedIndex index =
      kIndices[in.fields.choice<int>("index", {"tokens", "positions", "token_types"})];
  const bool is_by_token = index.indices == &Batch::tokens;
  const Rows out = in.value("out");

  // Without a table, every token must name a row of the batch's features.
  const PackedMatrix* table = nullptr;
  if (!is_by_token || in.fields.has("table")) table = &as_table(in.matrix("table"), out.width);
  const int offset = in.fields.integer("offset", 0, table ? table->rows - 1 : 0);
  in.limits.*index.limit = std::min(in.limits.*index.limit, table ? table->rows - offset : 0);
  int stand_in = -1;
  if (in.fields.has("stand_in")) {
    require(table != nullptr, "a stand-in token needs a table");
    stand_in = in.fields.integer("stand_in", 0, table->rows - offset - 1);
  } else if (is_by_token) {
    // Tables of different widths leave no width that features could have.
    const bool agrees = in.limits.feature_width == 0 || in.limits.feature_width == out.width;
    in.limits.feature_width = agrees ? out.width : -1;
  }

  return in.for_each_row([=](const Kernels&, const Batch& batch, int row) {
    const std::vector<int32_t>& indices = batch.*index.indices;
    int given = indices.empty() ? 0 : indices[row];
    if (given < 0 && stand_in >= 0) given = stand_in;
    if (given < 0) return void(std::copy_n(batch.features[-1 - given], out.width, out[row]));
    read_table_row(*table, given + offset, out[row]);
  });
}

Instruction load_constant(InstructionReader& in) {
  const Vector weight = in.vector("weight");
  const Rows out = in.value("out", static_cast<int>(weight.size()));
  return in.for_each_row(
      [=](const Kernels&, const Batch&, int row) { std::ranges::copy(weight, out[row]); });
}

Instruction load_activate(InstructionReader& in) {
  const Rows x = in.value("x"), out = in.value("out", x.width);
  const Activation function = in.activation("function");
  const float before = in.fields.number("before"), after = in.fields.number("after");
  return in.for_each_row([=](const Kernels& kernels, const Batch&, int row) {
    kernels.activate(function, x[row], out.width, before, after, out[row]);
  });
}

Instruction load_gate(InstructionReader& in) {
  const Rows out = in.value("out"), x = in.value("x", 2 * out.width);
  const Activation function = in.activation("function");
  if (in.fields.has("limit")) {
    const ClampedGate how = {function, in.fields.number("limit")};
    return in.for_each_row([=](const Kernels& kernels, const Batch&, int row) {
      kernels.clamped_gate(how, x[row], x[row] + out.width, out.width, out[row]);
    });
  }
  return in.for_each_row([=](const Kernels& kernels, const Batch&, int row) {
    kernels.gate(function, x[row], x[row] + out.width, out.width, out[row]);
  });
}

Instruction load_clamp(InstructionReader& in) {
  const Rows x = in.value("x"), out = in.value("out", x.width);
  const Vector bounds = in.optional_vector("bounds");
  const float limit = bounds.empty() ? in.fields.number("limit") : 0;
  require(limit > 0 || bounds.size() == 2, "a clamp needs a positive limit, or two bounds");
  return in.for_each_row([=](const Kernels&, const Batch&, int row) {
    const float low = bounds.empty() ? -limit : bounds[0];
    const float high = bounds.empty() ? limit : bounds[1];
    const float* given = x[row];
    float* clamped = out[row];
    for (int i = 0; i < out.width; ++i) clamped[i] = std::min(std::max(given[i], low), high);
  });
}

Instruction load_combine(InstructionReader& in) {
  const Rows a = in.value("a"), b = in.value("b"), out = in.value("out", a.width);
  require(b.width > 0 && a.width % b.width == 0, a.width, " columns cannot be combined with ",
          b.width);
  const auto how = in.fields.choice<Combination>("how", {"add", "subtract", "multiply"});
  const int span = a.width / b.width;
  return in.for_each_row([=](const Kernels& kernels, const Batch&, int row) {
    if (span == 1) return kernels.combine(how, a[row], b[row], false, out.width, out[row]);
    for (int head = 0; head < b.width; ++head) {
      kernels.combine(how, a[row] + head * span, b[row] + head, true, span, out[row] + head * span);
    }
  });
}

Instruction load_concatenate(InstructionReader& in) {
  const Rows a = in.value("a"), b = in.value("b"), out = in.value("out", a.width + b.width);
  return in.for_each_row([=](const Kernels&, const Batch&, int row) {
    std::copy_n(b[row], b.width, std::copy_n(a[row], a.width, out[row]));
  });
}

Instruction load_norm(InstructionReader& in) {
  const Rows x = in.value("x"), out = in.value("out", x.width);
  const Vector weight = in.optional_vector("weight"), bias = in.optional_vector("bias");
  const int group = in.fields.integer("group", 1);
  const float epsilon = in.fields.number("epsilon");
  const bool centers = in.fields.flag("centers");
  require(out.width % group == 0 && weight.size() % group == 0 && bias.size() % group == 0,
          "a norm of ", group, " values does not divide its columns, weights and biases");
  return in.for_each_row([=](const Kernels& kernels, const Batch&, int row) {
    for (int start = 0; start < out.width; start += group) {
      const auto part = [&](Vector own) {
        return own.empty() ? nullptr : &own[start % own.size()];
      };
      kernels.norm(x[row] + start, part(weight), part(bias), group, epsilon, centers,
                   out[row] + start);
    }
  });
}

Instruction load_rotation(InstructionReader& in) {
  in.require_rows(RowSet::tokens);
  const std::vector<float> frequencies = in.fields.numbers("frequencies");
  const float scale = in.fields.number("scale");
  const float offset = in.fields.has("offset") ? in.fields.number("offset") : 0;
  const Rows out = in.value("out");
  require(size_t(out.width) == 2 * frequencies.size(), "each frequency needs two columns");
  const int half = out.width / 2;
  // With positions on several axes, each frequency names its own.
  IntegerRows positions{};
  std::vector<int32_t> axes;
  if (in.fields.has("positions")) {
    positions = in.integer_value("positions");
    axes = in.fields.integers("axes", 0, positions.width - 1);
    require(axes.size() == frequencies.size(), "each frequency needs an axis");
  }
  return in.for_each_row([=](const Kernels&, const Batch& batch, int row) {
    for (int i = 0; i < half; ++i) {
      const int position = axes.empty() ? batch.positions[row] : positions[row][axes[i]];
      const float angle = (static_cast<float>(position) + offset) * frequencies[i];
      out[row][i] = std::cos(angle) * scale;
      out[row][half + i] = std::sin(angle) * scale;
    }
  });
}

Instruction load_position_scale(InstructionReader& in) {
  in.require_rows(RowSet::tokens);
  const int period = in.fields.integer("period", 1), offset = in.fields.integer("offset", 0);
  const float strength = in.fields.number("strength");
  const Rows out = in.value("out", 1);
  return in.for_each_row([=](const Kernels&, const Batch& batch, int row) {
    const int64_t periods = (int64_t{batch.positions[row]} + offset) / period;
    out[row][0] = 1 + strength * std::log1p(static_cast<float>(periods));
  });
}

Instruction load_rope(InstructionReader& in) {
  const Rows x = in.value("x"), rotation = in.value("rotation"), out = in.value("out", x.width);
  const int head_size = in.fields.integer("head_size", 1);
  const bool pairs_neighbours = in.fields.flag("pairs_neighbours");
  const int offset = in.fields.integer("offset", 0, kLargestSide);
  const int rotated = rotation.width, end = offset + rotated;
  require(rotated % 2 == 0 && end <= head_size && out.width % head_size == 0, rotated,
          " values of heads of ", head_size, " cannot be rotated in ", out.width, " columns");
  return in.for_each_row([=](const Kernels& kernels, const Batch&, int row) {
    for (int start = 0; start < out.width; start += head_size) {
      const float* head = x[row] + start;
      float* turned = out[row] + start;
      std::copy_n(head, offset, turned);
      kernels.rope(head + offset, rotation[row], rotated, pairs_neighbours, turned + offset);
      std::copy(head + end, head + head_size, turned + end);
    }
  });
}

Instruction load_output_rows(InstructionReader& in) {
  in.require_rows(RowSet::outputs);
  const Rows x = in.token_value("x"), out = in.value("out");
  require(out.width % x.width == 0, out.width, " columns are not whole rows of ", x.width);
  const int span = out.width / x.width;
  in.limits.output_span = std::max(in.limits.output_span, span);
  if (in.fields.has("interleaves") && in.fields.flag("interleaves")) {
    return in.for_each_row([=](const Kernels&, const Batch& batch, int row) {
      for (int next = 0; next < span; ++next) {
        const float* given = x[batch.out_rows[row] + next];
        for (int i = 0; i < x.width; ++i) out[row][i * span + next] = given[i];
      }
    });
  }
  return in.for_each_row([=](const Kernels&, const Batch& batch, int row) {
    for (int next = 0; next < span; ++next) {
      std::copy_n(x[batch.out_rows[row] + next], x.width, out[row] + next * x.width);
    }
  });
}

Instruction load_mean_rows(InstructionReader& in) {
  in.require_rows(RowSet::outputs);
  const Rows x = in.token_value("x"), out = in.value("out", x.width);
  return in.for_each_row([=](const Kernels& kernels, const Batch& batch, int output) {
    const int first = batch.out_rows[output];
    int end = *std::ranges::upper_bound(batch.row_starts, first);
    if (output + 1 < batch.count(RowSet::outputs)) end = std::min(end, batch.out_rows[output + 1]);
    const float share = 1.0f / std::max(1, end - first);
    std::fill_n(out[output], out.width, 0.0f);
    for (int row = first; row < end; ++row) {
      kernels.add_product(x[row], &share, true, out.width, out[output]);
    }
  });
}

}  // namespace

const Operations kRowOperations = {
    {"embed", load_embed},
    {"constant", load_constant},
    {"activate", load_activate},
    {"gate", load_gate},
    {"combine", load_combine},
    {"norm", load_norm},
    {"concatenate", load_concatenate},
    {"rotation", load_rotation},
    {"rope", load_rope},
    {"output_rows", load_output_rows},
    {"mean_rows", load_mean_rows},
    {"clamp", load_clamp},
    {"position_scale", load_position_scale},
};

}  // namespace tokenmill
