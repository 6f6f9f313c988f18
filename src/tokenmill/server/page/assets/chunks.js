// Joins OpenAI's streamed chunks into a reply, and times it.

// Drawing a long reply may take longer than a fast model takes for a token.
const UPDATE_MS = 30;
// Chunks that arrive in one burst say nothing of the model's speed.
const SHORTEST_TIMED_SECONDS = 0.02;

export function emptyReply(model) {
  return { role: "assistant", model, content: "", reasoning: "" };
}

export const isEmptyReply = (reply) => !reply.content && !reply.reasoning && !reply.calls?.length;

/** The fields that say why a reply ended early. */
export function endingOf(error, signal) {
  if (signal.aborted) return { finish: "stopped" };
  const code = error.status === 413 ? "request_too_large" : error.code;
  const errorCode = typeof code === "string" ? code : undefined;
  return { error: error.message, errorCode, errorParam: error.param ?? undefined };
}

function withCallPiece(calls = [], { index, id, function: piece }) {
  const call = calls[index] ?? { id, name: piece.name, arguments: "" };
  return calls.toSpliced(index, 1, {
    ...call,
    arguments: call.arguments + (piece.arguments ?? ""),
  });
}

function speedOf(usage, firstSeconds, restSeconds) {
  const tokens = usage.completion_tokens;
  return {
    tokens,
    firstSeconds,
    totalSeconds: firstSeconds + restSeconds,
    rate: tokens > 1 && restSeconds > SHORTEST_TIMED_SECONDS ? (tokens - 1) / restSeconds : null,
    promptTokens: usage.prompt_tokens,
    cachedTokens: usage.prompt_tokens_details?.cached_tokens ?? 0,
  };
}

/** `onUpdate` gets the whole reply so far. A failure is part of the result, and is not thrown. */
export async function collectReply(model, chunks, signal, onUpdate) {
  const reply = emptyReply(model);
  const start = performance.now();
  let first = null;
  let timer = null;
  function update() {
    timer = null;
    onUpdate({ ...reply });
  }
  try {
    for await (const { choices, usage } of chunks) {
      const now = performance.now();
      first ??= now;
      for (const { delta, text, finish_reason } of choices) {
        reply.content += delta?.content ?? text ?? "";
        reply.reasoning += delta?.reasoning_content ?? "";
        if (delta?.tool_calls) reply.calls = delta.tool_calls.reduce(withCallPiece, reply.calls);
        if (finish_reason) reply.finish = finish_reason;
      }
      if (usage) reply.speed = speedOf(usage, (first - start) / 1000, (now - first) / 1000);
      timer ??= setTimeout(update, UPDATE_MS);
    }
  } catch (error) {
    Object.assign(reply, endingOf(error, signal));
  }
  clearTimeout(timer);
  return reply;
}
