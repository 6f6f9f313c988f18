// The instructions through which a token sees others.
#include <algorithm>

#include "runtime/program.h"
#include "runtime/require.h"

namespace tokenmill {
namespace {

constexpr int kMaxStateGroups = 256;
constexpr int kLargestHead = 1 << 13;

// A recurrent group gives each sequence one page, which holds nothing at the sequence's start.
float* state_of(const CacheLayer& layer, const Batch& batch, int group, int sequence) {
  return reinterpret_cast<float*>(layer.data +
                                  *batch.page_tables[group][sequence] * layer.page_stride);
}

}  // namespace

void Program::use_state(int group, CacheLayer layer, size_t bytes, bool has_page_a_token) {
  require(layer.width == bytes, "a cache page needs ", bytes, " bytes a layer, not ", layer.width);
  require((reinterpret_cast<uintptr_t>(layer.data) | layer.page_stride) % sizeof(float) == 0,
          "a cache must be aligned");
  require(group >= 0 && group < kMaxStateGroups, "there is no state group ", group);
  limits_.state.resize(std::max<size_t>(limits_.state.size(), group + 1));
  limits_.state[group].pages = std::min(limits_.state[group].pages, layer.pages);
  limits_.state[group].has_page_a_token |= has_page_a_token;
  limits_.reads_batch = true;
}

void Program::attention(AttentionRule rule, Rows queries, Rows keys, Rows values, Weights slopes,
                        Weights distance_biases, CacheLayer cache, Rows out) {
  const Attention op{rule, queries, keys, values, slopes, distance_biases, cache, out};
  require(op.head_size > 0 && op.head_size <= kLargestHead && op.kv_heads > 0 &&
              op.kv_heads <= kLargestHead && op.heads() % op.kv_heads == 0,
          "queries of ", queries.width, " columns do not make heads of ", op.head_size, " for ",
          op.kv_heads, " keys");
  require(op.window >= 0 && op.sinks >= 0 && op.sinks <= kSegmentTokens, "a window of ", op.window,
          " cannot have ", op.sinks, " sinks");
  if (queries.data) {
    for (const Rows& operand : {queries, out})
      use(RowSet::tokens, operand, op.heads() * op.head_size);
    const size_t heads = op.heads();
    require((slopes.empty() || slopes.size() == heads) &&
                (distance_biases.empty() || distance_biases.size() % (2 * heads) == heads),
            "each head needs a slope, or an odd number of biases");
  }
  if (keys.data || op.state_group < 0) {
    for (const Rows& operand : {keys, values})
      use(RowSet::tokens, operand, op.kv_heads * op.head_size);
  }
  if (op.state_group >= 0)
    use_state(op.state_group, cache, size_t(op.kv_heads) * op.head_share(), true);
  limits_.needs_whole_sequences |= op.state_group < 0;
  limits_.reads_batch = true;
  add([=, this](const Batch& batch) { op.run(device_, batch); });
}

void Program::convolve(Rows input, Weights taps, int state_group, CacheLayer state, Rows out) {
  const int width = out.width;
  for (const Rows& operand : {input, out}) use(RowSet::tokens, operand, width);
  require(taps.size() % width == 0 && taps.size() / width > 1, taps.size(),
          " weights are not two or more taps of ", width, " columns");
  const int kept = static_cast<int>(taps.size() / width) - 1;
  use_state(state_group, state, sizeof(float) * kept * width, false);
  add([=, this](const Batch& batch) {
    for (int sequence = 0; sequence < batch.sequences(); ++sequence) {
      float* earlier = state_of(state, batch, state_group, sequence);
      if (batch.past_lens[sequence] == 0) std::fill_n(earlier, kept * width, 0.0f);
      const int first = batch.row_starts[sequence], count = batch.rows_of(sequence);
      const auto row_at = [&](int token) {
        return token >= 0 ? input[first + token] : earlier + (kept + token) * width;
      };
      for_rows(count, [&](int token) {
        float* sum = out[first + token];
        std::fill_n(sum, width, 0.0f);
        for (int tap = 0; tap <= kept; ++tap) {
          device_.kernels.add_product(row_at(token - kept + tap), &taps[tap * width], false, width,
                                      sum);
        }
      });
      for (int place = 0; place < kept; ++place) {
        std::copy_n(row_at(count - kept + place), width, earlier + place * width);
      }
    }
  });
}

void Program::recurrence(Rows queries, Rows keys, Rows values, Rows decay, Rows strength,
                         Weights bonus, int key_size, int value_size, int state_group,
                         CacheLayer state, Rows out) {
  require(std::min(key_size, value_size) > 0 && std::max(key_size, value_size) <= kLargestHead,
          "heads cannot have ", key_size, " keys and ", value_size, " values");
  const int heads = values.width / value_size, key_heads = keys.width / key_size;
  for (const Rows& operand : {queries, keys}) use(RowSet::tokens, operand, key_heads * key_size);
  for (const Rows& operand : {values, out}) use(RowSet::tokens, operand, heads * value_size);
  require(heads % key_heads == 0 && (bonus.empty() || bonus.size() == size_t(keys.width)),
          "the heads of keys, values and bonus do not fit each other");
  use(RowSet::tokens, decay, bonus.empty() ? heads : keys.width);
  if (bonus.empty()) use(RowSet::tokens, strength, heads);
  const size_t head_floats = size_t(key_size) * padded(value_size);
  use_state(state_group, state, sizeof(float) * heads * head_floats, false);

  add([=, this](const Batch& batch) {
    device_.pool.run(batch.sequences() * heads, [&](int task, int) {
      const int sequence = task / heads, head = task % heads;
      const int key = head / (heads / key_heads) * key_size, value = head * value_size;
      float* own = state_of(state, batch, state_group, sequence) + head * head_floats;
      if (batch.past_lens[sequence] == 0) std::fill_n(own, head_floats, 0.0f);
      for (int row = batch.row_starts[sequence]; row < batch.row_starts[sequence + 1]; ++row) {
        device_.kernels.recur({
            .key_size = key_size,
            .value_size = value_size,
            .dim = padded(value_size),
            .query = queries[row] + key,
            .key = keys[row] + key,
            .value = values[row] + value,
            .decay = decay[row] + (bonus.empty() ? head : key),
            .bonus = bonus.empty() ? nullptr : &bonus[key],
            .strength = bonus.empty() ? strength[row][head] : 0,
            .state = own,
            .out = out[row] + value,
        });
      }
    });
  });
}

}  // namespace tokenmill
