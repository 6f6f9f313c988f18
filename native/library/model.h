#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "library/package.h"
#include "library/sequence.h"
#include "runtime/executable.h"

namespace tokenmill {

// An open package. include/tokenmill.h describes these functions.
class Model {
 public:
  Model(std::vector<uint8_t> model_bin, const tokenmill_options& options);
  Model(const Model&) = delete;

  const tokenmill_info& info() const { return info_; }
  const Package& package() const { return package_; }

  std::span<uint8_t> shard_memory(int index);
  void commit_shard(int index);

  void feed(std::span<const int32_t> tokens);
  std::span<const float> logits();
  int32_t sample(const tokenmill_sampling& sampling);
  size_t keep_prefix(std::span<const int32_t> prompt);
  void cut(size_t length);

  void embed(std::span<const int32_t> tokens, size_t skipped, float* embedding);

 private:
  void load_program();
  void require_task(bool embeds) const;
  void require_room(std::span<const int32_t> tokens) const;

  Package package_;
  std::string instruction_set_;
  Device device_;
  Capacity capacity_;
  Memory weights_;
  std::vector<bool> is_committed_;
  size_t missing_shards_;
  tokenmill_info info_{};

  std::optional<Executable> executable_;
  Program* program_ = nullptr;
  std::span<const float> result_;
  std::optional<Sequence> sequence_;
  bool has_logits_ = false;
  std::optional<int32_t> sampled_;  // from the present logits
  size_t reply_count_ = 0;
};

// The name of a shard's file.
std::string shard_name(int index);

}  // namespace tokenmill
