#include "runtime/expert_pager.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "runtime/platform.h"

namespace tokenmill {
namespace {

// After so many steps a use counts half.
constexpr double kHalfLifeSteps = 32;
// Linux cuts a request to read ahead at the device's window, which is this unless it was raised.
constexpr uint64_t kReadAheadBytes = 128 << 10;
// A fault maps the cached pages within such an aligned window. It is a multiple of any page size.
constexpr uint64_t kFaultAroundBytes = 64 << 10;

uint64_t window_start(uint64_t offset) { return offset / kFaultAroundBytes * kFaultAroundBytes; }

void advise(std::span<const uint8_t> mapping, uint64_t start, uint64_t end,
            platform::Advice advice) {
  end = std::min<uint64_t>(end, mapping.size());
  if (start < end) platform::advise(mapping.subspan(start, end - start), advice);
}

}  // namespace

ExpertPager::ExpertPager(const MappedFile& file, std::span<const Range> ranges, size_t most_bytes,
                         size_t most_cached_bytes, std::function<void(int)> verify)
    : file_(file),
      mapping_(file.bytes()),
      most_bytes_(most_bytes),
      most_cached_bytes_(most_cached_bytes),
      verify_(std::move(verify)) {
  uint64_t done = 0;
  for (const Range& range : ranges) {
    require(done <= range.start && range.start < range.end && range.end <= mapping_.size(),
            "the ranges of experts must ascend within their file");
    done = range.end;
    entries_.push_back({range, -INFINITY});
  }
}

int ExpertPager::entry_holding(const Matrix& matrix) const {
  const uint64_t offset = uintptr_t(matrix.parts[0].packed.data) - uintptr_t(mapping_.data());
  const auto found = std::ranges::upper_bound(entries_, offset, {},
                                              [](const Entry& entry) { return entry.range.end; });
  require(found != entries_.end() && found->range.start <= offset, "an expert has no range");
  return static_cast<int>(found - entries_.begin());
}

int ExpertPager::add_layer(const Stack& gate_up, const Stack& down) {
  Layer layer;
  for (const Stack* stack : {&gate_up, &down}) {
    for (const Matrix& matrix : *stack) layer.push_back(entry_holding(matrix));
  }
  layers_.push_back(std::move(layer));
  return static_cast<int>(layers_.size()) - 1;
}

void ExpertPager::fetch(int layer, IntegerRows expert_ids, int tokens) {
  std::vector<bool> chosen(layers_[layer].size() / 2);
  for (int token = 0; token < tokens; ++token) {
    for (int id : std::span(expert_ids[token], expert_ids.width)) chosen[id] = true;
  }
  steps_ += 1.0 / layers_.size();
  const double now = steps_ / kHalfLifeSteps;
  std::vector<int> wanted;
  for (size_t index = 0; index < layers_[layer].size(); ++index) {
    if (chosen[index % chosen.size()]) wanted.push_back(layers_[layer][index]);
  }

  std::vector<int> missing;
  for (int index : wanted) {
    Entry& entry = entries_[index];
    by_score_.erase({entry.score, index});  // Thus no wanted entry is evicted below.
    if (cached_by_score_.erase({entry.score, index})) cached_bytes_ -= entry.range.size();
    entry.score = now + std::log2(1 + std::exp2(entry.score - now));
    if (std::exchange(entry.is_resident, true)) continue;
    missing.push_back(index);
    resident_bytes_ += entry.range.size();
    fetched_bytes_ += entry.range.size();
  }
  while (resident_bytes_ > most_bytes_ && !by_score_.empty()) {
    evict(by_score_.extract(by_score_.begin()).value().second);
  }
  for (int index : wanted) by_score_.emplace(entries_[index].score, index);
  for (int index : missing) read_ahead(entries_[index].range);

  for (int index : wanted) {
    if (entries_[index].is_verified) continue;
    verify_(index);
    entries_[index].is_verified = true;
  }
}

void ExpertPager::read_ahead(Range range) const {
  const uint64_t first = range.start - range.start % platform::page_bytes();
  for (uint64_t start = first; start < range.end; start += kReadAheadBytes) {
    advise(mapping_, start, std::min(start + kReadAheadBytes, range.end),
           platform::Advice::will_need);
  }
}

// Memory is freed here, before the kernel must. Its own choice goes by age, and with experts that
// come round once a token, it takes the resident ones and the other weights too.
void ExpertPager::evict(int index) {
  Entry& entry = entries_[index];
  entry.is_resident = false;
  resident_bytes_ -= entry.range.size();
  const uint64_t start = window_start(entry.range.start);
  const uint64_t end = window_start(entry.range.end + kFaultAroundBytes - 1);
  advise(mapping_, start, end, platform::Advice::wont_need);

  cached_by_score_.emplace(entry.score, index);
  cached_bytes_ += entry.range.size();
  while (cached_bytes_ > most_cached_bytes_) {
    const int least_used = cached_by_score_.extract(cached_by_score_.begin()).value().second;
    const Range range = entries_[least_used].range;
    file_.drop_from_cache(range.start, range.end);
    cached_bytes_ -= range.size();
  }
}

}  // namespace tokenmill
