// Reads a package's model.bin, which workbench/packaging/model_bin.py writes.
//
// The file is a lowered program (runtime/records.h) with three more records at its start:
//
//   package    version, layout (of the packed weights), vocabulary_size, context_window,
//              context_tokens and chunk_tokens (the defaults), shard_bytes and shard_checksums
//              (CRC-32). The shards, end to end, are the program's one block of weights
//   tokens     text, text_ends: each token's bytes; end_tokens
//   sampling   a generating model's defaults, and bias_tokens and bias_values, which always apply
//   embedding  in place of that: size, normalizes, pools_last
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "runtime/records.h"
#include "runtime/sampler.h"
#include "tokenmill.h"

namespace tokenmill {

struct Shard {
  uint64_t offset;
  uint64_t bytes;
  uint32_t checksum;
};

struct Embedding {
  int size;  // the leading columns of the result that are kept
  bool normalizes;
  bool pools_last;
};

class Package {
 public:
  // Throws unless all but the program is sound. The runtime checks that as it loads it.
  explicit Package(std::vector<uint8_t> model_bin);
  Package(const Package&) = delete;

  uint64_t weight_bytes() const { return shards.back().offset + shards.back().bytes; }
  std::string_view token_text(int token) const;

  int vocabulary_size;
  int context_window;
  int context_tokens;
  int chunk_tokens;
  std::vector<Shard> shards;
  std::vector<int32_t> end_tokens;
  tokenmill_sampling sampling{};
  std::vector<Adjustment> biases;
  std::optional<Embedding> embedding;
  std::span<const uint8_t> program;

 private:
  void read_package(Record& record);
  void read_shards(Record& record);
  void read_tokens(Record& record);
  void read_sampling(Record& record);

  std::vector<uint8_t> file_;
  std::span<const uint8_t> text_;
  std::vector<int32_t> text_ends_;
};

}  // namespace tokenmill
