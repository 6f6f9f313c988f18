// Runs a model on the CPU, with the native kernels.
import { EngineError, megabytes } from "./errors.ts";
import type { Executor } from "./executor.ts";
import { type Library, Output } from "./library.ts";
import type { Manifest } from "./manifest.ts";
import type { Package } from "./package.ts";

// An abort is noticed between chunks. Longer ones are no faster.
const CHUNK_TOKENS = 96;

class WasmExecutor implements Executor {
  readonly chunkTokens = CHUNK_TOKENS;
  private tokens: number[] = [];

  constructor(
    private readonly library: Library,
    private readonly model: number,
    private readonly manifest: Manifest,
  ) {}

  rewind(length: number): number {
    // The library reuses all of a prompt but its last token.
    const prompt = Int32Array.from([...this.tokens.slice(0, length), 0]);
    const kept = new Uint32Array(1);
    this.library.call("keep_prefix", this.model, prompt, prompt.length, new Output(kept));
    this.tokens.length = kept[0]!;
    return this.tokens.length;
  }

  async feed(tokens: Int32Array, wantsLogits: boolean): Promise<Float32Array | undefined> {
    this.library.call("feed", this.model, tokens, tokens.length);
    this.tokens.push(...tokens);
    if (!wantsLogits) return undefined;
    const address = new Uint32Array(1);
    this.library.call("logits", this.model, new Output(address));
    const bytes = this.library.bytesAt(address[0]!, 4 * this.manifest.vocabulary_size);
    return new Float32Array(bytes.slice().buffer);
  }

  async embed(tokens: Int32Array, skipped: number): Promise<Float32Array> {
    const embedding = new Float32Array(this.manifest.embedding!.size);
    this.library.call("embed", this.model, tokens, tokens.length, skipped, new Output(embedding));
    return embedding;
  }
}

async function openModel(library: Library, files: Package, contextWindow: number): Promise<number> {
  const { cpu } = files.manifest;
  const program = await files.read(cpu.model);
  const options = Int32Array.of(library.threads, contextWindow, CHUNK_TOKENS, 0, 0);
  const handle = new Uint32Array(1);
  library.call("begin_open", program, program.length, options, new Output(handle));
  const model = handle[0]!;
  let index = 0;
  for await (const shard of files.readAll(cpu.shards)) {
    const [address, bytes] = [new Uint32Array(1), new Uint32Array(1)];
    library.call("shard_memory", model, index, new Output(address), new Output(bytes));
    library.bytesAt(address[0]!, bytes[0]!).set(shard);
    library.call("commit_shard", model, index++);
  }
  return model;
}

export async function openWasm(
  library: Library,
  files: Package,
  contextWindow: number,
): Promise<Executor> {
  try {
    const model = await openModel(library, files, contextWindow);
    return new WasmExecutor(library, model, files.manifest);
  } catch (error) {
    if (!(error instanceof EngineError && error.code === "out_of_memory")) throw error;
    const size = megabytes(files.bytesOf(files.manifest.cpu.shards));
    throw new EngineError(
      "out_of_memory",
      `The browser gives this page too little memory for the model, which needs ${size} for its ` +
        `weights and more for a context of ${contextWindow} tokens. ` +
        "Close other tabs, or use a smaller model or context.",
    );
  }
}
