// A WebGPU device that holds a lowered model, and submissions that are bounded in time.
import { EngineError, megabytes, messageOf } from "./errors.ts";
import type { Dispatch, Lowered, Output } from "./lowered.ts";

// Far below the two seconds after which a driver resets the device, and short for a desktop.
const SECONDS_A_SUBMISSION = 0.05;
const FIRST_RATE = 2e8;
// The alignment of uniform buffers on every adapter, and room for a dispatch's numbers.
const NUMBERS_BYTES = 256;

export interface Kernel {
  dispatch: Dispatch;
  pipeline: GPUComputePipeline;
  bindings: GPUBindGroup;
}

export interface Command {
  kernel: Kernel;
  rowGroups: number;
  work: number;
}

export class Gpu {
  /** Work a second, as measured. */
  private rate = FIRST_RATE;
  private failure: EngineError | undefined;
  private buffers: GPUBuffer[] = [];
  private readonly batchLayout: GPUBindGroupLayout;
  private batch: { buffer: GPUBuffer; bindings: GPUBindGroup } | undefined;
  private readable: GPUBuffer | undefined;

  private constructor(private readonly device: GPUDevice) {
    this.batchLayout = this.layoutOf(["read-only-storage"]);
    void device.lost.then(({ message }) => {
      const advice = "Load the model again.";
      this.failure = new EngineError("device_lost", `The GPU was lost: ${message} ${advice}`);
    });
  }

  /** `sizes` are the bytes of the model's buffers. */
  static async open(adapter: GPUAdapter, sizes: number[]): Promise<Gpu> {
    const { maxBufferSize, maxStorageBufferBindingSize } = adapter.limits;
    const largest = sizes.reduce((a, b) => Math.max(a, b));
    const limit = Math.min(maxBufferSize, maxStorageBufferBindingSize);
    if (largest > limit) {
      throw new EngineError(
        "out_of_memory",
        `This context needs a buffer of ${megabytes(largest)}, and the GPU allows ` +
          `${megabytes(limit)}. Use a smaller context.`,
      );
    }
    const requiredLimits = { maxBufferSize, maxStorageBufferBindingSize };
    const gpu = new Gpu(await adapter.requestDevice({ requiredLimits }));
    await gpu.checked(async () => {
      gpu.buffers = sizes.map((size) => gpu.storage(size));
    });
    return gpu;
  }

  /** The most work that one submission should have. */
  get budget(): number {
    return this.rate * SECONDS_A_SUBMISSION;
  }

  destroy(): void {
    this.device.destroy();
  }

  /** WebGPU reports its errors aside, and carries on with zeros. This throws them. */
  async checked<Result>(action: () => Promise<Result>): Promise<Result> {
    if (this.failure) throw this.failure;
    const filters = ["validation", "internal", "out-of-memory"] as const;
    for (const filter of filters) this.device.pushErrorScope(filter);
    const [outcome] = await Promise.allSettled([action()]);
    const errors = await Promise.all(filters.map(() => this.device.popErrorScope()));
    if (this.failure) throw this.failure;
    const error = errors.find((one) => one !== null);
    if (error instanceof GPUOutOfMemoryError) {
      const advice = "Close other tabs, or use a smaller model or context.";
      throw new EngineError("out_of_memory", `The GPU has too little memory. ${advice}`);
    }
    if (error) throw new EngineError("failed", `WebGPU has failed: ${error.message}`);
    if (outcome.status === "fulfilled") return outcome.value;
    if (outcome.reason instanceof EngineError) throw outcome.reason;
    throw new EngineError("failed", `WebGPU has failed: ${messageOf(outcome.reason)}`);
  }

  /** Fills the buffers that have content, in order, from one stream of bytes. */
  async upload(model: Lowered, weights: AsyncIterable<Uint8Array>): Promise<void> {
    const empty = this.buffers.filter((_, index) => model.buffers[index]!.has_content).values();
    const mismatch = new EngineError("damaged_package", "The weights do not fit the program.");
    let buffer = empty.next().value;
    let filled = 0;
    for await (const shard of weights) {
      await this.checked(async () => {
        for (let start = 0; start < shard.length;) {
          if (!buffer) throw mismatch;
          const size = Math.min(shard.length - start, buffer.size - filled);
          this.device.queue.writeBuffer(
            buffer,
            filled,
            shard.buffer,
            shard.byteOffset + start,
            size,
          );
          start += size;
          filled += size;
          if (filled === buffer.size) [buffer, filled] = [empty.next().value, 0];
        }
        await this.device.queue.onSubmittedWorkDone(); // Frees the copy that waits to be sent.
      });
    }
    if (buffer) throw mismatch;
  }

  /** Compiles the shaders side by side, and binds each dispatch's numbers and buffers. */
  async kernels(model: Lowered, dispatches: Dispatch[]): Promise<Kernel[]> {
    const pipelines = await Promise.all(model.shaders.map((shader) => this.compile(shader)));
    const usage = GPUBufferUsage.UNIFORM | GPUBufferUsage.COPY_DST;
    const numbers = this.device.createBuffer({ size: NUMBERS_BYTES * dispatches.length, usage });
    return dispatches.map((dispatch, index) => {
      const pipeline = pipelines[dispatch.shader]!;
      const offset = NUMBERS_BYTES * index;
      this.device.queue.writeBuffer(numbers, offset, Uint32Array.from(dispatch.numbers));
      const bindings = this.bind(pipeline.getBindGroupLayout(0), [
        { buffer: numbers, offset, size: NUMBERS_BYTES },
        ...dispatch.buffers.map((number) => ({ buffer: this.buffers[number]! })),
      ]);
      return { dispatch, pipeline, bindings };
    });
  }

  /** Writes the start of the batch's buffer. */
  writeBatch(words: Int32Array): void {
    if (!this.batch || this.batch.buffer.size < words.byteLength) {
      this.batch?.buffer.destroy();
      const buffer = this.storage(2 * words.byteLength);
      this.batch = { buffer, bindings: this.bind(this.batchLayout, [{ buffer }]) };
    }
    this.device.queue.writeBuffer(this.batch.buffer, 0, words.buffer);
  }

  /** Submits the commands in groups, each sized by the measured rate to take little time. */
  async run(commands: Command[]): Promise<void> {
    let gathered: Command[] = [];
    let work = 0;
    for (const command of commands) {
      if (gathered.length && work + command.work > this.budget) {
        await this.submit(gathered, work);
        [gathered, work] = [[], 0];
      }
      gathered.push(command);
      work += command.work;
    }
    if (gathered.length) await this.submit(gathered, work);
  }

  /** The first row of an output. */
  async read({ buffer, start, width }: Output): Promise<Float32Array> {
    const usage = GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST;
    const readable = (this.readable ??= this.device.createBuffer({ size: 4 * width, usage }));
    const encoder = this.device.createCommandEncoder();
    encoder.copyBufferToBuffer(this.buffers[buffer]!, 4 * start, readable, 0, 4 * width);
    this.device.queue.submit([encoder.finish()]);
    await readable.mapAsync(GPUMapMode.READ);
    const row = new Float32Array(readable.getMappedRange().slice(0));
    readable.unmap();
    return row;
  }

  private async submit(commands: Command[], work: number): Promise<void> {
    const encoder = this.device.createCommandEncoder();
    const pass = encoder.beginComputePass();
    pass.setBindGroup(1, this.batch!.bindings);
    for (const { kernel, rowGroups } of commands) {
      pass.setPipeline(kernel.pipeline);
      pass.setBindGroup(0, kernel.bindings);
      pass.dispatchWorkgroups(kernel.dispatch.groups[0], rowGroups, kernel.dispatch.groups[1]);
    }
    pass.end();
    const start = performance.now();
    this.device.queue.submit([encoder.finish()]);
    await this.device.queue.onSubmittedWorkDone();
    // A slow submission counts at once, and quick ones by degrees.
    const seconds = Math.max((performance.now() - start) / 1000, 1e-6);
    const measured = work / seconds;
    if (seconds > SECONDS_A_SUBMISSION) this.rate = Math.min(this.rate, measured);
    else if (measured > this.rate) this.rate = Math.min(measured, 2 * this.rate);
  }

  private compile({ code, writes }: Lowered["shaders"][number]): Promise<GPUComputePipeline> {
    const storage = writes.map((isWritten) => (isWritten ? "storage" : "read-only-storage"));
    const bindGroupLayouts = [this.layoutOf(["uniform", ...storage]), this.batchLayout];
    return this.device.createComputePipelineAsync({
      layout: this.device.createPipelineLayout({ bindGroupLayouts }),
      compute: { module: this.device.createShaderModule({ code }), entryPoint: "main" },
    });
  }

  private storage(size: number): GPUBuffer {
    const usage = GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC | GPUBufferUsage.COPY_DST;
    return this.device.createBuffer({ size, usage });
  }

  private layoutOf(types: GPUBufferBindingType[]): GPUBindGroupLayout {
    const visibility = GPUShaderStage.COMPUTE;
    const entries = types.map((type, binding) => ({ binding, visibility, buffer: { type } }));
    return this.device.createBindGroupLayout({ entries });
  }

  private bind(layout: GPUBindGroupLayout, resources: GPUBufferBinding[]): GPUBindGroup {
    const entries = resources.map((resource, binding) => ({ binding, resource }));
    return this.device.createBindGroup({ layout, entries });
  }
}
