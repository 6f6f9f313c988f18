// The public types. Requests and replies have OpenAI's shapes.

export interface EngineOptions {
  initProgressCallback?: (report: InitProgressReport) => void;
  /** "auto" takes WebGPU if the browser has a GPU for it, and otherwise WebAssembly. */
  device?: "auto" | "webgpu" | "wasm";
  /** Of WebAssembly. More than one needs a cross-origin isolated page. */
  threads?: number;
  /** The most tokens of a prompt and its reply together. The default is the package's. */
  contextWindow?: number;
  /** With false, the browser's storage is neither read nor written. */
  cache?: boolean;
  /** Ends the loading. The files that have arrived stay stored. */
  signal?: AbortSignal;
}

export interface InitProgressReport {
  /** From 0 to 1. */
  progress: number;
  /** In seconds. */
  timeElapsed: number;
  text: string;
}

export interface EngineInfo {
  model: string;
  task: "generate" | "embed";
  parameters: number;
  formats: string;
  contextWindow: number;
  device: "webgpu" | "wasm";
  threads: number;
  relaxedSimd: boolean;
}

export interface ChatMessage {
  role: "system" | "developer" | "user" | "assistant";
  content: string | { type: "text"; text: string }[] | null;
  name?: string;
  reasoning_content?: string;
}

/** A value that is absent or null takes the model's default. */
export interface SamplingOptions {
  max_tokens?: number | null;
  temperature?: number | null;
  top_p?: number | null;
  top_k?: number | null;
  min_p?: number | null;
  typical_p?: number | null;
  repetition_penalty?: number | null;
  frequency_penalty?: number | null;
  presence_penalty?: number | null;
  repeat_last_n?: number | null;
  logit_bias?: Record<string, number> | null;
  seed?: number | null;
  stop?: string | string[] | null;
}

export interface ChatCompletionRequest extends SamplingOptions {
  messages: ChatMessage[];
  /** An engine has one model, so this has no effect. */
  model?: string;
  max_completion_tokens?: number | null;
  ignore_eos?: boolean | null;
  chat_template_kwargs?: Record<string, unknown> | null;
  /** WebLLM's way to switch reasoning off. */
  extra_body?: { enable_thinking?: boolean } | null;
  stream?: boolean | null;
  stream_options?: { include_usage?: boolean } | null;
}

export interface RequestOptions {
  signal?: AbortSignal;
}

/** "abort" follows `interruptGenerate`. */
export type FinishReason = "stop" | "length" | "abort";

export interface Usage {
  prompt_tokens: number;
  completion_tokens: number;
  total_tokens: number;
  prompt_tokens_details: { cached_tokens: number };
  extra: { prefill_tokens_per_s: number; decode_tokens_per_s: number };
}

export interface Delta {
  role?: "assistant";
  content?: string;
  reasoning_content?: string;
}

export interface ChatCompletionChunk {
  id: string;
  object: "chat.completion.chunk";
  created: number;
  model: string;
  choices: { index: 0; delta: Delta; finish_reason: FinishReason | null }[];
  usage?: Usage;
}

export interface ChatCompletion {
  id: string;
  object: "chat.completion";
  created: number;
  model: string;
  choices: [
    {
      index: 0;
      message: { role: "assistant"; content: string; reasoning_content?: string };
      finish_reason: FinishReason;
    },
  ];
  usage: Usage;
}

export interface EmbeddingRequest {
  input: string | string[];
  model?: string;
  encoding_format?: "float";
  /** One of the model's own prompts, such as "query". */
  prompt_name?: string;
}

export interface EmbeddingResponse {
  object: "list";
  model: string;
  data: { object: "embedding"; index: number; embedding: number[] }[];
  usage: { prompt_tokens: number; total_tokens: number };
}
