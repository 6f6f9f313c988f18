// Runs a model on WebGPU, stage by stage and in slices of rows, as backends/wgpu/executor.py does.
import { EngineError } from "./errors.ts";
import type { Executor } from "./executor.ts";
import { type Command, Gpu, type Kernel } from "./gpu.ts";
import {
  type Batch,
  batchWords,
  type Dispatch,
  type Lowered,
  LOWERED_VERSION,
  type LoweredProgram,
  PAGE_TOKENS,
  pagesFor,
} from "./lowered.ts";
import type { EmbeddingSettings } from "./manifest.ts";

// Launching a dispatch takes as long as many multiplications.
const WORK_A_DISPATCH = 20_000;
// Attention visits so many at once.
const FEWEST_PLACES = 64;

class WebGpuExecutor implements Executor {
  readonly chunkTokens: number;
  private length = 0;

  constructor(
    private readonly gpu: Gpu,
    private readonly model: Lowered,
    private readonly program: LoweredProgram,
    private readonly stages: Kernel[][],
    private readonly contextWindow: number,
    private readonly embedding: EmbeddingSettings | undefined,
  ) {
    this.chunkTokens = program.slice_rows;
  }

  rewind(length: number): number {
    if (length < this.length) {
      this.length = this.model.state.some(({ kind }) => kind === "recurrent") ? 0 : length;
    }
    return this.length;
  }

  async feed(tokens: Int32Array, wantsLogits: boolean): Promise<Float32Array | undefined> {
    const past = this.length;
    this.requireRoom(past + tokens.length);
    this.length = 0; // After a failure, the state is in doubt.
    const outRow = wantsLogits ? tokens.length - 1 : undefined;
    const logits = await this.run({ tokens, past, outRow });
    this.length = past + tokens.length;
    return logits;
  }

  async embed(tokens: Int32Array, skipped: number): Promise<Float32Array> {
    if (skipped >= tokens.length) {
      throw new EngineError("bad_request", "There are no tokens to pool.");
    }
    this.requireRoom(tokens.length);
    const { size, normalizes, pools_last } = this.embedding!;
    const outRow = pools_last ? tokens.length - 1 : skipped;
    const whole = (await this.run({ tokens, past: 0, outRow }))!;
    const norm = Math.hypot(...whole);
    if (!Number.isFinite(norm)) throw new EngineError("failed", "The embedding is not finite.");
    const divisor = normalizes ? Math.max(norm, 1e-12) : 1;
    return whole.subarray(0, size).map((value) => value / divisor);
  }

  private requireRoom(tokens: number): void {
    if (tokens <= this.contextWindow) return;
    const message = `The context window has only ${this.contextWindow} tokens.`;
    throw new EngineError("context_length_exceeded", message);
  }

  private run(batch: Batch): Promise<Float32Array | undefined> {
    const rows = batch.tokens.length;
    return this.gpu.checked(async () => {
      this.gpu.writeBatch(batchWords(batch, this.model.state));
      const joined = this.stages.flat();
      for (const stage of this.sliceRows(joined, batch) >= rows ? [joined] : this.stages) {
        for (let start = 0; start < rows;) {
          const stop = Math.min(rows, start + this.sliceRows(stage, batch));
          await this.runSlice(stage, batch, start, stop);
          start = stop;
        }
      }
      return batch.outRow === undefined ? undefined : this.gpu.read(this.program.outputs.result);
    });
  }

  /** So many rows leave each dispatch within the time of a submission. */
  private sliceRows(stage: Kernel[], batch: Batch): number {
    let rows = this.program.slice_rows;
    for (const { dispatch } of stage) {
      if (dispatch.rows === "outputs" || dispatch.needs === "one row") continue;
      const groups = Math.floor((this.gpu.budget - WORK_A_DISPATCH) / workOf(dispatch, batch));
      rows = Math.min(rows, groups * dispatch.rows_per_group);
    }
    return Math.max(1, rows);
  }

  private runSlice(stage: Kernel[], batch: Batch, start: number, stop: number): Promise<void> {
    const hasOutput = batch.outRow !== undefined && start <= batch.outRow && batch.outRow < stop;
    const counts = { tokens: stop - start, outputs: Number(hasOutput) };
    this.gpu.writeBatch(Int32Array.of(start, stop, 0, counts.outputs));
    const commands: Command[] = [];
    for (const kernel of stage) {
      const { needs, rows, rows_per_group } = kernel.dispatch;
      const count = counts[rows];
      if (!count || (needs && needs !== (count === 1 ? "one row" : "several rows"))) continue;
      const rowGroups = Math.ceil(count / rows_per_group);
      const work = WORK_A_DISPATCH + rowGroups * workOf(kernel.dispatch, batch);
      commands.push({ kernel, rowGroups, work });
    }
    return this.gpu.run(commands);
  }
}

function workOf({ work, most_places }: Dispatch, { past, tokens }: Batch): number {
  if (!most_places) return work;
  return work * Math.max(FEWEST_PLACES, Math.min(past + tokens.length, most_places));
}

/** The buffers' sizes for this context window, which need not be the package's default. */
function bufferSizes(model: Lowered, encoder: LoweredProgram | undefined, tokens: number) {
  const sizes = model.buffers.map(({ size }) => size);
  for (const { kind, layers } of model.state) {
    const pages = kind === "recurrent" ? 1 : pagesFor(tokens);
    for (const { buffer, page_bytes } of layers) sizes[buffer] = pages * page_bytes;
  }
  for (const [buffer, rowBytes] of encoder?.carried ?? []) {
    sizes[buffer] = rowBytes * PAGE_TOKENS * pagesFor(tokens);
  }
  return sizes;
}

/** `embedding` is given for an embedding model. */
export async function openWebGpu(
  adapter: GPUAdapter,
  model: Lowered,
  weights: AsyncIterable<Uint8Array>,
  contextWindow: number,
  embedding?: EmbeddingSettings,
): Promise<Executor> {
  const program = model.programs[embedding ? "encoder" : "main"];
  if (model.version > LOWERED_VERSION || !program || Object.keys(program.inputs).length) {
    throw new EngineError("unsupported", "This package needs a later runtime for WebGPU.");
  }
  const gpu = await Gpu.open(adapter, bufferSizes(model, embedding && program, contextWindow));
  try {
    const kernels = await gpu.checked(() => gpu.kernels(model, program.stages.flat()));
    const stages = program.stages.map((stage) => kernels.splice(0, stage.length));
    await gpu.upload(model, weights);
    return new WebGpuExecutor(gpu, model, program, stages, contextWindow, embedding);
  } catch (error) {
    gpu.destroy();
    throw error;
  }
}
