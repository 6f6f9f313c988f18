// All that Chat and Compare need from whatever produces replies. They take it as `backend`.
import { call, chunksOf, pathOf } from "./api.js";

const PROBE_MS = 5000;
// A browser opens six connections to a host, and the page's other calls need some.
const MOST_STREAMS = 4;
const streams = new Set();

async function* queuedChunks(request, signal) {
  const aborted = new Promise((resolve) => signal.addEventListener("abort", resolve));
  while (streams.size >= MOST_STREAMS) {
    signal.throwIfAborted();
    await Promise.race([...streams, aborted]);
  }
  const { promise: ended, resolve: end } = Promise.withResolvers();
  streams.add(ended);
  try {
    yield* chunksOf(request, signal);
  } finally {
    streams.delete(ended);
    end();
  }
}

export const server = {
  /** Resolves to the model's facts, such as `use`, `context_window` and `takes_images`. */
  describe: (model, signal) => call(`describe/${pathOf(model)}`, { signal }),

  /** Resolves once the model can answer at once. */
  load: (model, signal) => call("tokenize", { body: { model, prompt: "" }, signal }),

  /**
   * Yields OpenAI's chunks for OpenAI's request, the last with `usage`. It throws once `signal`
   * aborts, and an error with the code `context_length_exceeded` if the prompt is too long.
   */
  stream: queuedChunks,

  /** Resolves to false if a silent reply is due to a freeze, and not to a long prompt or a queue. */
  isResponsive: () =>
    fetch("health", { signal: AbortSignal.timeout(PROBE_MS) }).then(
      () => true,
      () => false,
    ),
};
