// Runs packages, whole and damaged, for a sanitizer to watch. It needs no libFuzzer.
// Usage: PROGRAM SAMPLES SEEDS MUTANTS
//   SAMPLES  a folder of stored packages
//   SEEDS    a folder that fuzz/seeds.py wrote
//   MUTANTS  how many damaged copies of each seed to try
#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <random>

#include "fuzz/input.h"
#include "runtime/require.h"
#include "tokenmill.h"

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed);

// The mutator leaves changes of single bytes to libFuzzer, and this takes its place.
extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t) {
  static std::minstd_rand random;
  const size_t index = random() % size;
  data[index] = random();
  return size;
}

namespace {

using std::filesystem::path;
using tokenmill::require;

std::vector<path> sorted_entries(const path& folder) {
  std::vector<path> entries{std::filesystem::directory_iterator(folder), {}};
  std::ranges::sort(entries);
  require(!entries.empty(), folder, " is empty");
  return entries;
}

void check(tokenmill_status status) { require(status == TOKENMILL_OK, tokenmill_last_error()); }

// The embedding of a prompt, or the logits after it and one sampled token.
std::vector<float> result_of(const path& package, int threads, int chunk_tokens) {
  tokenmill_options options{};
  options.threads = threads;
  options.chunk_tokens = chunk_tokens;
  tokenmill_model* model;
  check(tokenmill_open(package.c_str(), &options, &model));
  const tokenmill_info& info = *tokenmill_get_info(model);
  std::vector<int32_t> prompt(20);
  std::iota(prompt.begin(), prompt.end(), 3);
  std::vector<float> result(info.embedding_size);
  if (info.embedding_size) {
    check(tokenmill_embed(model, prompt.data(), prompt.size(), 0, result.data()));
  } else {
    int32_t token;
    const float* logits;
    check(tokenmill_feed(model, prompt.data(), prompt.size()));
    check(tokenmill_sample(model, nullptr, &token));
    check(tokenmill_feed(model, &token, 1));
    check(tokenmill_logits(model, &logits));
    result.assign(logits, logits + info.vocabulary_size);
  }
  tokenmill_close(model);
  return result;
}

void run_sample(const path& package) {
  const std::vector<float> expected = result_of(package, 1, 0);
  for (int threads : {2, 3, 5}) {
    for (int chunk_tokens : {0, 7}) {
      require(result_of(package, threads, chunk_tokens) == expected, package,
              " gives other bits on ", threads, " threads");
    }
  }
}

// Runs the seed on two threads, with each length of prompt and chunk.
void run_seed(std::string input, const path& name) {
  for (uint8_t chunk = 0; chunk < 4; ++chunk) {
    const fuzz::Settings settings{.wild_weights = 0, .chunk = chunk, .threads = 3, .header = 0};
    std::memcpy(input.data(), &settings, 1);
    require(fuzz::run_input(input), name, " does not run: ", tokenmill_last_error());
  }
}

void run_mutant(std::string input, unsigned seed) {
  const size_t size = input.size();
  input.resize(2 * size);
  uint8_t* data = reinterpret_cast<uint8_t*>(input.data());
  input.resize(LLVMFuzzerCustomMutator(data, size, input.size(), seed));
  fuzz::run_input(input);
}

}  // namespace

int main(int count, char** arguments) {
  require(count == 4, "it takes SAMPLES, SEEDS and MUTANTS");
  for (const path& sample : sorted_entries(arguments[1])) {
    if (std::filesystem::is_directory(sample)) run_sample(sample);
  }
  std::minstd_rand random;
  for (const path& seed : sorted_entries(arguments[2])) {
    std::ifstream file(seed, std::ios::binary);
    const std::string input{std::istreambuf_iterator<char>(file), {}};
    run_seed(input, seed);
    for (int mutant = 0; mutant < std::stoi(arguments[3]); ++mutant) run_mutant(input, random());
  }
}
