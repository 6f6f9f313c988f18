// Loads a package onto the device that suits the browser.
import { EngineError, megabytes } from "./errors.ts";
import type { Executor } from "./executor.ts";
import { Library } from "./library.ts";
import type { Lowered } from "./lowered.ts";
import type { Manifest } from "./manifest.ts";
import { Package } from "./package.ts";
import type { LoadOptions } from "./protocol.ts";
import { Tokenizer } from "./tokenizer.ts";
import type { EngineInfo, InitProgressReport } from "./types.ts";
import { checkFields, checkNumber, refuse } from "./validation.ts";
import { openWasm } from "./wasm.ts";
import { openWebGpu } from "./webgpu.ts";

const REPORT_INTERVAL_MS = 100;
const MOST_THREADS = 64;
const FILE_ERRORS = ["download_failed", "damaged_package", "storage_full"];

export interface Model {
  info: EngineInfo;
  manifest: Manifest;
  tokenizer: Tokenizer;
  executor: Executor;
  /** It samples for every executor, so that a seed means the same on each. */
  library: Library;
}

function threadsOf({ threads }: LoadOptions): number {
  if (threads != null) {
    checkNumber(threads, "threads", { min: 1, max: MOST_THREADS, isInteger: true });
    if (threads === 1 || crossOriginIsolated) return threads;
    throw new EngineError("unsupported", "Several threads need a cross-origin isolated page.");
  }
  if (!crossOriginIsolated) return 1;
  // Beyond four, half of the processors are usually second threads of a core, or slow cores.
  const processors = navigator.hardwareConcurrency;
  return Math.min(processors, 8, Math.max(4, Math.floor(processors / 2)));
}

async function adapterFor({ device = "auto" }: LoadOptions, manifest: Manifest) {
  if (!["auto", "webgpu", "wasm"].includes(device)) refuse("device must be auto, webgpu or wasm.");
  if (device === "wasm") return null;
  const adapter =
    manifest.webgpu &&
    (await navigator.gpu?.requestAdapter({ powerPreference: "high-performance" }));
  // An adapter in software is far slower than WebAssembly.
  if (device === "auto") return adapter && !adapter.info?.isFallbackAdapter ? adapter : null;
  if (adapter) return adapter;
  const lacking = manifest.webgpu ? "This browser has no adapter" : "This package has no weights";
  throw new EngineError("unsupported", `${lacking} for WebGPU.`);
}

function reporterFor(onReport: (report: InitProgressReport) => void) {
  const start = performance.now();
  let reportedAt = -Infinity;
  return (loaded: number, total: number, isDownloading: boolean) => {
    const now = performance.now();
    if (loaded < total && now - reportedAt < REPORT_INTERVAL_MS) return;
    reportedAt = now;
    const doing = isDownloading ? "Downloading the model" : "Loading the stored model";
    const text = `${doing}: ${megabytes(loaded)} of ${megabytes(total)}`;
    onReport({ progress: loaded / total, timeElapsed: (now - start) / 1000, text });
  };
}

type Opened = Pick<Model, "executor" | "library"> & Pick<EngineInfo, "device">;

async function openOnGpu(adapter: GPUAdapter, files: Package, context: number): Promise<Opened> {
  const { tokenizer, webgpu, embedding } = files.manifest;
  const { model, shards } = webgpu!;
  files.expect([tokenizer, model, ...shards]);
  const lowered = await files.readJson<Lowered>(model);
  const executor = await openWebGpu(adapter, lowered, files.readAll(shards), context, embedding);
  return { device: "webgpu", executor, library: await Library.load(1) };
}

async function openOnCpu(threads: number, files: Package, context: number): Promise<Opened> {
  const { tokenizer, cpu } = files.manifest;
  files.expect([tokenizer, cpu.model, ...cpu.shards]);
  const library = await Library.load(threads);
  return { device: "wasm", executor: await openWasm(library, files, context), library };
}

async function open(files: Package, options: LoadOptions, context: number): Promise<Opened> {
  const adapter = await adapterFor(options, files.manifest);
  try {
    if (adapter) return await openOnGpu(adapter, files, context);
  } catch (error) {
    const concernsFiles = error instanceof EngineError && FILE_ERRORS.includes(error.code);
    if (options.device === "webgpu" || concernsFiles) throw error;
    console.warn("The GPU cannot run the model, so WebAssembly does.", error);
  }
  return openOnCpu(threadsOf(options), files, context);
}

export async function loadModel(
  folder: URL,
  options: LoadOptions,
  onReport: (report: InitProgressReport) => void,
): Promise<Model> {
  checkFields(options, "The call", ["device", "threads", "contextWindow", "cache"]);
  const files = await Package.open(folder, options.cache ?? true, reporterFor(onReport));
  const { manifest } = files;
  const windows = { min: 1, max: manifest.context_window, isInteger: true };
  const wanted = options.contextWindow ?? manifest.context_tokens;
  const contextWindow = checkNumber(wanted, "contextWindow", windows);
  const { device, executor, library } = await open(files, options, contextWindow);
  const templates = Object.values(manifest.chat?.templates ?? {});
  const tokenizer = new Tokenizer(await files.readJson(manifest.tokenizer), templates);
  await files.keep();

  const { name, task, parameters, formats } = manifest;
  const { threads, relaxedSimd } = library;
  const runtime = { contextWindow, device, threads, relaxedSimd };
  const info = { model: name, task, parameters, formats, ...runtime };
  return { info, manifest, tokenizer, executor, library };
}
