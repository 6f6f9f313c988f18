// Downloads one file of a known size, and resumes it when the connection breaks.
import { EngineError } from "./errors.ts";

const RETRY_DELAYS_MS = [250, 1000, 3000];
const LONGEST_SILENCE_MS = 30_000;

class Download {
  readonly content: Uint8Array<ArrayBuffer>;
  received = 0;

  constructor(
    private readonly url: URL,
    bytes: number,
    private readonly onReceived: (bytes: number) => void,
  ) {
    this.content = new Uint8Array(bytes);
  }

  /** Throws an `EngineError` if trying again would not help. */
  async fetchRest(): Promise<void> {
    const silence = new AbortController();
    const watch = () => setTimeout(() => silence.abort(), LONGEST_SILENCE_MS);
    let timer = watch();
    try {
      const headers: HeadersInit = this.received ? { Range: `bytes=${this.received}-` } : {};
      const response = await fetch(this.url, {
        headers,
        cache: "no-store",
        signal: silence.signal,
      });
      if (!response.ok) {
        const problem = `The host answers ${this.url} with status ${response.status}.`;
        const mayPass = response.status >= 500 || response.status === 429;
        throw mayPass ? new Error(problem) : new EngineError("download_failed", problem);
      }
      if (response.status !== 206) this.received = 0;
      const start = this.received;
      const reader = response.body!.getReader();
      for (let piece; (piece = (await reader.read()).value);) {
        clearTimeout(timer);
        timer = watch();
        this.append(piece);
      }
      if (this.received === this.content.length) return;
      // Some browsers end a body without an error when its connection breaks.
      const isBroken = start + Number(response.headers.get("Content-Length")) > this.received;
      throw isBroken
        ? new Error("The body has ended early.")
        : damagedFile(this.url, "it is too short");
    } finally {
      clearTimeout(timer);
      silence.abort();
    }
  }

  private append(piece: Uint8Array): void {
    if (this.received + piece.length > this.content.length) {
      throw damagedFile(this.url, "it is too long");
    }
    this.content.set(piece, this.received);
    this.received += piece.length;
    this.onReceived(this.received);
  }
}

export function damagedFile(url: URL, reason: string): EngineError {
  const remedy = "Whoever runs this site should upload the model's folder again.";
  return new EngineError("damaged_package", `The file ${url} is damaged: ${reason}. ${remedy}`);
}

export async function download(
  url: URL,
  bytes: number,
  onReceived: (bytes: number) => void,
): Promise<Uint8Array<ArrayBuffer>> {
  const file = new Download(url, bytes, onReceived);
  let [failures, furthest] = [0, 0];
  while (true) {
    try {
      await file.fetchRest();
      return file.content;
    } catch (error) {
      if (error instanceof EngineError) throw error;
      if (file.received === bytes) return file.content;
    }
    if (file.received > furthest) [failures, furthest] = [0, file.received];
    const delay = RETRY_DELAYS_MS[failures++];
    if (delay === undefined) {
      const remedy = "Check the connection and try again.";
      throw new EngineError("download_failed", `The download of ${url} broke off. ${remedy}`);
    }
    await new Promise((resolve) => setTimeout(resolve, delay));
  }
}
