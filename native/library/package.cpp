#include "library/package.h"

#include "library/error.h"
#include "library/sampling.h"

namespace tokenmill {
namespace {

// VERSION in workbench/packaging/model_bin.py, and LAYOUT_VERSION in backends/cpu/packing.py.
constexpr int kPackageVersion = 1;
constexpr int kLayoutVersion = 1;

constexpr int kLongestContext = 1 << 24;
constexpr int kLargestVocabulary = 1 << 24;

void require_known_version(const char* part, int64_t version, int64_t latest) {
  if (version <= latest) return;
  fail(TOKENMILL_LATER_VERSION, "The package's ", part, " has version ", version,
       ", and this library reads up to version ", latest, ". Use a later libtokenmill.");
}

void require_kind(const Record& record, std::string_view kind) {
  require(record.kind() == kind, "a record '", record.kind(), "' stands in place of '", kind, "'");
}

}  // namespace

Package::Package(std::vector<uint8_t> model_bin) : file_(std::move(model_bin)) {
  try {
    require_known_version("program", version_of(file_), kProgramVersion);
    program = records_in(file_);
    Record package(program);
    read_package(package);
    Record tokens(program);
    read_tokens(tokens);
    Record task(program);
    if (task.kind() == "embedding") {
      embedding = {task.integer("size", 1), task.flag("normalizes"), task.flag("pools_last")};
    } else {
      read_sampling(task);
    }
    for (const Record* record : {&package, &tokens, &task}) record->require_all_read();
  } catch (const std::invalid_argument& error) {
    fail(TOKENMILL_BAD_PACKAGE, "model.bin cannot be loaded: ", error.what(), ".");
  }
}

void Package::read_package(Record& record) {
  require_kind(record, "package");
  require_known_version("format", record.integer("version", 1), kPackageVersion);
  require_known_version("layout of weights", record.integer("layout", 1), kLayoutVersion);
  vocabulary_size = record.integer("vocabulary_size", 1, kLargestVocabulary);
  context_window = std::min(record.integer("context_window", 1, INT_MAX), kLongestContext);
  context_tokens = record.integer("context_tokens", 1, context_window);
  chunk_tokens = record.integer("chunk_tokens", 1);
  read_shards(record);
}

void Package::read_shards(Record& record) {
  const std::vector<int32_t> sizes = record.integers("shard_bytes", 1);
  const std::vector<int64_t> checksums = record.wide_integers("shard_checksums");
  require(!sizes.empty() && sizes.size() == checksums.size(), "each shard needs a checksum");
  uint64_t offset = 0;
  for (size_t index = 0; index < sizes.size(); ++index) {
    shards.push_back({offset, uint64_t(sizes[index]), uint32_t(checksums[index])});
    offset += sizes[index];
  }
}

void Package::read_tokens(Record& record) {
  require_kind(record, "tokens");
  text_ = record.bytes("text");
  text_ends_ = record.integers("text_ends");
  require(text_ends_.size() == size_t(vocabulary_size) && std::ranges::is_sorted(text_ends_) &&
              size_t(text_ends_.back()) == text_.size(),
          "each token needs its text");
  end_tokens = record.integers("end_tokens", 0, vocabulary_size - 1);
}

void Package::read_sampling(Record& record) {
  require_kind(record, "sampling");
  const std::vector<int64_t> seed = record.wide_integers("seed");
  require(seed.size() == 1, "the seed must be one number");
  sampling.seed = seed[0];
  sampling.temperature = record.number("temperature");
  sampling.top_p = record.number("top_p");
  sampling.min_p = record.number("min_p");
  sampling.typical_p = record.number("typical_p");
  sampling.top_k = record.integer("top_k");
  sampling.repetition_penalty = record.number("repetition_penalty");
  sampling.frequency_penalty = record.number("frequency_penalty");
  sampling.presence_penalty = record.number("presence_penalty");
  sampling.repeat_last_n = record.integer("repeat_last_n", -1);
  const char* mistake = mistake_in(sampling);
  require(!mistake, mistake);

  const std::vector<int32_t> tokens = record.integers("bias_tokens", 0, vocabulary_size - 1);
  const std::vector<float> values = record.numbers("bias_values");
  require(tokens.size() == values.size() && std::ranges::all_of(values, is_bias),
          "each biased token needs its bias");
  for (size_t index = 0; index < tokens.size(); ++index) {
    biases.push_back({tokens[index], 1, values[index]});
  }
}

std::string_view Package::token_text(int token) const {
  const int start = token == 0 ? 0 : text_ends_[token - 1];
  return {reinterpret_cast<const char*>(text_.data()) + start, size_t(text_ends_[token] - start)};
}

}  // namespace tokenmill
