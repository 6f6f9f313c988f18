// Compressed and sparse attention: the pooling of blocks of tokens, the indexer that chooses among
// their keys, and attention over those keys.
#include <algorithm>
#include <cmath>
#include <functional>
#include <vector>

#include "ops/operations.h"
#include "ops/sequence_state.h"
#include "ops/tables.h"

namespace tokenmill {
namespace {

// Products take so many keys and heads at once. The heads lie in vector lanes.
constexpr int kTileKeys = 32;
constexpr int kTileHeads = kHeadPadding;

// A row of the batch, with its sequence's block table and its place in that sequence.
struct Token {
  const int32_t* pages;
  int place;
};

// A paged cache with one key for each block of `stride` tokens. The key lies in the page of the
// block's last token.
class BlockKeys {
 public:
  explicit BlockKeys(InstructionReader& in)
      : stride(in.fields.integer("stride", 1, kLargestSide)),
        given(in.value("keys")),
        dim(padded(given.width)),
        format_(in.state_group().format),
        key_bytes_(stored_bytes(format_, dim)),
        kernels_(&in.device.kernels.cache[static_cast<int>(format_)]),
        layer_(in.kv_cache(ceil_div(kPageTokens, stride) * key_bytes_)) {
    require(given.width <= kLargestHead, "keys of ", given.width, " values are too long");
  }

  // Stores the batch's keys, and returns its tokens.
  std::vector<Token> store(Device& device, const Batch& batch) const {
    std::vector<Token> tokens;
    for (int sequence = 0; sequence < batch.sequences(); ++sequence) {
      const int32_t* pages = batch.block_tables[layer_.group][sequence];
      for (int token = 0; token < batch.rows_of(sequence); ++token) {
        tokens.push_back({pages, batch.past_lens[sequence] + token});
      }
    }
    device.pool.for_rows(static_cast<int>(tokens.size()), [&](int row) {
      const int place = tokens[row].place;
      if (!ends_block(place)) return;
      const auto write = [&](int page) {
        kernels_->cache_record(given[row], nullptr, shape(), key_in(page, place));
      };
      write(tokens[row].pages[place / kPageTokens]);
      if (batch.extra_pages.empty()) return;
      const BlockTable& extra = batch.extra_pages[layer_.group];
      for (int page : std::span(extra[row], extra.columns)) {
        if (page >= 0) write(page);
      }
    });
    return tokens;
  }

  void load(const Token& token, int place, float* key) const {
    kernels_->read_key(key_in(token.pages[place / kPageTokens], place), shape(), key);
  }

  bool ends_block(int place) const { return (place + 1) % stride == 0; }
  int whole_blocks(const Token& token) const { return (token.place + 1) / stride; }
  int last_place(int block) const { return (block + 1) * stride - 1; }

  int stride;
  Rows given;
  int dim;  // the padded size of a key

 private:
  HeadShape shape() const { return {given.width, given.width, dim, dim, true}; }
  uint8_t* key_in(int page, int place) const {
    return layer_.page(page) + place % kPageTokens / stride * key_bytes_;
  }

  CacheFormat format_;
  size_t key_bytes_;
  const CacheKernels* kernels_;
  StateLayer layer_;
};

// Writes `count` heads of `size` values as [value][lane], times `scale`, with zeros in other lanes.
void transpose_heads(const float* heads, int count, int size, float scale, int lanes, float* out) {
  std::fill_n(out, size * lanes, 0.0f);
  for (int head = 0; head < count; ++head) {
    for (int i = 0; i < size; ++i) out[i * lanes + head] = heads[head * size + i] * scale;
  }
}

// Writes scores[key][lane], from keys[key][dim] and the result of `transpose_heads`.
void score_tile(const Kernels& kernels, const BlockKeys& cache, const float* keys, int count,
                const float* queries, int lanes, float* scores) {
  std::fill_n(scores, count * lanes, 0.0f);
  kernels.add_small_product({.rows = count,
                             .depth = cache.given.width,
                             .columns = lanes,
                             .left = keys,
                             .row_stride = cache.dim,
                             .depth_stride = 1,
                             .right = queries,
                             .sums = scores});
}

Rows read_queries(InstructionReader& in, const BlockKeys& cache) {
  const Rows queries = in.value("queries");
  const int size = cache.given.width;
  require(queries.width % size == 0 && queries.width / size <= kLargestHead, "queries of ",
          queries.width, " columns are not heads of ", size);
  return queries;
}

// The `count` highest of the scores, with the lowest of them last. They lie in `room`, which holds
// twice as many and is halved whenever it is full. So most scores cost only one comparison.
std::span<const float> highest_scores(std::span<const float> scores, int count, float* room) {
  float* end = std::copy_n(scores.begin(), count, room);
  float lowest = *std::min_element(room, end);
  const auto halve = [&] {
    std::nth_element(room, room + count - 1, end, std::greater());
    lowest = room[count - 1];
    end = room + count;
  };
  for (float score : scores.subspan(count)) {
    if (score <= lowest) continue;
    *end++ = score;
    if (end == room + 2 * count) halve();
  }
  halve();
  return {room, end};
}

// backends/cpu/footprint.py counts its memory.
struct Indexer {
  // One task scores so many blocks, so that a single token's long context is spread over threads.
  static constexpr int kTaskBlocks = 1024;
  // Rows are scored and then ranked in rounds, of at most so many rows and scores for each thread.
  static constexpr int kRowsPerThread = 4;
  static constexpr int64_t kScoresPerThread = 1 << 19;

  BlockKeys cache;
  Rows queries{};
  Rows head_weights{};
  IntegerRows out{};
  int top_k = 0;
  bool lists_blocks = false;

  int heads() const { return queries.width / cache.given.width; }
  int lanes() const { return padded(heads()); }
  size_t work_floats() const { return size_t(cache.dim + kTileKeys) * (lanes() + kTileKeys); }

  void run(Device& device, const Batch& batch) const {
    const std::vector<Token> tokens = cache.store(device, batch);
    const int rows = static_cast<int>(tokens.size());
    const int blocks = cache.whole_blocks(std::ranges::max(tokens, {}, &Token::place));
    const int tasks = blocks > top_k ? ceil_div(blocks, kTaskBlocks) : 0;
    // Whole tasks, so that the scratch memory is not allocated anew for every token.
    const int64_t row_floats = int64_t(std::max(1, tasks)) * kTaskBlocks;
    const size_t own_floats = std::max<size_t>(work_floats(), tasks ? 2 * top_k : 0);
    // Half of a thread's scratch memory is left for scores.
    const int threads = device.workers_for(2 * own_floats * sizeof(float));
    const int64_t thread_scores =
        std::min<int64_t>(kScoresPerThread, device.scratch_per_thread() / sizeof(float) / 2);
    const int round = std::clamp<int64_t>(threads * thread_scores / row_floats, 1,
                                          std::min(rows, kRowsPerThread * threads));
    float* work = device.scratch.reserve<float>(threads * own_floats + round * row_floats);
    const auto scores = [&](int index) { return work + threads * own_floats + index * row_floats; };
    for (int first = 0; first < rows; first += round) {
      const int count = std::min(round, rows - first);
      device.pool.run(count * tasks, threads, [&](int task, int worker) {
        const int row = first + task / tasks;
        score(device.kernels, row, tokens[row], task % tasks * kTaskBlocks,
              work + worker * own_floats, scores(row - first));
      });
      device.pool.run(count, threads, [&](int index, int worker) {
        choose(tokens[first + index], scores(index), work + worker * own_floats,
               out[first + index]);
      });
    }
  }

  void score(const Kernels& kernels, int row, const Token& token, int first_block, float* work,
             float* scores) const {
    const int end = std::min(first_block + kTaskBlocks, cache.whole_blocks(token));
    if (first_block >= end || cache.whole_blocks(token) <= top_k) return;
    float* keys = work + cache.dim * lanes();
    float* by_head = keys + kTileKeys * cache.dim;
    transpose_heads(queries[row], heads(), cache.given.width, 1, lanes(), work);
    for (int first = first_block; first < end; first += kTileKeys) {
      const int count = std::min(kTileKeys, end - first);
      for (int key = 0; key < count; ++key) {
        cache.load(token, cache.last_place(first + key), keys + key * cache.dim);
      }
      score_tile(kernels, cache, keys, count, work, lanes(), by_head);
      kernels.activate(Activation::relu, by_head, count * lanes(), 1, 1, by_head);
      float sums[kTileKeys] = {};
      for (int head = 0; head < heads(); ++head) {
        const float weight = head_weights.data ? head_weights[row][head] : 1;
        for (int key = 0; key < count; ++key) sums[key] += weight * by_head[key * lanes() + head];
      }
      // Selection needs an order, which NaN lacks.
      std::replace_copy_if(
          sums, sums + count, scores + first, [](float sum) { return std::isnan(sum); }, -INFINITY);
    }
  }

  void choose(const Token& token, const float* scores, float* room, int32_t* places) const {
    const int blocks = cache.whole_blocks(token);
    int32_t* next = places;
    const auto take = [&](int block) {
      const int last = cache.last_place(block);
      for (int place = lists_blocks ? block * cache.stride : last; place <= last; ++place) {
        *next++ = place;
      }
    };
    if (blocks <= top_k) {
      for (int block = 0; block < blocks; ++block) take(block);
    } else {
      const auto highest = highest_scores({scores, size_t(blocks)}, top_k, room);
      const float lowest = highest.back();
      auto ties = std::ranges::count(highest, lowest);
      for (int block = 0; block < blocks; ++block) {
        if (scores[block] > lowest || (scores[block] == lowest && ties-- > 0)) take(block);
      }
    }
    for (int place = blocks * cache.stride; lists_blocks && place <= token.place; ++place) {
      *next++ = place;
    }
    std::fill(next, places + out.width, -1);
  }
};

Instruction load_indexer(InstructionReader& in) {
  in.require_rows(RowSet::tokens);
  Indexer op{BlockKeys(in)};
  op.queries = read_queries(in, op.cache);
  op.head_weights = in.optional_value("head_weights", op.heads());
  op.top_k = in.fields.integer("top_k", 1, kLargestSide / op.cache.stride);
  op.lists_blocks = in.fields.flag("lists_blocks");
  op.out =
      in.integer_value("out", op.lists_blocks ? (op.top_k + 1) * op.cache.stride - 1 : op.top_k);
  return [op, &device = in.device](const Batch& batch) { op.run(device, batch); };
}

// The online softmax of one token's tile of heads, whose keys are also the values.
class HeadTile {
 public:
  static size_t floats(int dim) { return size_t(2 * kTileHeads + kTileKeys) * dim; }

  HeadTile(const Kernels& kernels, const BlockKeys& cache, const Token& token, float* work)
      : queries(work),
        sums(queries + kTileHeads * cache.dim),
        kernels_(kernels),
        cache_(cache),
        token_(token),
        keys_(sums + kTileHeads * cache.dim) {
    std::fill_n(sums, kTileHeads * cache.dim, 0.0f);
    std::ranges::fill(totals, 1.0f);
  }

  void add(int place) {
    cache_.load(token_, place, keys_ + count_++ * cache_.dim);
    if (count_ == kTileKeys) flush();
  }

  void flush() {
    if (count_ == 0) return;
    // The row after the keys' scores is the old peak, which becomes the factor on the old sums.
    float weights[kTileKeys + 1][kTileHeads];
    score_tile(kernels_, cache_, keys_, count_, queries, kTileHeads, weights[0]);
    const float* kept = weights[count_];
    std::ranges::copy(peaks, weights[count_]);
    for (int key = 0; key < count_; ++key) {
      for (int head = 0; head < kTileHeads; ++head) {
        peaks[head] = std::max(peaks[head], weights[key][head]);
      }
    }
    for (int key = 0; key <= count_; ++key) {
      for (int head = 0; head < kTileHeads; ++head) weights[key][head] -= peaks[head];
    }
    kernels_.activate(Activation::exp, weights[0], (count_ + 1) * kTileHeads, 1, 1, weights[0]);
    for (int head = 0; head < kTileHeads; ++head) {
      float* own = sums + head * cache_.dim;
      if (kept[head] != 1) {
        kernels_.activate(Activation::identity, own, cache_.dim, kept[head], 1, own);
      }
      totals[head] *= kept[head];
      for (int key = 0; key < count_; ++key) totals[head] += weights[key][head];
    }
    kernels_.add_small_product({.rows = kTileHeads,
                                .depth = count_,
                                .columns = cache_.dim,
                                .left = weights[0],
                                .row_stride = 1,
                                .depth_stride = kTileHeads,
                                .right = keys_,
                                .sums = sums});
    count_ = 0;
  }

  float* const queries;  // [value][head]
  float* const sums;     // [head][dim]
  float peaks[kTileHeads] = {};
  float totals[kTileHeads];

 private:
  const Kernels& kernels_;
  const BlockKeys& cache_;
  const Token& token_;
  float* keys_;
  int count_ = 0;
};

struct BlockAttention {
  BlockKeys cache;
  Rows queries{};
  IntegerRows places{};
  Vector sink_logits{};
  Rows earlier{};
  Rows out{};
  float scale = 0;
  int window = 0;  // or 0
  bool is_continued = false;

  int size() const { return cache.given.width; }
  int heads() const { return queries.width / size(); }

  void run(Device& device, const Batch& batch) const {
    const std::vector<Token> tokens = cache.store(device, batch);
    const int tiles = ceil_div(heads(), kTileHeads);
    const size_t floats = HeadTile::floats(cache.dim);
    const int workers = device.workers_for(floats * sizeof(float));
    float* work = device.scratch.reserve<float>(workers * floats);
    device.pool.run(static_cast<int>(tokens.size()) * tiles, workers, [&](int task, int worker) {
      const int row = task / tiles;
      attend(device.kernels, row, tokens[row], task % tiles * kTileHeads, work + worker * floats);
    });
  }

  void attend(const Kernels& kernels, int row, const Token& token, int first_head,
              float* work) const {
    const int count = std::min(kTileHeads, heads() - first_head);
    HeadTile tile(kernels, cache, token, work);
    transpose_heads(queries[row] + first_head * size(), count, size(), scale, kTileHeads,
                    tile.queries);
    for (int head = 0; head < count; ++head) {
      const float* before =
          earlier.data ? earlier[row] + (first_head + head) * (size() + 1) : nullptr;
      tile.peaks[head] = before ? before[size()] : sink_logits[first_head + head];
      if (before) std::copy_n(before, size(), tile.sums + head * cache.dim);
    }
    add_visible_keys(row, token, tile);
    for (int head = 0; head < count; ++head) {
      float* result = out[row] + (first_head + head) * (size() + is_continued);
      kernels.activate(Activation::identity, tile.sums + head * cache.dim, size(),
                       1 / tile.totals[head], 1, result);
      if (is_continued) result[size()] = tile.peaks[head] + std::log(tile.totals[head]);
    }
  }

  void add_visible_keys(int row, const Token& token, HeadTile& tile) const {
    const int nearest = window ? std::max(0, token.place + 1 - window) : 0;
    if (places.data) {
      for (int place : std::span(places[row], places.width)) {
        if (place >= nearest && place <= token.place && cache.ends_block(place)) tile.add(place);
      }
    } else {
      for (int block = nearest / cache.stride; block < cache.whole_blocks(token); ++block) {
        tile.add(cache.last_place(block));
      }
    }
    tile.flush();
  }
};

Instruction load_block_attention(InstructionReader& in) {
  in.require_rows(RowSet::tokens);
  BlockAttention op{BlockKeys(in)};
  op.queries = read_queries(in, op.cache);
  if (in.fields.has("places")) op.places = in.integer_value("places");
  op.sink_logits = in.optional_vector("sink_logits");
  op.earlier = in.optional_value("earlier", op.heads() * (op.size() + 1));
  require(op.sink_logits.size() == size_t(op.earlier.data ? 0 : op.heads()),
          "each head needs either a sink logit or an earlier result");
  op.scale = in.fields.number("scale");
  op.window = in.fields.integer("window");
  op.is_continued = in.fields.flag("is_continued");
  op.out = in.value("out", op.heads() * (op.size() + op.is_continued));
  return [op, &device = in.device](const Batch& batch) { op.run(device, batch); };
}

// An online softmax over the tokens of a block, for each column. Its state is three rows: the
// largest gate, the sum of weights and the weighted sum.
struct Compress {
  Rows x;
  Rows gates;
  std::vector<float> bias;  // [place in the block][column], or empty
  int stride;
  Rows out;
  StateLayer layer;

  size_t state_floats() const { return size_t(3) * padded(x.width); }

  void step(const Kernels& kernels, int row, int phase, float* state, float* factors) const {
    const int width = x.width;
    // Where blocks overlap, so many columns at the start count toward the next block's mean.
    const int early = width - out.width;
    float *peaks = state, *totals = peaks + padded(width), *sums = totals + padded(width);
    if (phase == 0) {
      for (float* kept : {peaks, totals, sums}) {
        std::copy_n(kept, early, kept + early);
        std::fill_n(kept, out.width, 0.0f);
      }
    }
    const auto gate = [&](int i) {
      const float given = gates.data ? gates[row][i] : 0;
      return bias.empty() ? given : given + bias[size_t(phase) * width + i];
    };
    // Of the old sums and the new row, the one with the larger gate has the weight 1.
    for (int i = 0; i < width; ++i) {
      if (totals[i] == 0) peaks[i] = gate(i);
      factors[i] = -std::abs(gate(i) - peaks[i]);
    }
    kernels.activate(Activation::exp, factors, width, 1, 1, factors);
    for (int i = 0; i < width; ++i) {
      const bool rises = gate(i) > peaks[i];
      const float kept = rises ? factors[i] : 1, weight = rises ? 1 : factors[i];
      peaks[i] = std::max(peaks[i], gate(i));
      totals[i] = totals[i] * kept + weight;
      sums[i] = sums[i] * kept + weight * x[row][i];
    }
    for (int i = early; i < width; ++i) out[row][i - early] = sums[i] / totals[i];
  }
};

Instruction load_compress(InstructionReader& in) {
  in.require_rows(RowSet::tokens);
  Compress op{};
  op.out = in.value("out");
  op.x = in.value("x", op.out.width * (1 + in.fields.flag("overlaps")));
  op.gates = in.optional_value("gates", op.x.width);
  op.stride = in.fields.integer("stride", 1);
  op.layer = in.recurrent_state(op.state_floats());
  if (in.fields.has("bias")) {
    const PackedMatrix& bias = as_table(in.matrix("bias"), op.x.width);
    require(bias.rows == op.stride, "the bias needs a row for each token of a block");
    op.bias.resize(size_t(bias.rows) * op.x.width);
    for (int row = 0; row < bias.rows; ++row) {
      read_table_row(bias, row, &op.bias[size_t(row) * op.x.width]);
    }
  }
  return [op, &device = in.device](const Batch& batch) {
    const int workers = device.workers_for(op.x.width * sizeof(float));
    float* factors = device.scratch.reserve<float>(size_t(workers) * op.x.width);
    device.pool.run(batch.sequences(), workers, [&](int sequence, int worker) {
      const int start = batch.past_lens[sequence] - batch.row_starts[sequence];
      scan_rows(op.layer, batch, sequence, 0, op.state_floats(), [&](int row, float* state) {
        op.step(device.kernels, row, (start + row) % op.stride, state,
                factors + size_t(worker) * op.x.width);
      });
    });
  };
}

}  // namespace

const Operations kSparseOperations = {{"indexer", load_indexer},
                                      {"block_attention", load_block_attention},
                                      {"compress", load_compress}};

}  // namespace tokenmill
