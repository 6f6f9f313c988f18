// Generates replies. The executor keeps the last sequence, so a follow-up feeds only what is new.
import { EngineError } from "./errors.ts";
import type { Model } from "./model.ts";
import { ChatTemplate } from "./prompt.ts";
import type { ChatEvent, IsCancelled } from "./protocol.ts";
import { ReplyText } from "./reply-text.ts";
import { SAMPLING_FIELDS, type Sampling, samplingOf } from "./sampling.ts";
import { Detokenizer } from "./tokenizer.ts";
import type { ChatCompletionRequest, FinishReason, Usage } from "./types.ts";
import { checkFields, refuse } from "./validation.ts";

const FIELDS = ["messages", "stream", "stream_options", "chat_template_kwargs", "extra_body"];

function usageOf(prompt: number, cached: number, reply: number, seconds: [number, number]): Usage {
  const rate = (tokens: number, time: number) => (tokens > 0 && time > 0 ? tokens / time : 0);
  return {
    prompt_tokens: prompt,
    completion_tokens: reply,
    total_tokens: prompt + reply,
    prompt_tokens_details: { cached_tokens: cached },
    extra: {
      prefill_tokens_per_s: rate(prompt - cached, seconds[0]),
      decode_tokens_per_s: rate(reply - 1, seconds[1]),
    },
  };
}

export class Chat {
  private readonly template: ChatTemplate;
  /** What the executor holds. */
  private tokens: number[] = [];

  constructor(private readonly model: Model) {
    this.template = new ChatTemplate(model.manifest.chat!, model.tokenizer);
  }

  /** The first event comes once the request has passed every check. */
  async *reply(request: ChatCompletionRequest, isCancelled: IsCancelled): AsyncIterable<ChatEvent> {
    checkFields(request, "The request", [...FIELDS, ...SAMPLING_FIELDS]);
    const { manifest, tokenizer, library, info } = this.model;
    const sampling = samplingOf(request, manifest);
    const rendered = this.template.render(request);
    const prompt = this.promptOf(rendered);
    const ends = this.endTokensOf(request, sampling);
    yield { delta: { role: "assistant", content: "" } };

    const start = performance.now();
    const cached = this.keepPrefix(prompt);
    let logits = await this.feed(prompt.slice(cached), isCancelled);
    const prefilled = performance.now();

    const most = Math.min(sampling.max_tokens, info.contextWindow - prompt.length);
    const text = new ReplyText(manifest.chat!, rendered, sampling.stop);
    const detokenizer = new Detokenizer(tokenizer, text.delimiters);
    let [count, hasEnded] = [0, false];
    while (logits && count < most) {
      const token = library.sample(logits, Int32Array.from(this.tokens), count++, sampling);
      hasEnded = ends.has(token);
      if (!hasEnded) yield { delta: text.add(detokenizer.add(token)) };
      if (hasEnded || text.hasStopped || count === most) break;
      logits = await this.feed([token], isCancelled);
    }
    yield { delta: text.add(detokenizer.rest(), true) };

    let finish: FinishReason = logits ? "length" : "abort";
    if (hasEnded || text.hasStopped) finish = "stop";
    const [prefill, decode] = [prefilled - start, performance.now() - prefilled];
    yield { finish, usage: usageOf(prompt.length, cached, count, [prefill / 1000, decode / 1000]) };
  }

  private promptOf(rendered: string): number[] {
    const { manifest, tokenizer, info } = this.model;
    const [prefix, written] = [manifest.chat!.prefix_tokens, tokenizer.encode(rendered)];
    const hasPrefix = prefix.every((token, index) => token === written[index]);
    const prompt = hasPrefix ? written : [...prefix, ...written];
    if (!prompt.length) refuse("The model's chat template makes no prompt of these messages.");
    if (prompt.length < info.contextWindow) return prompt;
    throw new EngineError(
      "context_length_exceeded",
      `The prompt has ${prompt.length} tokens, and the context window of ${info.contextWindow} ` +
        "must also hold a reply.",
    );
  }

  private endTokensOf(request: ChatCompletionRequest, sampling: Sampling): Set<number> {
    const { manifest, tokenizer } = this.model;
    // A control token has no text, so a stop that spells one must match the token itself.
    const spelled = sampling.stop.flatMap((text) => tokenizer.controls.get(text) ?? []);
    return new Set([...spelled, ...(request.ignore_eos ? [] : manifest.chat!.end_tokens)]);
  }

  /** The prompt's last token always runs, since the cache holds no logits. */
  private keepPrefix(prompt: number[]): number {
    let shared = 0;
    while (shared < prompt.length - 1 && prompt[shared] === this.tokens[shared]) shared++;
    this.tokens.length = this.model.executor.rewind(shared);
    return this.tokens.length;
  }

  /** Resolves to the logits after the last token, unless the request is cancelled before. */
  private async feed(tokens: number[], isCancelled: IsCancelled) {
    const { executor } = this.model;
    let logits: Float32Array | undefined;
    for (let start = 0; start < tokens.length; start += executor.chunkTokens) {
      if (await isCancelled()) return undefined;
      const chunk = tokens.slice(start, start + executor.chunkTokens);
      try {
        logits = await executor.feed(
          Int32Array.from(chunk),
          start + chunk.length === tokens.length,
        );
      } catch (error) {
        this.tokens = []; // The state may be half written.
        throw error;
      }
      this.tokens.push(...chunk);
    }
    return logits;
  }
}
