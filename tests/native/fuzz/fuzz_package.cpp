// Opens each input as a package, under sound checksums, and runs what opens.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <random>

#include "input.h"
#include "runtime/memory.h"
#include "runtime/records.h"
#include "tokenmill.h"

// These take the place of runtime/memory.cpp, since AddressSanitizer sees no bounds in a mapping.
namespace tokenmill {

Memory::Memory(size_t count, size_t item_bytes) {
  size_t bytes;
  void* block;
  if (__builtin_mul_overflow(count, item_bytes, &bytes) || bytes > 64 << 20 ||
      posix_memalign(&block, 64, bytes) != 0) {
    throw std::bad_alloc();
  }
  mapping_ = {std::memset(block, 0, bytes), Unmap{bytes}};
  data_ = static_cast<uint8_t*>(block);
}

void Memory::Unmap::operator()(void* block) const { std::free(block); }

}  // namespace tokenmill

namespace fuzz {
namespace {

constexpr size_t kMostWeights = 1 << 20;

struct Counts {
  ~Counts() { std::fprintf(stderr, "inputs: %zu, opened: %zu, ran: %zu\n", inputs, opened, ran); }
  size_t inputs = 0, opened = 0, ran = 0;
} counts;

uint32_t checksum_of(std::string_view bytes) {
  return tokenmill::crc32({reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size()});
}

// Each shard is the start of one of these. The tame bytes make small numbers in every float type.
const std::string& weights(bool are_wild) {
  const auto make = [](int lowest, int values) {
    std::string bytes(kMostWeights, 0);
    std::mt19937 random;
    for (char& byte : bytes) byte = char(lowest + random() % values);
    return bytes;
  };
  static const std::string tame = make(0x28, 0x13), wild = make(0, 256);
  return are_wild ? wild : tame;
}

void mend_checksums(Record& package, bool are_wild) {
  static std::map<std::pair<size_t, bool>, uint32_t> known;
  Field *sizes = package.find("shard_bytes"), *checksums = package.find("shard_checksums");
  if (!sizes || !checksums || !sizes->has_integers() || !checksums->has_integers()) return;
  for (size_t index = 0; index < std::min(sizes->size(), checksums->size()); ++index) {
    const auto shard = std::string_view(weights(are_wild)).substr(0, sizes->integer(index));
    const auto [entry, is_new] = known.try_emplace({shard.size(), are_wild});
    if (is_new) entry->second = checksum_of(shard);
    checksums->set_integer(index, entry->second);
  }
}

std::string model_bin_of(std::string_view input, Settings settings) {
  std::vector<Record> first = take_records(input, 1);
  if (!first.empty()) mend_checksums(first[0], settings.wild_weights == 3);
  const std::string records = bytes_of(first).append(input);
  std::string file = "TMPROGRM" + bytes_of(tokenmill::kProgramVersion) +
                     bytes_of(checksum_of(records)) + bytes_of(uint64_t(records.size())) + records;
  if (settings.header == 3 && settings.threads == 0) file[file.size() % 24] ^= file.back() | 1;
  return file;
}

bool write_shards(tokenmill_model* model, const std::string& source) {
  for (int shard = 0; shard < tokenmill_get_info(model)->shards; ++shard) {
    void* memory;
    size_t bytes;
    if (tokenmill_shard_memory(model, shard, &memory, &bytes) || bytes > source.size())
      return false;
    std::memcpy(memory, source.data(), bytes);
    if (tokenmill_commit_shard(model, shard)) return false;
  }
  return true;
}

// Returns whether the program ran to its end.
bool run(tokenmill_model* model, size_t length) {
  const tokenmill_info& info = *tokenmill_get_info(model);
  std::vector<int32_t> prompt(std::min<size_t>(length, info.context_tokens));
  for (size_t index = 0; index < prompt.size(); ++index) {
    prompt[index] = info.vocabulary_size - 1 - 7 * index % info.vocabulary_size;
  }
  if (info.embedding_size) {
    std::vector<float> embedding(info.embedding_size);
    return !tokenmill_embed(model, prompt.data(), prompt.size(), 0, embedding.data());
  }
  if (tokenmill_feed(model, prompt.data(), prompt.size())) return false;
  int32_t token;
  const char* text;
  size_t count;
  if (!tokenmill_sample(model, nullptr, &token)) {
    if (tokenmill_token_text(model, token, &text, &count)) std::abort();
    checksum_of({text, count});
    tokenmill_is_end_token(model, token);
    tokenmill_feed(model, &token, 1);
  }
  if (prompt.size() > 4) {
    if (tokenmill_keep_prefix(model, prompt.data(), prompt.size(), &count)) std::abort();
    tokenmill_feed(model, &prompt[count], 1);
  }
  tokenmill_reset(model);
  return true;
}

}  // namespace

bool run_input(std::string_view input) {
  if (input.empty()) return false;
  Settings settings;
  std::memcpy(&settings, input.data(), 1);
  const std::string file = model_bin_of(input.substr(1), settings);
  constexpr int kChunks[] = {0, 1, 7, 0}, kLengths[] = {2, 3, 18, 35};
  const tokenmill_options options = {.threads = settings.threads == 3 ? 2 : 1,
                                     .context_tokens = 0,
                                     .chunk_tokens = kChunks[settings.chunk],
                                     .memory_limit_mib = 16,
                                     .instruction_set = nullptr};
  ++counts.inputs;
  tokenmill_model* model;
  if (tokenmill_begin_open(file.data(), file.size(), &options, &model)) return false;
  const bool has_opened = write_shards(model, weights(settings.wild_weights == 3));
  const bool has_run = has_opened && run(model, kLengths[settings.chunk]);
  tokenmill_close(model);
  counts.opened += has_opened;
  counts.ran += has_run;
  if (has_run) note_runnable(input);
  return has_run;
}

}  // namespace fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  fuzz::run_input({reinterpret_cast<const char*>(data), size});
  return 0;
}
