// Calls to the server. Paths are relative, so that the page works behind a proxy's prefix.

const KEY = "tokenmill.key";

export const keys = {
  get: () => sessionStorage.getItem(KEY) ?? localStorage.getItem(KEY),
  set(key, remember) {
    localStorage.removeItem(KEY);
    sessionStorage.removeItem(KEY);
    (remember ? localStorage : sessionStorage).setItem(KEY, key);
  },
};

export class ServerError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

async function send(path, { body, signal, method = body ? "POST" : "GET", key = keys.get() } = {}) {
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  let response;
  try {
    response = await fetch(path, { method, headers, signal, body: JSON.stringify(body) });
  } catch (error) {
    throw signal?.aborted ? error : new ServerError("The server cannot be reached.", 0);
  }
  if (response.ok) return response;
  const failure = await response.json().catch(() => ({}));
  throw new ServerError(failure.error?.message ?? response.statusText, response.status);
}

export async function call(path, options) {
  return (await send(path, options)).json();
}

export const pathOf = (name) => encodeURIComponent(name);

async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let piece; !(piece = await reader.read()).done;) {
    const lines = (unread + piece.value).split("\n");
    unread = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new ServerError(event.error.message, 500);
      yield event;
    }
  }
  throw new ServerError("The connection broke before the reply had ended.", 0);
}

/** Streams a chat or a plain completion. `onUpdate` gets the whole reply so far. Never throws. */
export async function generate(request, signal, onUpdate) {
  const path = request.messages ? "v1/chat/completions" : "v1/completions";
  const body = { ...request, stream: true, stream_options: { include_usage: true } };
  const reply = { role: "assistant", model: request.model, content: "", reasoning: "" };
  const start = performance.now();
  let first = null;
  try {
    for await (const { choices, usage } of eventsOf(await send(path, { body, signal }))) {
      const now = performance.now();
      first ??= now;
      for (const { delta, text, finish_reason } of choices) {
        reply.content += delta?.content ?? text ?? "";
        reply.reasoning += delta?.reasoning_content ?? "";
        reply.finish = finish_reason ?? reply.finish;
      }
      if (usage) reply.speed = speedOf(usage, (first - start) / 1000, (now - first) / 1000);
      onUpdate({ ...reply });
    }
  } catch (error) {
    if (signal.aborted) reply.finish = "stopped";
    else reply.error = error.message;
  }
  return reply;
}

function speedOf(usage, firstSeconds, restSeconds) {
  const tokens = usage.completion_tokens;
  return {
    tokens,
    firstSeconds,
    totalSeconds: firstSeconds + restSeconds,
    rate: tokens > 1 && restSeconds > 0 ? (tokens - 1) / restSeconds : null,
    promptTokens: usage.prompt_tokens,
    cachedTokens: usage.prompt_tokens_details.cached_tokens,
  };
}
