// The page's end of the worker.
import { EngineError } from "./errors.ts";
import type { FromWorker, Job, ToWorker } from "./protocol.ts";

export class Connection {
  private readonly worker = new Worker(new URL("./worker.js", import.meta.url), { type: "module" });
  private readonly jobs = new Map<number, ReadableStreamDefaultController<unknown>>();
  private lastId = 0;
  private closedBy: unknown;

  constructor() {
    this.worker.onmessage = ({ data }) => this.receive(data);
    this.worker.onerror = (event) => {
      event.preventDefault();
      const reason = event.message ?? "its script cannot be loaded";
      this.close(new EngineError("failed", `The model's worker has stopped: ${reason}.`));
    };
  }

  /** Yields the job's values. Leaving early, or an abort, cancels it. */
  async *run<Value>(job: Job, signal?: AbortSignal): AsyncGenerator<Value> {
    signal?.throwIfAborted();
    if (this.closedBy) throw this.closedBy;
    const id = ++this.lastId;
    const values = new ReadableStream<Value>({ start: (own) => this.jobs.set(id, own) });
    const abort = () => this.fail(id, signal?.reason);
    signal?.addEventListener("abort", abort);
    try {
      this.send({ id, ...job });
      const reader = values.getReader();
      for (let next; !(next = await reader.read()).done;) {
        signal?.throwIfAborted(); // The worker may have finished already.
        yield next.value;
      }
    } finally {
      signal?.removeEventListener("abort", abort);
      this.fail(id, undefined);
    }
  }

  /** Each job that waits or runs ends with what it has. */
  interrupt(): void {
    for (const id of this.jobs.keys()) this.send({ id, kind: "cancel" });
  }

  close(reason: unknown): void {
    this.closedBy ??= reason;
    for (const id of this.jobs.keys()) this.fail(id, reason);
    this.worker.terminate();
  }

  private send(message: ToWorker): void {
    // Unlike a structured clone, JSON also takes the proxies in which frameworks keep their state.
    this.worker.postMessage(JSON.parse(JSON.stringify(message, refuseNonFinite)));
  }

  private receive(message: FromWorker): void {
    const job = this.jobs.get(message.id);
    if (message.kind === "value") return job?.enqueue(message.value);
    this.jobs.delete(message.id);
    if (message.kind === "end") job?.close();
    else job?.error(new EngineError(message.code, message.message));
  }

  private fail(id: number, reason: unknown): void {
    this.jobs.get(id)?.error(reason);
    if (this.jobs.delete(id)) this.send({ id, kind: "cancel" });
  }
}

/** JSON would turn such a number into null, which means the default. */
function refuseNonFinite(name: string, value: unknown): unknown {
  if (typeof value !== "number" || Number.isFinite(value)) return value;
  throw new EngineError("bad_request", `${name} must be a finite number.`);
}
