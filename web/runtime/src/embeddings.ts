import { EngineError } from "./errors.ts";
import type { EmbeddingSettings } from "./manifest.ts";
import type { Model } from "./model.ts";
import type { IsCancelled } from "./protocol.ts";
import type { EmbeddingRequest, EmbeddingResponse } from "./types.ts";
import { checkFields, refuse } from "./validation.ts";

function promptOf(request: EmbeddingRequest, settings: EmbeddingSettings): string {
  const name = request.prompt_name ?? settings.default_prompt;
  if (name == null) return "";
  if (Object.hasOwn(settings.prompts, name)) return settings.prompts[name]!;
  const known = Object.keys(settings.prompts).join(", ") || "none";
  refuse(`The model has no prompt named ${name}. It has ${known}.`);
}

export async function* embed(
  { manifest, tokenizer, executor, info }: Model,
  request: EmbeddingRequest,
  isCancelled: IsCancelled,
): AsyncIterable<EmbeddingResponse> {
  checkFields(request, "The request", ["input", "prompt_name"]);
  const settings = manifest.embedding!;
  const texts = [request.input].flat();
  if (!texts.length || !texts.every((text) => typeof text === "string")) {
    refuse("input must be a text or a list of texts.");
  }
  const prompt = promptOf(request, settings);
  const opened = (text: string) => [
    ...settings.opening_tokens,
    ...tokenizer.encode(settings.lowers_case ? text.toLowerCase() : text),
  ];
  const skipped = prompt && settings.skips_prompt ? opened(prompt).length : 0;
  const inputs = texts.map((text) => [...opened(prompt + text), ...settings.closing_tokens]);
  for (const [index, { length }] of inputs.entries()) {
    if (length <= info.contextWindow) continue;
    const counts = `has ${length} tokens, and the context window is ${info.contextWindow}`;
    throw new EngineError("context_length_exceeded", `Text ${index} of input ${counts}.`);
  }
  const data: EmbeddingResponse["data"] = [];
  for (const [index, tokens] of inputs.entries()) {
    if (await isCancelled()) return;
    const vector = await executor.embed(Int32Array.from(tokens), skipped);
    data.push({ object: "embedding", index, embedding: [...vector] });
  }
  const count = inputs.reduce((sum, { length }) => sum + length, 0);
  const usage = { prompt_tokens: count, total_tokens: count };
  yield { object: "list", model: info.model, data, usage };
}
