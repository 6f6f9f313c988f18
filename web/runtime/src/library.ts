// libtokenmill, compiled to WebAssembly. native/include/tokenmill.h describes its functions.
import { EngineError, type ErrorCode, messageOf } from "./errors.ts";
import type { Sampling } from "./sampling.ts";

type FunctionName =
  | "last_error"
  | "begin_open"
  | "shard_memory"
  | "commit_shard"
  | "feed"
  | "logits"
  | "keep_prefix"
  | "sample_logits"
  | "embed";
export type Exports = Record<
  `_tokenmill_${FunctionName}` | "_malloc" | "_free",
  (...numbers: number[]) => number
>;

/** A number is passed as it is. An array is copied in, and an `Output` is copied back. */
type Argument = number | ArrayBufferView | Output;

export class Output {
  constructor(readonly array: Int32Array | Uint32Array | Float32Array) {}
}

// By tokenmill_status.
const ERROR_CODES: Record<number, ErrorCode> = {
  1: "bad_request",
  3: "damaged_package",
  4: "unsupported",
  5: "out_of_memory",
  6: "context_length_exceeded",
};
const INITIAL_PAGES = 256; // INITIAL_MEMORY in wasm.js
// A phone may refuse to reserve the 4 GiB that 32-bit addresses reach.
const MAXIMUM_PAGES = [65536, 32768, 16384, 8192, 4096];
const SAMPLING_BYTES = 56;
// Emscripten would wait for ever for a download that stalls, or a thread that never starts.
const LONGEST_LOAD_MS = 180_000;

/** Validates a module whose one function applies the instruction to a vector of zeros. */
function hasInstruction(opcode: number[]): boolean {
  const zeros = [0x41, 0, 0xfd, 0x0f];
  const body = [0, ...zeros, ...opcode, 0x0b];
  const header = [0, 0x61, 0x73, 0x6d, 1, 0, 0, 0];
  const declarations = [1, 5, 1, 0x60, 0, 1, 0x7b, 3, 2, 1, 0];
  const code = [10, body.length + 2, 1, body.length, ...body];
  return WebAssembly.validate(new Uint8Array([...header, ...declarations, ...code]));
}
const I8X16_ABS = [0xfd, 0x60];
const I32X4_RELAXED_TRUNC = [0xfd, 0x81, 0x02];

// Each URL is spelled out, so that an application's bundler finds the file.
function binaryOf(relaxed: boolean, threaded: boolean): URL {
  if (relaxed && threaded) return new URL("./relaxed-threads.wasm", import.meta.url);
  if (relaxed) return new URL("./relaxed-single.wasm", import.meta.url);
  if (threaded) return new URL("./simd-threads.wasm", import.meta.url);
  return new URL("./simd-single.wasm", import.meta.url);
}

function createMemory(shared: boolean): WebAssembly.Memory {
  for (const maximum of MAXIMUM_PAGES) {
    try {
      return new WebAssembly.Memory({ initial: INITIAL_PAGES, maximum, shared });
    } catch (error) {
      if (!(error instanceof RangeError)) throw error;
    }
  }
  throw new EngineError("out_of_memory", "The browser gives this page no memory for WebAssembly.");
}

function bytesOf(view: ArrayBufferView): Uint8Array {
  return new Uint8Array(view.buffer, view.byteOffset, view.byteLength);
}

export class Library {
  private constructor(
    private readonly exports: Exports,
    private readonly memory: WebAssembly.Memory,
    readonly threads: number,
    readonly relaxedSimd: boolean,
  ) {}

  static async load(threads: number): Promise<Library> {
    if (!hasInstruction(I8X16_ABS)) {
      throw new EngineError("unsupported", "This browser lacks WebAssembly SIMD. Update it.");
    }
    const [relaxed, threaded] = [hasInstruction(I32X4_RELAXED_TRUNC), threads > 1];
    const [binary, wasmMemory] = [binaryOf(relaxed, threaded), createMemory(threaded)];
    const instantiate = async () => {
      const { default: create } = await (threaded ? import("./threads.js") : import("./single.js"));
      return create({ wasmMemory, helpers: threads - 1, locateFile: () => binary.href });
    };
    const timeout = new Promise<never>((_, reject) => {
      setTimeout(reject, LONGEST_LOAD_MS, "it takes too long.");
    });
    try {
      return new Library(
        await Promise.race([instantiate(), timeout]),
        wasmMemory,
        threads,
        relaxed,
      );
    } catch (error) {
      throw new EngineError("download_failed", `${binary} cannot be loaded: ${messageOf(error)}`);
    }
  }

  /** It is valid until the next call, which may grow the memory. */
  bytesAt(address: number, count: number): Uint8Array {
    return new Uint8Array(this.memory.buffer, address, count);
  }

  /** Calls a function that returns a status, and throws its error. */
  call(name: FunctionName, ...given: Argument[]): void {
    const arrays = given.map((one) => (one instanceof Output ? one.array : one));
    this.withCopies(arrays, (numbers) => {
      const status = this.exports[`_tokenmill_${name}`](...numbers);
      if (status) throw new EngineError(ERROR_CODES[status] ?? "failed", this.lastError());
      given.forEach((one, index) => {
        if (!(one instanceof Output)) return;
        bytesOf(one.array).set(this.bytesAt(numbers[index]!, one.array.byteLength));
      });
    });
  }

  /** `tokens` is the sequence so far, and its last `replyCount` are the reply. */
  sample(logits: Float32Array, tokens: Int32Array, replyCount: number, how: Sampling): number {
    const biases = [Int32Array.from(how.biases.keys()), Float32Array.from(how.biases.values())];
    const token = new Int32Array(1);
    this.withCopies(biases, (addresses) => {
      const fields = new ArrayBuffer(SAMPLING_BYTES); // tokenmill_sampling
      new BigUint64Array(fields, 0).set([how.seed]);
      new Float32Array(fields, 8).set([how.temperature, how.top_p, how.min_p, how.typical_p]);
      new Int32Array(fields, 24).set([how.top_k]);
      const penalties = [how.repetition_penalty, how.frequency_penalty, how.presence_penalty];
      new Float32Array(fields, 28).set(penalties);
      new Int32Array(fields, 40).set([how.repeat_last_n, how.biases.size, ...addresses]);
      const inputs = [logits, logits.length, tokens, tokens.length, replyCount];
      this.call("sample_logits", ...inputs, new DataView(fields), new Output(token));
    });
    return token[0]!;
  }

  /** Calls `body` with each array's address in its place. */
  private withCopies(given: (number | ArrayBufferView)[], body: (numbers: number[]) => void): void {
    const allocated: number[] = [];
    const copy = (view: ArrayBufferView) => {
      const address = this.exports._malloc(view.byteLength || 1) >>> 0;
      if (!address) throw new EngineError("out_of_memory", "The page has run out of memory.");
      allocated.push(address);
      this.bytesAt(address, view.byteLength).set(bytesOf(view));
      return address;
    };
    try {
      body(given.map((one) => (typeof one === "number" ? one : copy(one))));
    } finally {
      for (const address of allocated) this.exports._free(address);
    }
  }

  private lastError(): string {
    const rest = new Uint8Array(this.memory.buffer, this.exports._tokenmill_last_error() >>> 0);
    return new TextDecoder().decode(rest.slice(0, rest.indexOf(0)));
  }
}
