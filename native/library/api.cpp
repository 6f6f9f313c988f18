// The functions of include/tokenmill.h. No exception leaves them.
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <memory>

#include "library/error.h"
#include "library/model.h"
#include "library/sampling.h"

struct tokenmill_model : tokenmill::Model {
  using Model::Model;
};

namespace tokenmill {
namespace {

constexpr uint64_t kLargestModelBin = 1 << 28;

// It has a fixed size, so that reporting a lack of memory needs none.
thread_local char last_error[1024];

tokenmill_status report(tokenmill_status status, const char* heading, const char* reason) {
  const std::string_view text = reason;
  std::snprintf(last_error, sizeof last_error, "%s%s%s", heading, reason,
                text.ends_with('.') ? "" : ".");
  return status;
}

template <class Body>
tokenmill_status guarded(const Body& body) noexcept {
  try {
    body();
    return TOKENMILL_OK;
  } catch (const Error& error) {
    return report(error.status, "", error.what());
  } catch (const std::invalid_argument& error) {
    return report(TOKENMILL_BAD_PACKAGE, "The package cannot run: ", error.what());
  } catch (const std::bad_alloc& error) {
    return report(TOKENMILL_OUT_OF_MEMORY, "There is too little memory: ", error.what());
  } catch (const std::exception& error) {
    return report(TOKENMILL_FAILED, "", error.what());
  }
}

template <class Pointee>
Pointee& present(Pointee* pointer, const char* name) {
  require_argument(pointer, name, " is null.");
  return *pointer;
}

template <class Element>
std::span<const Element> list_of(const Element* first, size_t count, const char* name) {
  require_argument(first || count == 0, name, " is null.");
  return {first, count};
}

class File {
 public:
  File(const std::string& folder, const std::string& name)
      : name_(folder.empty() ? name : folder + "/" + name),
        path_(std::u8string(name_.begin(), name_.end())) {}

  // Throws unless it is a regular file, so that a pipe cannot make a read wait.
  uint64_t size() const {
    std::error_code error;
    const uint64_t bytes = std::filesystem::file_size(path_, error);
    if (error) fail(TOKENMILL_CANNOT_READ, name_, " cannot be read: ", error.message(), ".");
    return bytes;
  }

  void read_into(std::span<uint8_t> memory) const {
    if (size() != memory.size()) {
      fail(TOKENMILL_BAD_PACKAGE, name_, " has ", size(), " bytes, and should have ", memory.size(),
           ".");
    }
    std::ifstream stream(path_, std::ios::binary);
    stream.read(reinterpret_cast<char*>(memory.data()), memory.size());
    if (!stream) fail(TOKENMILL_CANNOT_READ, name_, " cannot be read.");
  }

 private:
  std::string name_;
  std::filesystem::path path_;
};

void check_model_bin_size(uint64_t bytes) {
  if (bytes <= kLargestModelBin) return;
  fail(TOKENMILL_BAD_PACKAGE, "model.bin has ", bytes, " bytes, and the limit is ",
       kLargestModelBin, ".");
}

std::unique_ptr<tokenmill_model> begin(std::vector<uint8_t> model_bin,
                                       const tokenmill_options* options) {
  return std::make_unique<tokenmill_model>(std::move(model_bin),
                                           options ? *options : tokenmill_options{});
}

}  // namespace
}  // namespace tokenmill

using namespace tokenmill;

const char* tokenmill_last_error(void) { return last_error; }

tokenmill_status tokenmill_open(const char* folder, const tokenmill_options* options,
                                tokenmill_model** model) {
  return guarded([&] {
    present(model, "model") = nullptr;
    const File file(&present(folder, "folder"), "model.bin");
    const uint64_t bytes = file.size();
    check_model_bin_size(bytes);
    std::vector<uint8_t> model_bin(bytes);
    file.read_into(model_bin);
    auto opened = begin(std::move(model_bin), options);
    for (int shard = 0; shard < opened->info().shards; ++shard) {
      File(folder, shard_name(shard)).read_into(opened->shard_memory(shard));
      opened->commit_shard(shard);
    }
    *model = opened.release();
  });
}

tokenmill_status tokenmill_begin_open(const void* model_bin, size_t bytes,
                                      const tokenmill_options* options, tokenmill_model** model) {
  return guarded([&] {
    present(model, "model") = nullptr;
    check_model_bin_size(bytes);
    const auto given = list_of(static_cast<const uint8_t*>(model_bin), bytes, "model_bin");
    *model = begin({given.begin(), given.end()}, options).release();
  });
}

tokenmill_status tokenmill_shard_memory(tokenmill_model* model, int32_t shard, void** memory,
                                        size_t* bytes) {
  return guarded([&] {
    const std::span<uint8_t> place = present(model, "model").shard_memory(shard);
    present(memory, "memory") = place.data();
    present(bytes, "bytes") = place.size();
  });
}

tokenmill_status tokenmill_commit_shard(tokenmill_model* model, int32_t shard) {
  return guarded([&] { present(model, "model").commit_shard(shard); });
}

void tokenmill_close(tokenmill_model* model) { delete model; }

const tokenmill_info* tokenmill_get_info(const tokenmill_model* model) {
  return model ? &model->info() : nullptr;
}

int tokenmill_is_end_token(const tokenmill_model* model, int32_t token) {
  return model && std::ranges::count(model->package().end_tokens, token) > 0;
}

tokenmill_status tokenmill_token_text(const tokenmill_model* model, int32_t token,
                                      const char** text, size_t* bytes) {
  return guarded([&] {
    const Package& package = present(model, "model").package();
    require_tokens({&token, 1}, package.vocabulary_size);
    const std::string_view own = package.token_text(token);
    present(text, "text") = own.data();
    present(bytes, "bytes") = own.size();
  });
}

tokenmill_status tokenmill_feed(tokenmill_model* model, const int32_t* tokens, size_t count) {
  return guarded([&] { present(model, "model").feed(list_of(tokens, count, "tokens")); });
}

tokenmill_status tokenmill_logits(tokenmill_model* model, const float** logits) {
  return guarded([&] { present(logits, "logits") = present(model, "model").logits().data(); });
}

tokenmill_status tokenmill_sample(tokenmill_model* model, const tokenmill_sampling* sampling,
                                  int32_t* token) {
  return guarded([&] {
    Model& own = present(model, "model");
    int32_t& chosen = present(token, "token");
    chosen = own.sample(sampling ? *sampling : own.info().sampling);
  });
}

tokenmill_status tokenmill_keep_prefix(tokenmill_model* model, const int32_t* prompt, size_t count,
                                       size_t* kept) {
  return guarded([&] {
    size_t& length = present(kept, "kept");
    length = present(model, "model").keep_prefix(list_of(prompt, count, "prompt"));
  });
}

void tokenmill_reset(tokenmill_model* model) {
  if (model) model->cut(0);
}

tokenmill_status tokenmill_sample_logits(const float* logits, int32_t vocabulary_size,
                                         const int32_t* tokens, size_t count, size_t reply_count,
                                         const tokenmill_sampling* sampling, int32_t* token) {
  return guarded([&] {
    require_argument(vocabulary_size > 0 && vocabulary_size <= kLargestSide, "vocabulary_size ",
                     vocabulary_size, " is out of range.");
    require_argument(reply_count <= count, "reply_count is more than count.");
    const History history = {list_of(tokens, count, "tokens"), reply_count};
    require_tokens(history.tokens, vocabulary_size);
    static Device device(supported_instruction_sets().back(), 1);  // Its users take turns.
    present(token, "token") = sample_token(device, list_of(logits, vocabulary_size, "logits"),
                                           history, present(sampling, "sampling"), {});
  });
}

tokenmill_status tokenmill_embed(tokenmill_model* model, const int32_t* tokens, size_t count,
                                 size_t skipped, float* embedding) {
  return guarded([&] {
    present(model, "model")
        .embed(list_of(tokens, count, "tokens"), skipped, &present(embedding, "embedding"));
  });
}
