export type ErrorCode =
  | "bad_request"
  | "context_length_exceeded"
  | "download_failed"
  | "damaged_package"
  | "storage_full"
  | "out_of_memory"
  | "device_lost"
  | "unsupported"
  | "failed";

/** The message is written for the person in front of the page. */
export class EngineError extends Error {
  override readonly name = "EngineError";
  readonly code: ErrorCode;

  constructor(code: ErrorCode, message: string) {
    super(message);
    this.code = code;
  }
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

export function megabytes(bytes: number): string {
  return `${Math.ceil(bytes / 1e6).toLocaleString("en")} MB`;
}
