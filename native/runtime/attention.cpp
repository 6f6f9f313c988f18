#include "runtime/attention.h"

#include <algorithm>
#include <numeric>
#include <vector>

namespace tokenmill {
namespace {

// With fewer tasks than this for each thread, long contexts are split by piece.
constexpr int kTasksPerThread = 8;

struct Range {
  int begin;
  int end;
};

// Consecutive tokens of one sequence that fall in the same page.
struct Span {
  const int32_t* pages;
  int first_row;
  int first_position;
  int tokens;
  int source_length;
  int length;  // of the whole sequence
  // What the span attends to is computed in pieces: the sinks, if any, then segments.
  int first_segment = 0;
  int pieces = 0;
};

Range visible(const Attention& op, const Span& span, int token) {
  if (op.reach == Reach::whole) return {0, span.length};
  if (op.reach == Reach::source) return {0, span.source_length};
  const int end = span.first_position + token + 1;
  return {std::max(span.source_length, op.window ? end - op.window : 0), end};
}

std::vector<Span> spans_of(const Attention& op, const Batch& batch, const int32_t* own_pages) {
  std::vector<Span> spans;
  for (int sequence = 0; sequence < batch.sequences(); ++sequence) {
    const int32_t* pages = own_pages ? own_pages : batch.page_tables[op.state_group][sequence];
    const int source = batch.source_lens.empty() ? 0 : batch.source_lens[sequence];
    int position = batch.past_lens[sequence];
    const int length = position + batch.rows_of(sequence);
    for (int row = batch.row_starts[sequence]; position < length;) {
      const int tokens = std::min(length - position, kPageTokens - position % kPageTokens);
      Span& span = spans.emplace_back(Span{pages, row, position, tokens, source, length});
      span.first_segment = visible(op, span, 0).begin / kSegmentTokens;
      const int end = std::max(1, visible(op, span, tokens - 1).end);
      span.pieces = (op.sinks > 0) + ceil_div(end, kSegmentTokens) - span.first_segment;
      row += tokens;
      position += tokens;
    }
    if (own_pages) own_pages += ceil_div(length, kPageTokens);
  }
  return spans;
}

// A span of one token for each of the batch's extra pages. It serves only to write that page.
std::vector<Span> extra_spans_of(const Batch& batch, int state_group) {
  const PageTable& extra = batch.extra_pages[state_group];
  std::vector<Span> spans;
  for (int sequence = 0; sequence < batch.sequences(); ++sequence) {
    for (int token = 0; token < batch.rows_of(sequence); ++token) {
      const int row = batch.row_starts[sequence] + token;
      const int slot = (batch.past_lens[sequence] + token) % kPageTokens;
      for (const int32_t& page : std::span(extra[row], extra.columns)) {
        if (page >= 0) spans.push_back({&page, row, slot, 1, 0, 0});
      }
    }
  }
  return spans;
}

// The work for one span and one key-value head. Its query rows are ordered [token][shared head].
class HeadWork {
 public:
  HeadWork(const Attention& op, const Kernels& kernels, const Span& span, int kv_head)
      : op_(op), kernels_(kernels), span_(span), kv_head_(kv_head) {}

  void cache_tokens() const {
    uint8_t* page = head_share(span_.first_position / kPageTokens);
    for (int token = 0; token < span_.tokens; ++token) {
      const int row = span_.first_row + token;
      const int column = kv_head_ * op_.head_size;
      cache_kernels().cache_token(op_.keys[row] + column, op_.values[row] + column, op_.head_size,
                                  op_.dim(), (span_.first_position + token) % kPageTokens, page);
    }
  }

  void gather_queries(float* queries) const {
    for (int row = 0; row < rows(); ++row, queries += op_.dim()) {
      kernels_.activate(Activation::identity, head_in(op_.queries, row), op_.head_size, op_.scale,
                        1, queries);
      std::fill(queries + op_.head_size, queries + op_.dim(), 0.0f);
    }
  }

  // Fills `pages` with as many as fit of those that a piece reads.
  void list_pages(int piece, std::span<const uint8_t*> pages) const {
    const int first = segment(piece) * kSegmentPages;
    const int count = ceil_div(seen(piece, span_.tokens - 1).end, kPageTokens) - first;
    for (int page = 0; page < std::min<int>(count, pages.size()); ++page)
      pages[page] = head_share(first + page);
  }

  void attend(int piece, const float* queries, const uint8_t* const* next_pages,
              AttentionRow* views, float* partials) const {
    const int start = segment(piece) * kSegmentTokens;
    const int distances = static_cast<int>(op_.distance_biases.size()) / op_.heads();
    for (int token = 0, row = 0; token < span_.tokens; ++token) {
      const Range range = seen(piece, token);
      for (int head = kv_head_ * sharing_; head < (kv_head_ + 1) * sharing_; ++head) {
        views[row++] = {
            .begin = std::clamp(range.begin - start, 0, kSegmentTokens),
            .end = std::clamp(range.end - start, 0, kSegmentTokens),
            .position = span_.first_position + token - start,
            .slope = op_.slopes.empty() ? 0 : op_.slopes[head],
            .biases = distances ? &op_.distance_biases[head * distances + distances / 2] : nullptr,
        };
      }
    }
    const uint8_t* pages[kSegmentPages];
    list_pages(piece, pages);
    cache_kernels().attend({rows(), op_.dim(), queries, views, pages, op_.softcap, distances / 2,
                            next_pages, partials});
  }

  void merge(const float* partials, float* totals) const {
    for (int row = 0; row < rows(); ++row) {
      kernels_.merge_partial(partials + row * partial_size(), op_.dim(),
                             totals + row * partial_size());
    }
  }

  void finish(const float* totals) const {
    for (int row = 0; row < rows(); ++row) {
      kernels_.finish_attention(totals + row * partial_size(), op_.dim(), op_.head_size,
                                head_in(op_.out, row));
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
  int rows() const { return span_.tokens * sharing_; }
  int partial_size() const { return op_.dim() + kPartialExtra; }
  uint8_t* head_share(int page) const {
    return op_.cache.data + span_.pages[page] * op_.cache.page_stride + kv_head_ * op_.head_share();
  }
  float* head_in(const Rows& operand, int row) const {
    const int head = kv_head_ * sharing_ + row % sharing_;
    return operand[span_.first_row + row / sharing_] + head * op_.head_size;
  }

  const Attention& op_;
  const Kernels& kernels_;
  const Span& span_;
  int kv_head_;
  int sharing_ = op_.heads() / op_.kv_heads;
};

// One call of the operation. Both ways of dividing it do the same arithmetic in the same order.
class AttentionRun {
 public:
  AttentionRun(const Attention& op, Device& device, std::vector<Span> spans)
      : op_(op), device_(device), spans_(std::move(spans)) {
    const int most_rows =
        std::ranges::max(spans_, {}, &Span::tokens).tokens * op.heads() / op.kv_heads;
    slot_size_ = size_t(most_rows) * (op.dim() + kPartialExtra);
  }

  // In a tree of drafts, sequences read what others write.
  void run(bool is_tree) {
    const bool few_tasks = items() < kTasksPerThread * device_.pool.size();
    const bool long_context = std::ranges::max(spans_, {}, &Span::pieces).pieces > 1;
    const bool splits = few_tasks && long_context && device_.pool.size() > 1;
    // A sequence's spans read what its others write. Where each has one, a task writes for itself.
    const bool are_apart = std::ranges::adjacent_find(spans_, {}, &Span::pages) == spans_.end();
    const bool tasks_write = op_.keys.data && op_.queries.data && are_apart && !splits && !is_tree;
    if (op_.keys.data && !tasks_write) {
      device_.pool.run(items(), [&](int item, int) { work(item).cache_tokens(); });
    }
    if (op_.queries.data) splits ? run_by_piece() : run_by_head(tasks_write);
  }

 private:
  // Each worker's working memory, in slots.
  enum Slot { kQueries, kViews, kPartials, kTotals, kWorkerSlots };

  int items() const { return static_cast<int>(spans_.size()) * op_.kv_heads; }
  const Span& span(int item) const { return spans_[item % spans_.size()]; }
  HeadWork work(int item) const {
    return {op_, device_.kernels, span(item), static_cast<int>(item / spans_.size())};
  }
  void reserve(size_t shared_slots) {
    const size_t slots = device_.pool.size() * kWorkerSlots + shared_slots;
    memory_ = device_.scratch.reserve<float>(slots * slot_size_);
  }
  float* slot(int worker, int index) const {
    return memory_ + (size_t(worker) * kWorkerSlots + index) * slot_size_;
  }
  float* shared_slot(int index) const { return slot(device_.pool.size(), index); }
  void attend(int item, int piece, int worker, float* partials) const {
    static_assert(sizeof(AttentionRow) <= kPartialExtra * sizeof(float));
    auto* views = reinterpret_cast<AttentionRow*>(slot(worker, kViews));
    // A worker mostly takes its tasks in order.
    const uint8_t* next_pages[kPagesAhead];
    std::ranges::fill(next_pages, op_.cache.data);
    if (piece + 1 < span(item).pieces) {
      work(item).list_pages(piece + 1, next_pages);
    } else if (item + 1 < items()) {
      work(item + 1).list_pages(0, next_pages);
    }
    work(item).attend(piece, slot(worker, kQueries), next_pages, views, partials);
  }

  void run_by_head(bool writes) {
    reserve(0);
    device_.pool.run(items(), [&](int item, int worker) {
      const HeadWork head = work(item);
      if (writes) head.cache_tokens();
      head.gather_queries(slot(worker, kQueries));
      attend(item, 0, worker, slot(worker, kTotals));
      for (int piece = 1; piece < span(item).pieces; ++piece) {
        attend(item, piece, worker, slot(worker, kPartials));
        head.merge(slot(worker, kPartials), slot(worker, kTotals));
      }
      head.finish(slot(worker, kTotals));
    });
  }

  void run_by_piece() {
    std::vector<int> first_task = {0};
    for (int item = 0; item < items(); ++item) {
      first_task.push_back(first_task.back() + span(item).pieces);
    }
    reserve(first_task.back());
    device_.pool.run(first_task.back(), [&](int task, int worker) {
      const int item =
          static_cast<int>(std::ranges::upper_bound(first_task, task) - first_task.begin() - 1);
      const HeadWork head = work(item);
      head.gather_queries(slot(worker, kQueries));
      attend(item, task - first_task[item], worker, shared_slot(task));
    });
    device_.pool.run(items(), [&](int item, int) {
      const HeadWork head = work(item);
      float* totals = shared_slot(first_task[item]);
      for (int task = first_task[item] + 1; task < first_task[item + 1]; ++task) {
        head.merge(shared_slot(task), totals);
      }
      head.finish(totals);
    });
  }

  const Attention& op_;
  Device& device_;
  std::vector<Span> spans_;
  size_t slot_size_;
  float* memory_ = nullptr;
};

}  // namespace

void Attention::run(Device& device, const Batch& batch) const {
  if (state_group >= 0) {
    const bool is_tree = !batch.extra_pages.empty();
    if (is_tree && keys.data) {
      const std::vector<Span> extra = extra_spans_of(batch, state_group);
      device.pool.run(kv_heads, [&](int kv_head, int) {
        for (const Span& span : extra)
          HeadWork(*this, device.kernels, span, kv_head).cache_tokens();
      });
    }
    return AttentionRun(*this, device, spans_of(*this, batch, nullptr)).run(is_tree);
  }
  std::vector<int32_t> pages(batch.count(RowSet::tokens) / kPageTokens + batch.sequences());
  std::iota(pages.begin(), pages.end(), 0);
  Attention own = *this;
  own.cache.page_stride = kv_heads * head_share();
  own.cache.data = device.passing_cache.reserve<uint8_t>(pages.size() * own.cache.page_stride);
  AttentionRun(own, device, spans_of(own, batch, pages.data())).run(false);
}

}  // namespace tokenmill
