/* Continues a prompt of token ids, greedily: generate PACKAGE MOST_TOKENS ID...
 * The text goes to standard output. Each token's id and exact logit go to standard error. */
#include <stdio.h>
#include <stdlib.h>
#include <tokenmill.h>

static void check(tokenmill_status status) {
  if (status == TOKENMILL_OK) return;
  fprintf(stderr, "error %d: %s\n", status, tokenmill_last_error());
  exit(1);
}

int main(int argc, char** argv) {
  if (argc < 4) {
    fprintf(stderr, "usage: %s PACKAGE MOST_TOKENS ID...\n", argv[0]);
    return 2;
  }
  tokenmill_model* model;
  check(tokenmill_open(argv[1], NULL, &model));

  const int count = argc - 3;
  int32_t* prompt = malloc(count * sizeof *prompt);
  if (!prompt) return 1;
  for (int index = 0; index < count; ++index) prompt[index] = atoi(argv[3 + index]);
  check(tokenmill_feed(model, prompt, count));
  free(prompt);

  tokenmill_sampling sampling = tokenmill_get_info(model)->sampling;
  sampling.temperature = 0;
  for (int left = atoi(argv[2]); left > 0; --left) {
    int32_t token;
    check(tokenmill_sample(model, &sampling, &token));
    if (tokenmill_is_end_token(model, token)) break;

    const char* text;
    size_t bytes;
    check(tokenmill_token_text(model, token, &text, &bytes));
    fwrite(text, 1, bytes, stdout);
    fflush(stdout);

    const float* logits;
    check(tokenmill_logits(model, &logits));
    fprintf(stderr, "%d %a\n", (int)token, logits[token]);
    check(tokenmill_feed(model, &token, 1));
  }
  putchar('\n');
  tokenmill_close(model);
  return 0;
}
