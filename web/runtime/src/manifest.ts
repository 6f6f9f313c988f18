// tokenmill-package.json, as workbench/packaging/manifest.py writes it.
import type { ChatMessage, SamplingOptions } from "./types.ts";

export const MANIFEST = "tokenmill-package.json";
export const VERSION = 1;

/** What a model writes around its thoughts and its answer. */
export interface ReplyForm {
  /** With `is_message`, thoughts are a message of their own, so any prompt ends as `close` does. */
  reasoning: { open: string; close: string; is_message: boolean };
  answer: { opens: string[]; closes: string[] };
}

export interface ChatSettings extends ReplyForm {
  templates: Record<string, string>;
  variables: Record<string, unknown>;
  prefix_tokens: number[];
  end_tokens: number[];
  end_strings: string[];
  system: string | null;
  /** Turns between the system prompt and the chat's own. */
  messages: ChatMessage[];
  reasoning_effort: string | null;
}

export interface EmbeddingSettings {
  size: number;
  normalizes: boolean;
  pools_last: boolean;
  lowers_case: boolean;
  opening_tokens: number[];
  closing_tokens: number[];
  prompts: Record<string, string>;
  default_prompt: string | null;
  skips_prompt: boolean;
}

/** The names of the files that one kind of device needs. */
export interface DevicePart {
  model: string;
  shards: string[];
}

export interface Manifest {
  version: number;
  name: string;
  task: "generate" | "embed";
  parameters: number;
  formats: string;
  vocabulary_size: number;
  /** The largest that may be asked for. */
  context_window: number;
  /** The default. */
  context_tokens: number;
  chat?: ChatSettings;
  defaults?: SamplingOptions & { banned_tokens: number[] };
  embedding?: EmbeddingSettings;
  tokenizer: string;
  cpu: DevicePart;
  /** Null if WebGPU cannot run the model, and absent unless the target is web. */
  webgpu?: DevicePart | null;
  files: Record<string, { bytes: number; sha256: string }>;
}
