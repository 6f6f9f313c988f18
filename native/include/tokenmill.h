/* libtokenmill runs the packages that `tokenmill package` writes. docs/packages.md is its manual.
 *
 * A model holds one sequence of tokens. Only one thread at a time may use a model, and different
 * models are independent. A package may come from anywhere: one that is unsound gives an error,
 * and cannot make the library read or write outside its own memory. */
#ifndef TOKENMILL_H
#define TOKENMILL_H

#include <stddef.h>
#include <stdint.h>

#if defined(_WIN32) && defined(TOKENMILL_BUILDING_SHARED)
#define TOKENMILL_API __declspec(dllexport)
#elif defined(__GNUC__) && !defined(_WIN32)
#define TOKENMILL_API __attribute__((visibility("default")))
#else
#define TOKENMILL_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

typedef struct tokenmill_model tokenmill_model;

typedef enum tokenmill_status {
  TOKENMILL_OK = 0,
  TOKENMILL_BAD_ARGUMENT = 1,  /* or a call at the wrong time; the model is unchanged */
  TOKENMILL_CANNOT_READ = 2,   /* a file is missing or unreadable */
  TOKENMILL_BAD_PACKAGE = 3,   /* it is damaged, or needs what this library lacks */
  TOKENMILL_LATER_VERSION = 4, /* the package needs a later library */
  TOKENMILL_OUT_OF_MEMORY = 5, /* the system refuses it, or it exceeds memory_limit_mib */
  TOKENMILL_CONTEXT_FULL = 6,  /* the tokens do not fit; the model is unchanged */
  TOKENMILL_FAILED = 7         /* anything else, such as logits that are not finite */
} tokenmill_status;

/* Says in English why this thread's latest failed call failed. It is valid until the next one. */
TOKENMILL_API const char* tokenmill_last_error(void);

/* ---- Opening and closing ---- */

/* A field that is 0 takes its default, and a null pointer takes all defaults. */
typedef struct tokenmill_options {
  int32_t threads;             /* by default, one for each logical processor, up to 8 */
  int32_t context_tokens;      /* the most in a sequence; by default, as the package says */
  int32_t chunk_tokens;        /* the most that run together; it never changes a result */
  int32_t memory_limit_mib;    /* refuses a model whose memory_bytes is more; by default, none */
  const char* instruction_set; /* such as "portable"; by default, the processor's best */
} tokenmill_options;

/* Reads and checks the package in `folder`, a path in UTF-8. After an error, *model is null. */
TOKENMILL_API tokenmill_status tokenmill_open(const char* folder, const tokenmill_options* options,
                                              tokenmill_model** model);

/* Opens a package that is not in a folder, from the bytes of its model.bin, which are copied. The
 * model runs once each of its shards has been written in place and committed, in any order. */
TOKENMILL_API tokenmill_status tokenmill_begin_open(const void* model_bin, size_t bytes,
                                                    const tokenmill_options* options,
                                                    tokenmill_model** model);

/* The memory into which the caller writes a shard. Shard 0 is the file weights-00000.bin. */
TOKENMILL_API tokenmill_status tokenmill_shard_memory(tokenmill_model* model, int32_t shard,
                                                      void** memory, size_t* bytes);

/* Checks a shard. One that fails may be written again; one that passes must stay as it is. */
TOKENMILL_API tokenmill_status tokenmill_commit_shard(tokenmill_model* model, int32_t shard);

/* Frees the model and ends its threads. `model` may be null. */
TOKENMILL_API void tokenmill_close(tokenmill_model* model);

/* ---- What a model is ---- */

/* Start from the `sampling` of tokenmill_info. Each comment begins with the value that is off. */
typedef struct tokenmill_sampling {
  uint64_t seed;              /* with the position, it alone decides each random draw */
  float temperature;          /* 1; 0 takes the likeliest token */
  float top_p;                /* 1 */
  float min_p;                /* 0 */
  float typical_p;            /* 1 */
  int32_t top_k;              /* 0 */
  float repetition_penalty;   /* 1; it counts the prompt and the reply */
  float frequency_penalty;    /* 0; it counts the reply */
  float presence_penalty;     /* 0; it counts the reply */
  int32_t repeat_last_n;      /* 0; or all three count the last n tokens, and with -1 all tokens */
  int32_t bias_count;         /* 0; the length of the next two */
  const int32_t* bias_tokens; /* each gets its bias added to its logit, and -INFINITY bans it */
  const float* bias_values;
} tokenmill_sampling;

typedef struct tokenmill_info {
  tokenmill_sampling sampling; /* the model's defaults */
  uint64_t memory_bytes;       /* of its weights, buffers and full KV cache, without scratch */
  int32_t vocabulary_size;
  int32_t context_tokens;
  int32_t embedding_size; /* 0 if the model generates */
  int32_t shards;
  int32_t threads;
  const char* instruction_set;
} tokenmill_info;

/* It lasts as long as the model. Null if `model` is null. */
TOKENMILL_API const tokenmill_info* tokenmill_get_info(const tokenmill_model* model);

/* 1 if the token ends a reply, and otherwise 0. */
TOKENMILL_API int tokenmill_is_end_token(const tokenmill_model* model, int32_t token);

/* What a token stands for within a text. The bytes last as long as the model, end in no NUL, and
 * may be part of a UTF-8 character. A control token has none. */
TOKENMILL_API tokenmill_status tokenmill_token_text(const tokenmill_model* model, int32_t token,
                                                    const char** text, size_t* bytes);

/* ---- Generating ---- */

/* Appends tokens to the sequence. Feeding them in several calls gives the same bits as in one. */
TOKENMILL_API tokenmill_status tokenmill_feed(tokenmill_model* model, const int32_t* tokens,
                                              size_t count);

/* The logits after the last token fed: vocabulary_size floats, valid until the sequence changes. */
TOKENMILL_API tokenmill_status tokenmill_logits(tokenmill_model* model, const float** logits);

/* Chooses the next token, and does not feed it. A null `sampling` takes the model's defaults. The
 * penalties take as the reply the latest tokens that were each fed alone after being sampled. */
TOKENMILL_API tokenmill_status tokenmill_sample(tokenmill_model* model,
                                                const tokenmill_sampling* sampling, int32_t* token);

/* Cuts the sequence back to what it can reuse of a new prompt. Feed the prompt's tokens from
 * *kept on, which are at least one. A recurrent model, or one whose sliding window has moved on
 * too far, cannot go back: it then keeps nothing unless the prompt continues its sequence. */
TOKENMILL_API tokenmill_status tokenmill_keep_prefix(tokenmill_model* model, const int32_t* prompt,
                                                     size_t count, size_t* kept);

/* Empties the sequence. */
TOKENMILL_API void tokenmill_reset(tokenmill_model* model);

/* Samples as tokenmill_sample does, from logits that were computed elsewhere, such as on a GPU.
 * `tokens` is the sequence so far, and its last `reply_count` tokens are the reply. */
TOKENMILL_API tokenmill_status tokenmill_sample_logits(const float* logits, int32_t vocabulary_size,
                                                       const int32_t* tokens, size_t count,
                                                       size_t reply_count,
                                                       const tokenmill_sampling* sampling,
                                                       int32_t* token);

/* ---- Embedding ---- */

/* Writes embedding_size floats, pooled and normalized as the model says. `tokens` include the
 * special ones, such as [CLS]. The first `skipped` of them, usually none, are not pooled. */
TOKENMILL_API tokenmill_status tokenmill_embed(tokenmill_model* model, const int32_t* tokens,
                                               size_t count, size_t skipped, float* embedding);

#ifdef __cplusplus
}
#endif

#endif
