// The ring of tokens and the hash chains behind the lookup drafter's index of n-grams.
// src/tokenmill/engine/speculation/suffix_index.py decides what is added.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

#include "runtime/require.h"

namespace tokenmill {

// Each token has an entry, which is linked to its neighbours in the text. Entry 0 stands for none.
// Links to overwritten entries stay, so a search checks the owner of each entry that it reaches.
class SuffixRing {
 public:
  static constexpr std::array<size_t, 3> kGramSizes = {12, 4, 2};
  static constexpr size_t kLinksAnEntry = 3 + 2 * kGramSizes.size();

  using Text = std::vector<int64_t>;
  // An entry, and how many tokens up to it agree with a text.
  using End = std::pair<int, int>;
  // The token that followed an end, the length of the match, and the token's entry.
  using Match = std::tuple<int, int, int>;

  // Both arrays are zero, and `links` has kLinksAnEntry values for each of the `owners`.
  SuffixRing(std::span<int64_t> owners, std::span<int32_t> links)
      : capacity_(int64_t(owners.size()) - 1),
        owners_(owners.data()),
        tokens_(links.data()),
        before_(tokens_ + owners.size()),
        after_(before_ + owners.size()),
        chains_(after_ + owners.size()) {
    require(capacity_ > 0 && capacity_ < INT32_MAX, "a suffix ring cannot have this capacity");
    require(links.size() == kLinksAnEntry * owners.size(), "the links do not fit the owners");
  }

  // Adds `text` from `first` on, after the token that has the serial `last_serial`, or 0. Tokens
  // get serials from 1 in the order in which they are added. Returns the serial of the last.
  int64_t add(int64_t owner, int64_t last_serial, const Text& text, size_t first) {
    const bool is_held = last_serial > std::max<int64_t>(0, added_ + 1 - capacity_);
    int last = is_held ? entry_at(last_serial) : 0;
    for (size_t end = first + 1; end <= text.size(); ++end) {
      const int entry = entry_at(++added_);
      owners_[entry] = owner;
      // An image's placeholders match nothing.
      tokens_[entry] = int32_t(std::max<int64_t>(text[end - 1], -1));
      before_[entry] = last;
      after_[entry] = 0;
      after_[last] = entry;
      last = entry;
      for (size_t chain = 0; chain < kGramSizes.size(); ++chain) {
        earlier(chain)[entry] = std::exchange(latest(chain, owner, text, end), entry);
      }
    }
    return added_;
  }

  // Where the end of `suffix` has occurred: longer n-grams first, and the latest first.
  std::vector<Match> search(int64_t owner, const Text& suffix) {
    std::vector<End> ends;
    for (size_t chain = 0; chain < kGramSizes.size(); ++chain) {
      int entry = latest(chain, owner, suffix, suffix.size());
      for (int seen = 0; entry && seen < kMatchesASize; ++seen, entry = earlier(chain)[entry]) {
        const End end{entry, matching_length(owner, entry, suffix)};
        const bool is_new = std::find(ends.begin(), ends.end(), end) == ends.end();
        if (is_new && size_t(end.second) >= kGramSizes.back()) ends.push_back(end);
      }
    }
    return following(ends);
  }

  // Where the last token of `suffix` occurs among `reach` tokens of the text from `entry`.
  std::vector<Match> search_after(int64_t owner, int entry, int reach, const Text& suffix) const {
    require_index(entry, 0, capacity_ + 1, "entry");
    std::vector<End> ends;
    for (; reach > 0 && owners_[entry] == owner; --reach, entry = after_[entry]) {
      if (const int length = matching_length(owner, entry, suffix)) ends.push_back({entry, length});
    }
    return following(ends);
  }

  // A successor is newer than its entry, so it is never overwritten yet.
  std::vector<Match> following(const std::vector<End>& ends) const {
    std::vector<Match> matches;
    for (const auto& [entry, length] : ends) {
      require_index(entry, 0, capacity_ + 1, "entry");
      const int next = after_[entry];
      if (next && tokens_[next] >= 0) matches.push_back({tokens_[next], length, next});
    }
    return matches;
  }

 private:
  static constexpr int kMatchesASize = 8;

  int entry_at(int64_t serial) const { return int(1 + serial % capacity_); }

  // By each entry, the one before it whose n-gram has the same hash.
  int32_t* earlier(size_t chain) { return chains_ + 2 * chain * (capacity_ + 1); }

  // The latest entry whose n-gram has the hash of the one that ends at `end`.
  int32_t& latest(size_t chain, int64_t owner, const Text& text, size_t end) {
    uint64_t hash = owner;
    for (size_t place = end - std::min(end, kGramSizes[chain]); place < end; ++place) {
      hash = (hash ^ uint64_t(text[place])) * 0x9E3779B97F4A7C15;
      hash ^= hash >> 32;
    }
    return earlier(chain)[capacity_ + 1 + hash % capacity_];
  }

  int matching_length(int64_t owner, int entry, const Text& suffix) const {
    int length = 0;
    for (auto token = suffix.rbegin(); token != suffix.rend(); ++token, ++length) {
      if (owners_[entry] != owner || tokens_[entry] != *token) break;
      entry = before_[entry];
    }
    return length;
  }

  int64_t capacity_;
  int64_t added_ = 0;
  int64_t* owners_;
  int32_t* tokens_;
  int32_t* before_;
  int32_t* after_;
  int32_t* chains_;
};

}  // namespace tokenmill
