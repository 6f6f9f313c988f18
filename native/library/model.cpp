#include "library/model.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <thread>

#include "library/error.h"
#include "library/sampling.h"

namespace tokenmill {
namespace {

int threads_of(const tokenmill_options& options) {
  constexpr unsigned kMostByDefault = 8;
  require_argument(options.threads >= 0 && options.threads <= ThreadPool::kMaxThreads,
                   "threads must be from 0 to ", ThreadPool::kMaxThreads, ".");
  if (options.threads > 0) return options.threads;
  return std::clamp(std::thread::hardware_concurrency(), 1u, kMostByDefault);
}

std::string instruction_set_of(const tokenmill_options& options) {
  const std::vector<std::string> supported = supported_instruction_sets();
  if (!options.instruction_set) return supported.back();
  require_argument(std::ranges::count(supported, std::string(options.instruction_set)) > 0,
                   "This processor cannot run the instruction set '", options.instruction_set,
                   "'. Its best is '", supported.back(), "'.");
  return options.instruction_set;
}

Capacity capacity_of(const Package& package, const tokenmill_options& options) {
  require_argument(options.context_tokens >= 0 && options.context_tokens <= package.context_window,
                   "context_tokens may be up to ", package.context_window, " for this package.");
  require_argument(options.chunk_tokens >= 0 && options.memory_limit_mib >= 0,
                   "chunk_tokens and memory_limit_mib cannot be negative.");
  const int context = options.context_tokens ? options.context_tokens : package.context_tokens;
  const int chunk = options.chunk_tokens ? options.chunk_tokens : package.chunk_tokens;
  const uint64_t limit = uint64_t(options.memory_limit_mib) << 20;
  Capacity capacity = {
      // A text to embed runs whole, since its tokens may attend in both directions.
      .chunk_tokens = package.embedding ? context : std::min(chunk, context),
      .context_tokens = context,
      .most_bytes = std::min<uint64_t>(limit ? limit : UINT64_MAX, SIZE_MAX),
  };
  capacity.take(package.weight_bytes(), 1);
  return capacity;
}

}  // namespace

std::string shard_name(int index) {
  std::ostringstream name;
  name << "weights-" << std::setw(5) << std::setfill('0') << index << ".bin";
  return name.str();
}

Model::Model(std::vector<uint8_t> model_bin, const tokenmill_options& options)
    : package_(std::move(model_bin)),
      instruction_set_(instruction_set_of(options)),
      device_(instruction_set_, threads_of(options)),
      capacity_(capacity_of(package_, options)),
      weights_(package_.weight_bytes(), 1),
      is_committed_(package_.shards.size()),
      missing_shards_(package_.shards.size()) {
  // An unsound program, or too little memory, shows before the caller fetches any shard.
  load_program();
  info_ = {
      .sampling = package_.sampling,
      .memory_bytes = capacity_.bytes,
      .vocabulary_size = package_.vocabulary_size,
      .context_tokens = capacity_.context_tokens,
      .embedding_size = package_.embedding ? package_.embedding->size : 0,
      .shards = static_cast<int32_t>(package_.shards.size()),
      .threads = device_.pool.size(),
      .instruction_set = instruction_set_.c_str(),
  };
}

void Model::load_program() {
  sequence_.reset();
  executable_.reset();
  capacity_.bytes = package_.weight_bytes();
  WeightBlocks blocks;
  blocks.bytes.emplace_back(weights_.data(), package_.weight_bytes());
  executable_.emplace(device_, package_.program, std::move(blocks), capacity_);
  program_ = &executable_->program(package_.embedding ? "encoder" : "main");
  const Value& result = program_->named_value("output.result");
  const bool has_width = package_.embedding ? result.width >= package_.embedding->size
                                            : result.width == package_.vocabulary_size;
  require(has_width && result.type == DataType::f32 && result.row_set == RowSet::outputs,
          "the program's result has the wrong shape");
  result_ = {result.as<float>().data, size_t(result.width)};
  sequence_.emplace(executable_->state_groups());
}

std::span<uint8_t> Model::shard_memory(int index) {
  require_argument(index >= 0 && index < info_.shards, "There is no shard ", index, ".");
  require_argument(!is_committed_[index], "Shard ", index, " is committed already.");
  const Shard& shard = package_.shards[index];
  return {weights_.data() + shard.offset, size_t(shard.bytes)};
}

void Model::commit_shard(int index) {
  const std::span<const uint8_t> bytes = shard_memory(index);
  if (crc32(bytes) != package_.shards[index].checksum) {
    fail(TOKENMILL_BAD_PACKAGE, shard_name(index), " is damaged, or is from another package.");
  }
  if (missing_shards_ == 1) load_program();  // Some instructions copy weights as they load.
  is_committed_[index] = true;
  --missing_shards_;
}

void Model::require_task(bool embeds) const {
  require_argument(missing_shards_ == 0, missing_shards_, " of the shards are not committed yet.");
  require_argument(embeds || !package_.embedding, "This model embeds, and does not generate.");
  require_argument(!embeds || package_.embedding, "This model generates, and does not embed.");
}

void Model::require_room(std::span<const int32_t> tokens) const {
  const size_t held = sequence_->tokens().size();
  if (tokens.size() > capacity_.context_tokens - held) {
    fail(TOKENMILL_CONTEXT_FULL, held + tokens.size(), " tokens do not fit the context of ",
         capacity_.context_tokens, ".");
  }
  require_tokens(tokens, package_.vocabulary_size);
}

void Model::feed(std::span<const int32_t> tokens) {
  require_task(false);
  require_room(tokens);
  if (tokens.empty()) return;
  reply_count_ = tokens.size() == 1 && tokens[0] == sampled_ ? reply_count_ + 1 : 0;
  sampled_.reset();
  try {
    while (!tokens.empty()) {
      const int rows = std::min<size_t>(tokens.size(), capacity_.chunk_tokens);
      Batch batch = sequence_->append(tokens.first(rows));
      tokens = tokens.subspan(rows);
      if (tokens.empty()) batch.out_rows = {rows - 1};
      program_->run(batch, 0, INFINITY);
    }
  } catch (...) {
    cut(0);  // The state may be half written.
    throw;
  }
  has_logits_ = true;
}

std::span<const float> Model::logits() {
  require_task(false);
  require_argument(has_logits_, "There are no logits until a token is fed.");
  return result_;
}

int32_t Model::sample(const tokenmill_sampling& sampling) {
  const std::span<const float> own = logits();
  sampled_ =
      sample_token(device_, own, {sequence_->tokens(), reply_count_}, sampling, package_.biases);
  return *sampled_;
}

size_t Model::keep_prefix(std::span<const int32_t> prompt) {
  require_task(false);
  require_argument(!prompt.empty(), "The prompt has no tokens.");
  // The last token runs again, since only its logits are not in the cache.
  const auto reusable = prompt.first(prompt.size() - 1);
  cut(std::ranges::mismatch(reusable, sequence_->tokens()).in1 - reusable.begin());
  return sequence_->tokens().size();
}

void Model::cut(size_t length) {
  if (sequence_) sequence_->cut(length);
  has_logits_ = false;
  sampled_.reset();
  reply_count_ = 0;
}

void Model::embed(std::span<const int32_t> tokens, size_t skipped, float* embedding) {
  require_task(true);
  require_room(tokens);
  require_argument(skipped < tokens.size(), "There are no tokens to pool.");
  const Embedding& settings = *package_.embedding;
  Batch batch = Sequence(executable_->state_groups()).append(tokens);
  batch.token_types.resize(tokens.size());
  batch.out_rows = {static_cast<int32_t>(settings.pools_last ? tokens.size() - 1 : skipped)};
  program_->run(batch, 0, INFINITY);

  double squares = 0;
  for (double value : result_) squares += value * value;
  if (!std::isfinite(squares)) fail(TOKENMILL_FAILED, "The embedding is not finite.");
  const double norm = settings.normalizes ? std::max(std::sqrt(squares), 1e-12) : 1;
  for (int column = 0; column < settings.size; ++column) embedding[column] = result_[column] / norm;
}

}  // namespace tokenmill
