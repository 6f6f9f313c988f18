// tokenmill's browser runtime. docs/packages.md is its manual.
import { Completions } from "./completions.ts";
import { Connection } from "./connection.ts";
import { EngineError } from "./errors.ts";
import type { LoadEvent } from "./protocol.ts";
import { folderOf } from "./storage.ts";
import type {
  EmbeddingRequest,
  EmbeddingResponse,
  EngineInfo,
  EngineOptions,
  RequestOptions,
} from "./types.ts";

export { EngineError, type ErrorCode } from "./errors.ts";
export { deleteModelFromCache, hasModelInCache } from "./storage.ts";
export type * from "./types.ts";
export type { Engine };

class Engine {
  readonly chat: { completions: Completions };
  readonly embeddings = {
    create: async (request: EmbeddingRequest, { signal }: RequestOptions = {}) => {
      const job = { kind: "embed", request } as const;
      for await (const reply of this.connection.run<EmbeddingResponse>(job, signal)) return reply;
      throw new DOMException("The request was interrupted.", "AbortError");
    },
  };

  constructor(
    private readonly connection: Connection,
    readonly info: EngineInfo,
  ) {
    this.chat = { completions: new Completions(connection, info.model) };
  }

  /** Ends the replies that run or wait, with the `finish_reason` "abort". */
  interruptGenerate(): void {
    this.connection.interrupt();
  }

  /** Frees the model's memory and threads. Its files stay stored. */
  async unload(): Promise<void> {
    this.connection.close(new EngineError("bad_request", "The engine has been unloaded."));
  }
}

/** Loads the package that `tokenmill package` wrote, from the URL of its folder, in a worker. */
export async function createEngine(
  url: string | URL,
  options: EngineOptions = {},
): Promise<Engine> {
  if (!isSecureContext) {
    throw new EngineError("unsupported", "A model runs only on a page from HTTPS or localhost.");
  }
  const { initProgressCallback, signal, ...rest } = options;
  const job = { kind: "load", folder: folderOf(url).href, options: rest } as const;
  const connection = new Connection();
  try {
    for await (const event of connection.run<LoadEvent>(job, signal)) {
      if ("info" in event) return new Engine(connection, event.info);
      initProgressCallback?.(event.report);
    }
    throw new Error("Loading has ended without a model.");
  } catch (error) {
    connection.close(error);
    throw error;
  }
}
