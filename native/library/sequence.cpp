#include "library/sequence.h"

#include <algorithm>
#include <numeric>

#include "runtime/device.h"

namespace tokenmill {
namespace {

// Past the group's last page, a window goes round those that are not sinks.
BlockTable table_of(const StateGroup& group, int length) {
  const int count = group.is_recurrent ? 1 : ceil_div(length, kPageTokens);
  BlockTable table{std::vector<int32_t>(count), count};
  for (int index = 0, page = 0; index < count; ++index, ++page) {
    if (page == group.pages) page = group.sink_pages;
    table.pages[index] = page;
  }
  return table;
}

}  // namespace

Sequence::Sequence(std::span<const StateGroup> groups)
    : groups_(groups), first_intact_pages_(groups.size()) {}

Batch Sequence::append(std::span<const int32_t> chunk) {
  const int past = static_cast<int>(tokens_.size()), rows = static_cast<int>(chunk.size());
  Batch batch;
  batch.tokens.assign(chunk.begin(), chunk.end());
  batch.positions.resize(rows);
  std::iota(batch.positions.begin(), batch.positions.end(), past);
  batch.row_starts = {0, rows};
  batch.past_lens = {past};
  for (size_t index = 0; index < groups_.size(); ++index) {
    const StateGroup& group = groups_[index];
    const BlockTable& table = batch.block_tables.emplace_back(table_of(group, past + rows));
    if (const int overwritten = table.columns - group.pages; overwritten > 0) {
      int& first_intact = first_intact_pages_[index];
      first_intact = std::max(first_intact, group.sink_pages + overwritten);
    }
  }
  tokens_.insert(tokens_.end(), chunk.begin(), chunk.end());
  return batch;
}

bool Sequence::can_go_back_to(int length) const {
  for (size_t index = 0; index < groups_.size(); ++index) {
    const StateGroup& group = groups_[index];
    const int first_seen = std::max(0, length - group.window + 1) / kPageTokens;
    if (group.is_recurrent || first_seen < first_intact_pages_[index]) return false;
  }
  return true;
}

void Sequence::cut(size_t length) {
  if (length >= tokens_.size()) return;
  tokens_.resize(can_go_back_to(static_cast<int>(length)) ? length : 0);
  if (tokens_.empty()) std::ranges::fill(first_intact_pages_, 0);
}

}  // namespace tokenmill
