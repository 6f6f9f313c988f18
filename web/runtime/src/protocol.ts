// The messages between a page and its worker. A job yields values, and then ends or fails.
import type { ErrorCode } from "./errors.ts";
import type {
  ChatCompletionRequest,
  Delta,
  EmbeddingRequest,
  EngineInfo,
  EngineOptions,
  FinishReason,
  InitProgressReport,
  Usage,
} from "./types.ts";

export type LoadOptions = Omit<EngineOptions, "initProgressCallback" | "signal">;

export type Job =
  | { kind: "load"; folder: string; options: LoadOptions }
  | { kind: "chat"; request: ChatCompletionRequest }
  | { kind: "embed"; request: EmbeddingRequest };

export type LoadEvent = { report: InitProgressReport } | { info: EngineInfo };
export type ChatEvent = { delta: Delta } | { finish: FinishReason; usage: Usage };

export type ToWorker = { id: number } & (Job | { kind: "cancel" });
export type FromWorker = { id: number } & (
  | { kind: "value"; value: unknown }
  | { kind: "end" }
  | { kind: "error"; code: ErrorCode; message: string }
);

/** Lets the worker read its messages first. */
export type IsCancelled = () => Promise<boolean>;
