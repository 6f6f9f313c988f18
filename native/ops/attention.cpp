// Paged attention with grouped queries. ir/ops/attention.py describes its options.
#include <algorithm>
#include <cmath>
#include <memory>
#include <numeric>
#include <utility>
#include <vector>

#include "ops/attention_spans.h"

namespace tokenmill {
namespace {

using namespace attention;

// With fewer tasks than this for each thread, long contexts are split by piece.
constexpr int kTasksPerThread = 8;
// Records are gathered once for all the query rows of a task. With more rows than the most, the
// queries and sums outgrow the second-level cache. With fewer than the fewest, gathering dominates.
constexpr int kMostGatheringRows = 192, kFewestGatheringRows = 12;
// Bounds each thread's share of the partial results that wait to be merged.
constexpr size_t kWaitingBytes = 2 << 20;
constexpr int kRowsPerMerge = 16;
// A slot holds a task's query rows, or their results. A worker needs one for its queries and two
// for results.
constexpr int kResultSlots = 2, kWorkerSlots = 1 + kResultSlots;
// The totals of the item that began in an earlier wave, and of the one that will end in a later.
constexpr int kCarrySlots = 2;

// Of the pages into which records are gathered. The padding spreads them over the cache's sets.
size_t gathered_page_bytes(const Attention& op) {
  constexpr int kPadding = 64;
  const CacheFormat format =
      op.cache_format == CacheFormat::q4 ? CacheFormat::q16 : op.cache_format;
  const int token_bytes =
      stored_bytes(format, op.shape.key_dim) + stored_bytes(format, op.shape.value_dim);
  return op.has_records ? (kPageTokens * token_bytes | kPadding) : 0;
}

// The work for one span and some of the query heads that share one key-value head. Its query rows
// are ordered [token][head].
class HeadWork {
 public:
  HeadWork(const Attention& op, const Kernels& kernels, const Span& span, int kv_head,
           int first_shared = 0, int heads = 0)
      : op_(op),
        kernels_(kernels),
        span_(span),
        kv_head_(kv_head),
        first_head_(kv_head * op.sharing + first_shared),
        heads_(heads) {}

  int rows() const { return span_.tokens * heads_; }
  int pieces() const { return span_.pieces; }

  // Of the works that share a span and a key-value head, only the first writes.
  void cache_tokens() const {
    if (first_head_ != kv_head_ * op_.sharing) return;
    const HeadShape& shape = op_.shape;
    for (int token = 0; token < span_.tokens; ++token) {
      const int row = span_.first_row + token, place = span_.first_position + token;
      const float* key = op_.keys[row] + kv_head_ * shape.key_size;
      const float* value =
          op_.values.data ? op_.values[row] + kv_head_ * shape.value_size : nullptr;
      if (op_.has_records) {
        cache_kernels().cache_record(key, value, shape, record(place));
      } else {
        cache_kernels().cache_token(key, value, shape, place % kPageTokens,
                                    head_share(place / kPageTokens));
      }
    }
  }

  void prepare_queries(float* queries) const {
    for (int row = 0; row < rows(); ++row) {
      const float* query = op_.queries[batch_row(row)] + head(row) * op_.shape.key_size;
      cache_kernels().prepare_query(query, op_.scale, op_.shape, row, queries);
    }
  }

  // Fills `shares` from the start of a piece's segment, and returns those that the piece reads.
  std::span<const uint8_t*> list_pages(int piece, const uint8_t** shares) const {
    const int first = segment(piece) * kSegmentPages;
    const int end = ceil_div(seen(piece, span_.tokens - 1).end, kPageTokens) - first;
    const int count = std::clamp(end, 0, kSegmentPages);
    for (int page = 0; page < count; ++page) shares[page] = head_share(first + page);
    return {shares + std::clamp(seen(piece, 0).begin / kPageTokens - first, 0, count),
            shares + count};
  }

  // Makes the pages that a piece reads, in `room`, from their records.
  void gather_pages(int piece, uint8_t* room, const uint8_t** pages) const {
    const size_t page_bytes = gathered_page_bytes(op_);
    for (int page = 0; page < kSegmentPages; ++page) pages[page] = room + page * page_bytes;
    const int start = segment(piece) * kSegmentTokens;
    const int begin = std::max(start, seen(piece, 0).begin),
              end = seen(piece, span_.tokens - 1).end;
    if (begin >= end) return;
    const int first_page = (begin - start) / kPageTokens;
    const int end_page = std::min(kSegmentPages, ceil_div(end - start, kPageTokens));
    // The nearest visible record stands in for one that no row sees.
    const uint8_t* records[kSegmentTokens + kPageTokens];
    for (int i = first_page * kPageTokens; i < (end_page + 1) * kPageTokens; ++i) {
      const int index = std::clamp(start + i, begin, end - 1);
      records[i] = record(op_.indices.data ? span_.chosen[index] : index);
    }
    for (int page = first_page; page < end_page; ++page) {
      cache_kernels().gather_page(records + page * kPageTokens, op_.shape,
                                  room + page * page_bytes);
    }
  }

  void attend(int piece, const float* queries, const uint8_t* const* pages, const NextPages& next,
              AttentionRow* views, float* partials) const {
    const int start = segment(piece) * kSegmentTokens;
    const int distances = op_.distances;
    for (int token = 0, row = 0; token < span_.tokens; ++token) {
      const Range range = seen(piece, token);
      for (int head = first_head_; head < first_head_ + heads_; ++head) {
        views[row++] = {
            .begin = std::clamp(range.begin - start, 0, kSegmentTokens),
            .end = std::clamp(range.end - start, 0, kSegmentTokens),
            .position = span_.first_position + token - start,
            .slope = op_.slopes.empty() ? 0 : op_.slopes[head],
            .biases = distances ? &op_.distance_biases[head * distances + distances / 2] : nullptr,
        };
      }
    }
    cache_kernels().attend({rows(), op_.shape.key_dim, op_.shape.value_dim, queries, views, pages,
                            op_.softcap, distances / 2, next, partials});
  }

  void merge(const float* partials, float* totals, Range rows) const {
    for (int row = rows.begin; row < rows.end; ++row) {
      kernels_.merge_partial(partials + row * partial_size(), op_.shape.value_dim,
                             totals + row * partial_size());
    }
  }

  void finish(float* totals, Range rows) const {
    const int size = op_.shape.value_size, dim = op_.shape.value_dim;
    for (int row = rows.begin; row < rows.end; ++row) {
      float* total = totals + row * partial_size();
      float &peak = total[dim], &mass = total[dim + 1];
      if (!op_.sink_logits.empty()) mass += std::exp(op_.sink_logits[head(row)] - peak);
      if (mass == 0) mass = 1;  // A query that sees nothing gives zeros.
      cache_kernels().finish(total, op_.shape, op_.out[batch_row(row)] + head(row) * size);
    }
  }

 private:
  const CacheKernels& cache_kernels() const {
    return kernels_.cache[static_cast<int>(op_.cache_format)];
  }
  bool is_sinks(int piece) const { return op_.sinks > 0 && piece == 0; }
  int segment(int piece) const {
    return is_sinks(piece) ? 0 : span_.first_segment + piece - (op_.sinks > 0);
  }
  Range seen(int piece, int token) const {
    const Range range = visible(op_, span_, token);
    return is_sinks(piece) ? Range{0, std::min(op_.sinks, range.begin)} : range;
  }
  int partial_size() const { return op_.shape.value_dim + kPartialExtra; }
  uint8_t* head_share(int page) const {
    return op_.cache.page(span_.pages[page]) + kv_head_ * op_.head_share();
  }
  uint8_t* record(int place) const {
    return head_share(place / kPageTokens) + place % kPageTokens * op_.token_bytes;
  }
  int batch_row(int row) const { return span_.first_row + row / heads_; }
  int head(int row) const { return first_head_ + row % heads_; }

  const Attention& op_;
  const Kernels& kernels_;
  const Span& span_;
  int kv_head_;
  int first_head_;
  int heads_;
};

// One call of the operation. All ways of dividing it do the same arithmetic in the same order.
// backends/cpu/footprint.py counts its memory.
class AttentionRun {
 public:
  AttentionRun(const Attention& op, Device& device, std::vector<Span> spans)
      : op_(op), device_(device), spans_(std::move(spans)) {
    if (op.indices.data) choose_all_places();
    list_items();
    for (const HeadWork& work : items_) most_rows_ = std::max(most_rows_, work.rows());
    slot_bytes_ = std::max(most_rows_, kQueryTile) * row_bytes();
    own_bytes_ = gathered_bytes() + slot_bytes_ + most_rows_ * kViewBytes;
    workers_ = device.workers_for(own_bytes_ + kResultSlots * slot_bytes_);
  }

  // In a tree of drafts, sequences read what others write.
  void run(bool is_tree) {
    const bool few_tasks = items() < kTasksPerThread * workers_;
    const bool long_context = std::ranges::max(spans_, {}, &Span::pieces).pieces > 1;
    const bool splits = few_tasks && long_context && workers_ > 1;
    // A sequence's spans read what its others write. Where each has one, and its heads are not
    // divided, a task writes for itself.
    const bool are_apart = items_.size() == spans_.size() * op_.kv_heads &&
                           std::ranges::adjacent_find(spans_, {}, &Span::pages) == spans_.end();
    const bool tasks_write = op_.keys.data && op_.queries.data && are_apart && !splits && !is_tree;
    if (op_.keys.data && !tasks_write) {
      device_.pool.run(items(), [&](int item, int) { items_[item].cache_tokens(); });
    }
    if (op_.queries.data) splits ? run_by_piece() : run_by_head(tasks_write);
  }

 private:
  struct Wave {
    int begin, end;  // of its tasks
    int carry;       // the slot with the totals of an item that began before it
  };

  // A whole cache line for each row keeps all that follows aligned.
  static constexpr size_t kViewBytes = 64;
  static_assert(sizeof(AttentionRow) <= kViewBytes);

  int threads() const { return device_.pool.size(); }
  int items() const { return static_cast<int>(items_.size()); }

  size_t gathered_bytes() const { return kSegmentPages * gathered_page_bytes(op_); }
  size_t row_bytes() const {
    return (std::max(op_.shape.key_dim, op_.shape.value_dim) + kPartialExtra) * sizeof(float);
  }

  void choose_all_places() {
    const size_t width = op_.indices.width;
    places_ = std::make_unique_for_overwrite<int32_t[]>(spans_.size() * width);
    device_.pool.for_rows(static_cast<int>(spans_.size()), [&](int span) {
      choose_places(op_, spans_[span], &places_[span * width]);
    });
  }

  // Latent attention has one key-value head, so its query heads are divided to occupy the threads.
  int gathering_rows() const {
    int64_t pieces = 0;
    for (const Span& span : spans_) pieces += int64_t(span.pieces) * span.tokens * op_.heads();
    const int wanted_tasks = threads() == 1 ? 1 : 2 * threads();
    const int64_t units = pieces / wanted_tasks / kFewestGatheringRows + 1;
    return std::min<int64_t>(kMostGatheringRows, units * kFewestGatheringRows);
  }

  // The most query rows of a task whose memory a thread may have.
  int fitting_rows() const {
    const size_t room = std::max(device_.scratch_per_thread(), gathered_bytes()) - gathered_bytes();
    return std::max<size_t>(kFewestGatheringRows, room / (kWorkerSlots * row_bytes() + kViewBytes));
  }

  void list_items() {
    const int rows = op_.has_records ? std::min(gathering_rows(), fitting_rows()) : fitting_rows();
    items_.reserve(spans_.size() * op_.kv_heads);
    for (int kv_head = 0; kv_head < op_.kv_heads; ++kv_head) {
      for (const Span& span : spans_) {
        const int step = std::max(1, rows / span.tokens);
        int first = 0;
        do {
          const int heads = std::min(step, op_.sharing - first);
          items_.emplace_back(op_, device_.kernels, span, kv_head, first, heads);
        } while ((first += step) < op_.sharing);
      }
    }
  }

  // Each worker's own memory holds its gathered pages, queries and views. Slots of results follow.
  void reserve(size_t result_slots) {
    memory_ = device_.scratch.reserve<uint8_t>(workers_ * own_bytes_ + result_slots * slot_bytes_);
  }
  uint8_t* own_memory(int worker) const { return memory_ + worker * own_bytes_; }
  float* queries(int worker) const {
    return reinterpret_cast<float*>(own_memory(worker) + gathered_bytes());
  }
  AttentionRow* views(int worker) const {
    return reinterpret_cast<AttentionRow*>(own_memory(worker) + gathered_bytes() + slot_bytes_);
  }
  float* results(int slot) const {
    return reinterpret_cast<float*>(own_memory(workers_) + slot * slot_bytes_);
  }

  void attend(int item, int piece, int worker, float* partials) const {
    const HeadWork& work = items_[item];
    const uint8_t *pages[kSegmentPages], *next_pages[kSegmentPages];
    if (op_.has_records) {
      work.gather_pages(piece, own_memory(worker), pages);
    } else {
      work.list_pages(piece, pages);
    }
    const auto next = list_next_pages(item, piece, next_pages);
    work.attend(piece, queries(worker), pages,
                {next.data(), int(next.size()), int(op_.head_share())}, views(worker), partials);
  }

  // A worker mostly takes its tasks in order. Sparse attention reads only parts of pages.
  std::span<const uint8_t*> list_next_pages(int item, int piece, const uint8_t** shares) const {
    if (op_.indices.data) return {};
    if (piece + 1 < items_[item].pieces()) return items_[item].list_pages(piece + 1, shares);
    return item + 1 < items() ? items_[item + 1].list_pages(0, shares) : std::span(shares, 0);
  }

  void run_by_head(bool writes) {
    reserve(workers_ * kResultSlots);
    device_.pool.run(items(), workers_, [&](int item, int worker) {
      const HeadWork& work = items_[item];
      float *totals = results(worker * kResultSlots),
            *partials = results(worker * kResultSlots + 1);
      if (writes) work.cache_tokens();
      work.prepare_queries(queries(worker));
      attend(item, 0, worker, totals);
      for (int piece = 1; piece < work.pieces(); ++piece) {
        attend(item, piece, worker, partials);
        work.merge(partials, totals, {0, work.rows()});
      }
      work.finish(totals, {0, work.rows()});
    });
  }

  // A task is one piece of one item. The tasks run in waves, so that the memory of their partial
  // results does not grow with the context. An item's first piece starts its totals.
  void run_by_piece() {
    first_task_ = {0};
    for (const HeadWork& work : items_) first_task_.push_back(first_task_.back() + work.pieces());
    const int tasks = first_task_.back();
    const size_t room = std::max(device_.scratch_per_thread(), own_bytes_) - own_bytes_;
    const size_t slots =
        std::max<size_t>(kResultSlots, std::min(kWaitingBytes, room) / slot_bytes_);
    const int wave_size = std::min<size_t>(tasks, workers_ * slots);
    reserve(kCarrySlots + wave_size);
    std::vector<int> prepared_items(workers_, -1);
    Wave wave{};
    for (int first = 0; first < tasks; first += wave_size) {
      wave = {first, std::min(tasks, first + wave_size), wave.carry};
      device_.pool.run(wave.end - first, workers_, [&](int index, int worker) {
        const int item = item_of(first + index), piece = first + index - first_task_[item];
        if (std::exchange(prepared_items[worker], item) != item) {
          items_[item].prepare_queries(queries(worker));
        }
        attend(item, piece, worker, piece == 0 ? totals(item, wave) : results(kCarrySlots + index));
      });
      merge(wave);
      if (first_task_[item_of(wave.end - 1)] >= first) wave.carry = 1 - wave.carry;
    }
  }

  float* totals(int item, const Wave& wave) const {
    if (first_task_[item] < wave.begin) return results(wave.carry);
    if (first_task_[item + 1] > wave.end) return results(1 - wave.carry);
    return results(kCarrySlots + first_task_[item] - wave.begin);
  }

  void merge(const Wave& wave) const {
    const int first_item = item_of(wave.begin), end_item = item_of(wave.end - 1) + 1;
    const int groups = ceil_div(most_rows_, kRowsPerMerge);
    device_.pool.run((end_item - first_item) * groups, [&](int index, int) {
      const int item = first_item + index / groups, row = index % groups * kRowsPerMerge;
      const HeadWork& work = items_[item];
      const Range rows = {row, std::min(work.rows(), row + kRowsPerMerge)};
      const int end = std::min(wave.end, first_task_[item + 1]);
      for (int task = std::max(wave.begin, first_task_[item] + 1); task < end; ++task) {
        work.merge(results(kCarrySlots + task - wave.begin), totals(item, wave), rows);
      }
      if (end == first_task_[item + 1]) work.finish(totals(item, wave), rows);
    });
  }

  int item_of(int task) const {
    return static_cast<int>(std::ranges::upper_bound(first_task_, task) - first_task_.begin() - 1);
  }

  const Attention& op_;
  Device& device_;
  std::vector<Span> spans_;
  std::unique_ptr<int32_t[]> places_;  // [span][index], for the mask `indices`
  std::vector<HeadWork> items_;
  std::vector<int> first_task_;  // of each item, then the number of tasks
  int most_rows_ = 0;
  size_t slot_bytes_;
  size_t own_bytes_;  // of each worker
  int workers_;
  uint8_t* memory_ = nullptr;
};

void run_with_cache(const Attention& op, Device& device, const Batch& batch) {
  const bool is_tree = !batch.extra_pages.empty();
  if (is_tree && op.keys.data) {
    const std::vector<Span> extra = extra_spans_of(batch, op.cache.group);
    device.pool.run(op.kv_heads, [&](int kv_head, int) {
      for (const Span& span : extra) HeadWork(op, device.kernels, span, kv_head).cache_tokens();
    });
  }
  AttentionRun(op, device, spans_of(op, batch, nullptr)).run(is_tree);
}

Attention with_kv_heads(Attention op, Range heads) {
  const int count = heads.end - heads.begin, first_query = heads.begin * op.sharing;
  const auto own = [&](Rows all, int head_width) {
    return all.columns(heads.begin * head_width, count * head_width);
  };
  op.kv_heads = count;
  op.keys = own(op.keys, op.shape.key_size);
  op.values = own(op.values, op.shape.value_size);
  op.queries = own(op.queries, op.sharing * op.shape.key_size);
  op.out = own(op.out, op.sharing * op.shape.value_size);
  const auto drop_first = [](std::vector<float>& values, int dropped) {
    if (!values.empty()) values.erase(values.begin(), values.begin() + dropped);
  };
  drop_first(op.slopes, first_query);
  drop_first(op.distance_biases, first_query * op.distances);
  if (!op.sink_logits.empty()) op.sink_logits = op.sink_logits.subspan(first_query);
  return op;
}

// Attention that keeps nothing beyond its batch, as an encoder's. A slice is some key-value heads,
// or some of the queries of one. It fills a temporary cache with the keys and values that it reads.
class UncachedRun {
 public:
  UncachedRun(const Attention& op, Device& device, const Batch& batch)
      : op_(op), device_(device), pages_(batch.tokens.size() / kPageTokens + batch.sequences()) {
    std::iota(pages_.begin(), pages_.end(), 0);
    spans_ = spans_of(op, batch, pages_.data());
  }

  void run() const { run({0, op_.kv_heads}, spans_); }

  bool run_slice(int slice) const {
    const int64_t most_work = kSliceWork * device_.pool.size(), work = head_work() + 1;
    const int heads = std::clamp<int64_t>(most_work / work, 1, op_.kv_heads);
    const int64_t spans = spans_.size();
    const int parts = std::min(work / most_work, spans / kFewestSliceSpans) + 1;
    const int slices = ceil_div(op_.kv_heads, heads) * parts;
    if (slice >= slices) return false;
    const int first_head = slice / parts * heads, part = slice % parts;
    run({first_head, std::min(op_.kv_heads, first_head + heads)},
        {spans_.begin() + spans * part / parts, spans_.begin() + spans * (part + 1) / parts});
    return slice + 1 < slices;
  }

 private:
  // With so many queries, filling the cache again for each slice costs a few percent.
  static constexpr int kFewestSliceSpans = 2048 / kUncachedSpanTokens;

  // The multiplications of one key-value head.
  int64_t head_work() const {
    int64_t pieces = 0;
    for (const Span& span : spans_) pieces += int64_t(span.pieces) * span.tokens;
    return pieces * kSegmentTokens * op_.sharing * (op_.shape.key_dim + op_.shape.value_dim);
  }

  void run(Range kv_heads, std::span<const Span> queried) const {
    if (queried.empty()) return;
    Attention op = with_kv_heads(op_, kv_heads);
    op.cache.page_stride = op.kv_heads * op.head_share();
    op.cache.data =
        device_.temporary_kv_cache.reserve<uint8_t>(pages_.size() * op.cache.page_stride);
    // All the spans of the queries' sequences, whose pages rise.
    const auto first = std::ranges::lower_bound(spans_, queried.front().pages, {}, &Span::pages);
    const auto end = std::ranges::upper_bound(spans_, queried.back().pages, {}, &Span::pages);
    device_.pool.run((end - first) * op.kv_heads, [&](int task, int) {
      HeadWork(op, device_.kernels, first[task / op.kv_heads], task % op.kv_heads).cache_tokens();
    });
    op.keys = {};
    AttentionRun(op, device_, {queried.begin(), queried.end()}).run(false);
  }

  const Attention& op_;
  Device& device_;
  std::vector<int32_t> pages_;
  std::vector<Span> spans_;
};

// The batch with each run of one token type as a sequence, as far as `UncachedRun` reads it.
Batch windows_as_sequences(const Batch& batch) {
  Batch windows;
  windows.tokens = batch.tokens;
  const std::vector<int32_t>& types = batch.token_types;
  for (int sequence = 0; sequence < batch.sequences(); ++sequence) {
    const int first = batch.row_starts[sequence];
    for (int row = first; row < batch.row_starts[sequence + 1]; ++row) {
      const bool is_new = row == first || (!types.empty() && types[row] != types[row - 1]);
      if (is_new) windows.row_starts.push_back(row);
    }
  }
  windows.past_lens.resize(windows.row_starts.size());
  windows.row_starts.push_back(batch.row_starts.back());
  return windows;
}

// T5's relative position bias: expands a weight of [bucket][head] to [head][distance].
std::vector<float> read_distance_biases(InstructionReader& in, int heads) {
  const Vector table = in.optional_vector("distance_weight");
  if (table.empty()) return {};
  require(heads > 0 && table.size() % heads == 0, "each head needs a bias in each bucket");
  const auto buckets = in.fields.integers("distance_buckets", 0, int(table.size() / heads) - 1);
  require(buckets.size() % 2 == 1 && buckets.size() * heads <= size_t(kLargestSide),
          "the distances must reach as far back as ahead");
  std::vector<float> biases;
  for (int head = 0; head < heads; ++head) {
    for (int bucket : buckets) biases.push_back(table[bucket * heads + head]);
  }
  return biases;
}

HeadShape read_head_shape(Record& fields) {
  const int key_size = fields.integer("head_size", 1, kLargestHead);
  const bool values_in_keys = fields.flag("values_in_keys");
  const int value_size = fields.integer("value_size", 1, values_in_keys ? key_size : kLargestHead);
  return {key_size, value_size, padded(key_size), padded(value_size), values_in_keys};
}

void read_mask(InstructionReader& in, Attention& op) {
  op.mask = in.fields.choice<MaskKind>(
      "mask", {"causal", "bidirectional", "cross", "chunk", "indices", "spans"});
  op.window = in.fields.integer("window");
  op.sinks = in.fields.integer("sinks", 0, kSegmentTokens);
  require(op.mask != MaskKind::cross || op.window == 0, "cross-attention takes no window");
  require(op.mask != MaskKind::chunk || op.window > 0, "chunked attention needs a window");
  if (op.mask != MaskKind::indices) return;
  op.indices = in.integer_value("mask_input");
  require(op.window == 0 && op.sinks == 0 && op.slopes.empty() && op.distances == 0,
          "sparse attention takes nothing that depends on distances");
}

void read_cache(InstructionReader& in, Attention& op, bool has_cache) {
  const HeadShape& shape = op.shape;
  if (!has_cache || in.fields.has("keys")) {
    op.keys = in.value("keys", op.kv_heads * shape.key_size);
    if (!shape.values_in_keys) op.values = in.value("values", op.kv_heads * shape.value_size);
  }
  op.cache_format =
      has_cache ? in.state_group().format : read_cache_format(in.fields, "temporary_format");
  require(has_cache || op.cache_format == CacheFormat::f16 || op.cache_format == CacheFormat::q16,
          "a temporary cache has 16 bits");
  op.has_records = in.fields.flag("has_records");
  require(op.has_records || !(shape.values_in_keys || op.indices.data),
          "latent and sparse attention need a cache of records");
  op.has_records |= op.cache_format == CacheFormat::q4;
  op.token_bytes = stored_bytes(op.cache_format, shape.key_dim);
  if (!shape.values_in_keys) op.token_bytes += stored_bytes(op.cache_format, shape.value_dim);
  if (has_cache) op.cache = in.kv_cache(op.kv_heads * op.head_share());
  in.limits.needs_whole_sequences |= !has_cache;
}

Instruction load_attention(InstructionReader& in) {
  Attention op{};
  op.shape = read_head_shape(in.fields);
  op.kv_heads = in.fields.integer("kv_heads", 1, kLargestHead);
  op.scale = in.fields.number("scale");
  op.softcap = in.fields.number("softcap");

  const int key_width = op.kv_heads * op.shape.key_size;
  op.queries = in.optional_value("queries");
  op.sharing = op.queries.width / key_width;
  require(op.queries.width % key_width == 0 && op.heads() <= kLargestHead, "queries of ",
          op.queries.width, " columns do not make heads of ", op.shape.key_size, " for ",
          op.kv_heads, " keys");
  op.out = op.queries.data ? in.value("out", op.heads() * op.shape.value_size) : in.value("out");

  const size_t heads = op.heads();
  op.slopes = in.fields.numbers("slopes");
  require(op.slopes.empty() || op.slopes.size() == heads, "each head needs a slope");
  op.sink_logits = in.optional_vector("sink_logits");
  require(op.sink_logits.empty() || op.sink_logits.size() == heads, "each head needs a sink logit");
  op.distance_biases = read_distance_biases(in, op.heads());
  op.distances = static_cast<int>(op.distance_biases.size() / std::max<size_t>(1, heads));

  const bool has_cache = in.fields.has("state");
  read_mask(in, op);
  read_cache(in, op, has_cache);

  if (in.rows == RowSet::outputs) {
    require(op.queries.data && !op.keys.data && op.mask == MaskKind::causal,
            "the operation needs a row for each token, unless it only reads a cache causally");
    return [=, &device = in.device](const Batch& batch) {
      if (!batch.out_rows.empty()) AttentionRun(op, device, output_spans_of(op, batch)).run(false);
    };
  }
  if (has_cache) {
    return [=, &device = in.device](const Batch& batch) { run_with_cache(op, device, batch); };
  }
  const bool has_windows = in.fields.has("has_windows") && in.fields.flag("has_windows");
  const auto run_of = [=, &device = in.device](const Attention& op, const Batch& batch) {
    return has_windows ? UncachedRun(op, device, windows_as_sequences(batch))
                       : UncachedRun(op, device, batch);
  };
  in.sliced = [=](const Batch& batch, int slice) { return run_of(op, batch).run_slice(slice); };
  return [=](const Batch& batch) { run_of(op, batch).run(); };
}

}  // namespace

const Operations kAttentionOperations = {{"attention", load_attention}};

}  // namespace tokenmill
