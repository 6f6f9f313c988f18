#pragma once

#include <span>
#include <vector>

#include "runtime/batch.h"
#include "runtime/state.h"

namespace tokenmill {

// The tokens whose state a model holds, and the pages in which that lies.
class Sequence {
 public:
  explicit Sequence(std::span<const StateGroup> groups);

  std::span<const int32_t> tokens() const { return tokens_; }

  // Appends a chunk, and returns the batch that computes it. It has no output rows.
  Batch append(std::span<const int32_t> chunk);

  // Goes back to `length` tokens, or to none if the state at that place is lost.
  void cut(size_t length);

 private:
  bool can_go_back_to(int length) const;

  std::span<const StateGroup> groups_;
  std::vector<int32_t> tokens_;
  // The pages before this one that are not sinks have been overwritten in that group's ring.
  std::vector<int> first_intact_pages_;
};

}  // namespace tokenmill
