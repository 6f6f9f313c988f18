// The worker holds one model, and runs its jobs one after another.
import { Chat } from "./chat.ts";
import { embed } from "./embeddings.ts";
import { EngineError, messageOf } from "./errors.ts";
import { loadModel, type Model } from "./model.ts";
import type { FromWorker, Job, ToWorker } from "./protocol.ts";
import { refuse } from "./validation.ts";

let model: Model;
let chat: Chat | undefined;
let queue = Promise.resolve();
/** The jobs that wait or run, and are not cancelled. */
const wanted = new Set<number>();

const send = (message: FromWorker) => postMessage(message);

// A timer would wait for at least 4 ms.
const channel = new MessageChannel();
function afterWaitingMessages(): Promise<unknown> {
  channel.port2.postMessage(null);
  return new Promise((resolve) => (channel.port1.onmessage = resolve));
}

async function* valuesOf(id: number, job: Job): AsyncIterable<unknown> {
  const isCancelled = () => afterWaitingMessages().then(() => !wanted.has(id));
  if (job.kind === "load") {
    model = await loadModel(new URL(job.folder), job.options, (report) =>
      send({ id, kind: "value", value: { report } }),
    );
    if (model.info.task === "generate") chat = new Chat(model);
    yield { info: model.info };
  } else if (job.kind === "chat") {
    if (!chat) refuse(`${model.info.model} embeds texts, and does not chat.`);
    yield* chat.reply(job.request, isCancelled);
  } else {
    if (chat) refuse(`${model.info.model} chats, and does not embed texts.`);
    yield* embed(model, job.request, isCancelled);
  }
}

function asEngineError(error: unknown): EngineError {
  if (error instanceof EngineError) return error;
  if (error instanceof RangeError && /allocat|memory/i.test(error.message)) {
    return new EngineError("out_of_memory", "The page has run out of memory. Close other tabs.");
  }
  return new EngineError("failed", messageOf(error));
}

async function run(id: number, job: Job): Promise<void> {
  try {
    for await (const value of valuesOf(id, job)) send({ id, kind: "value", value });
    send({ id, kind: "end" });
  } catch (error) {
    // A trap leaves the library in an unknown state. As an uncaught error, it ends the engine.
    if (error instanceof WebAssembly.RuntimeError) return reportError(error);
    const { code, message } = asEngineError(error);
    send({ id, kind: "error", code, message });
  } finally {
    wanted.delete(id);
  }
}

onmessage = ({ data }: MessageEvent<ToWorker>) => {
  if (data.kind === "cancel") return void wanted.delete(data.id);
  wanted.add(data.id);
  queue = queue.then(() => run(data.id, data));
};
