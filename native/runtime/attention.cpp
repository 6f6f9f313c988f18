#include "runtime/attention.h"

#include <algorithm>
#include <vector>

namespace tokenmill {
namespace {

// With fewer tasks than this for each thread, long contexts are split by segment.
constexpr int kTasksPerThread = 8;

// Consecutive tokens of one sequence that fall in the same page.
struct Span {
  const int32_t* pages;
  int first_row;
  int first_position;
  int tokens;

  int segments() const { return first_position / kSegmentTokens + 1; }
};

std::vector<Span> spans_of(const Batch& batch, const PageTable& table) {
  std::vector<Span> spans;
  for (int sequence = 0; sequence < batch.sequences(); ++sequence) {
    int position = batch.past_lens[sequence];
    for (int row = batch.row_starts[sequence]; row < batch.row_starts[sequence + 1];) {
      const int tokens =
          std::min(batch.row_starts[sequence + 1] - row, kPageTokens - position % kPageTokens);
      spans.push_back({table[sequence], row, position, tokens});
      row += tokens;
      position += tokens;
    }
  }
  return spans;
}

// The work for one span and one key-value head. Its query rows are ordered [token][shared head].
class HeadWork {
 public:
  HeadWork(const Attention& op, const Kernels& kernels, const Span& span, int kv_head)
      : op_(op), kernels_(kernels), span_(span), kv_head_(kv_head) {}

  int rows() const { return span_.tokens * sharing(); }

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
      const float* query = head_in(op_.queries, row);
      for (int i = 0; i < op_.head_size; ++i) queries[i] = query[i] * op_.scale;
      std::fill(queries + op_.head_size, queries + op_.dim(), 0.0f);
    }
  }

  void attend(int segment, const float* queries, int* visible, float* partials) const {
    const int start = segment * kSegmentTokens;
    for (int row = 0; row < rows(); ++row) {
      visible[row] = std::min(kSegmentTokens, span_.first_position + row / sharing() + 1 - start);
    }
    const uint8_t* pages[kSegmentPages];
    for (int page = 0; page < ceil_div(visible[0], kPageTokens); ++page) {
      pages[page] = head_share(segment * kSegmentPages + page);
    }
    cache_kernels().attend({rows(), op_.dim(), queries, visible, pages, partials});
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
  int sharing() const { return op_.queries.width / op_.keys.width; }
  int partial_size() const { return op_.dim() + kPartialExtra; }
  uint8_t* head_share(int page) const {
    return op_.cache.data + span_.pages[page] * op_.cache.page_stride + kv_head_ * op_.head_share();
  }
  float* head_in(const Rows& operand, int row) const {
    const int head = kv_head_ * sharing() + row % sharing();
    return operand[span_.first_row + row / sharing()] + head * op_.head_size;
  }

  const Attention& op_;
  const Kernels& kernels_;
  const Span& span_;
  int kv_head_;
};

// One call of the operation. Both ways of dividing it do the same arithmetic in the same order.
class AttentionRun {
 public:
  AttentionRun(const Attention& op, Device& device, const Batch& batch)
      : op_(op), device_(device), spans_(spans_of(batch, batch.page_tables[op.state_group])) {
    const int most_rows =
        std::ranges::max(spans_, {}, &Span::tokens).tokens * op.heads() / op.kv_heads();
    slot_size_ = size_t(most_rows) * (op.dim() + kPartialExtra);
  }

  void run(Scratch& scratch) {
    const bool few_tasks = items() < kTasksPerThread * device_.pool.size();
    const bool long_context = std::ranges::max(spans_, {}, &Span::segments).segments() > 1;
    // A sequence's later spans read what its earlier ones write, so all writing comes first.
    if (spans_.size() == 1) {
      for (int item = 0; item < items(); ++item) work(item).cache_tokens();
    } else {
      device_.pool.run(items(), [&](int item, int) { work(item).cache_tokens(); });
    }
    if (few_tasks && long_context && device_.pool.size() > 1) return run_by_segment(scratch);
    run_by_head(scratch);
  }

 private:
  // Each worker's working memory, in slots.
  enum Slot { kQueries, kVisible, kPartials, kTotals, kWorkerSlots };

  int items() const { return static_cast<int>(spans_.size()) * op_.kv_heads(); }
  const Span& span(int item) const { return spans_[item % spans_.size()]; }
  HeadWork work(int item) const {
    return {op_, device_.kernels, span(item), static_cast<int>(item / spans_.size())};
  }
  void reserve(Scratch& scratch, size_t shared_slots) {
    memory_ =
        scratch.reserve<float>((device_.pool.size() * kWorkerSlots + shared_slots) * slot_size_);
  }
  float* slot(int worker, int index) const {
    return memory_ + (size_t(worker) * kWorkerSlots + index) * slot_size_;
  }
  float* shared_slot(int index) const { return slot(device_.pool.size(), index); }
  void attend(const HeadWork& head, int segment, int worker, float* partials) const {
    head.attend(segment, slot(worker, kQueries), reinterpret_cast<int*>(slot(worker, kVisible)),
                partials);
  }

  void run_by_head(Scratch& scratch) {
    reserve(scratch, 0);
    device_.pool.run(items(), [&](int item, int worker) {
      const HeadWork head = work(item);
      head.gather_queries(slot(worker, kQueries));
      attend(head, 0, worker, slot(worker, kTotals));
      for (int segment = 1; segment < span(item).segments(); ++segment) {
        attend(head, segment, worker, slot(worker, kPartials));
        head.merge(slot(worker, kPartials), slot(worker, kTotals));
      }
      head.finish(slot(worker, kTotals));
    });
  }

  void run_by_segment(Scratch& scratch) {
    std::vector<int> first_task = {0};
    for (int item = 0; item < items(); ++item) {
      first_task.push_back(first_task.back() + span(item).segments());
    }
    reserve(scratch, first_task.back());
    device_.pool.run(first_task.back(), [&](int task, int worker) {
      const int item =
          static_cast<int>(std::ranges::upper_bound(first_task, task) - first_task.begin() - 1);
      const HeadWork head = work(item);
      head.gather_queries(slot(worker, kQueries));
      attend(head, task - first_task[item], worker, shared_slot(task));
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

void Attention::run(Device& device, Scratch& scratch, const Batch& batch) const {
  AttentionRun(*this, device, batch).run(scratch);
}

}  // namespace tokenmill
