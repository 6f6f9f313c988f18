// Calls to the server. Paths are relative, so that the page works behind a proxy's prefix.
import { collectReply } from "./chunks.js";

const KEY = "tokenmill.key";
const GATEWAY_STATUSES = [502, 503, 504];

export const keys = {
  get: () => sessionStorage.getItem(KEY) ?? localStorage.getItem(KEY),
  set(key, remember) {
    localStorage.removeItem(KEY);
    sessionStorage.removeItem(KEY);
    (remember ? localStorage : sessionStorage).setItem(KEY, key);
  },
};

/** `status` is 0 if no answer came. `body` is a refusal's JSON, which gives `param` and `code`. */
export class ServerError extends Error {
  constructor(message, status, { param, code } = {}) {
    super(message);
    Object.assign(this, { status, param, code });
  }
}

/** `error` is OpenAI's object or Ollama's text. A proxy's error has neither. */
function errorOf(error, status) {
  if (typeof error === "string") return new ServerError(error, status);
  if (error?.message) return new ServerError(error.message, status, error);
  const what = GATEWAY_STATUSES.includes(status) ? "cannot be reached" : "refused the request";
  return new ServerError(`The server ${what} (status ${status}).`, status);
}

/** A header holds bytes, and the server reads a key as UTF-8. */
const headerBytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));

/** Names a character that a word processor or a keyboard layout has likely put in a refused key. */
function checkRefusedKey(key) {
  const [odd] = key.match(/[^ -~]/u) ?? [];
  if (!odd) return;
  const number = odd.codePointAt(0).toString(16).toUpperCase().padStart(4, "0");
  throw new ServerError(
    `The server does not accept this key. It contains ${odd} (U+${number}), which is not ASCII.`,
    400,
  );
}

/** Resolves to a successful response. `body` is sent as JSON, unless it is a `FormData`. */
export async function send(
  path,
  { body, signal, method = body ? "POST" : "GET", key = keys.get() } = {},
) {
  const isForm = body instanceof FormData;
  const headers = isForm ? {} : { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${headerBytes(key)}`;
  let response;
  try {
    const payload = isForm ? body : JSON.stringify(body);
    response = await fetch(path, { method, headers, signal, body: payload });
  } catch (error) {
    throw signal?.aborted ? error : new ServerError("The server cannot be reached.", 0);
  }
  if (response.ok) return response;
  if (response.status === 401 && key && key !== keys.get()) checkRefusedKey(key);
  const failure = await response.json().catch(() => null);
  throw Object.assign(errorOf(failure?.error, response.status), { body: failure });
}

export async function call(path, options) {
  return (await send(path, options)).json();
}

export const pathOf = (name) => encodeURIComponent(name);

/** The lines of a streamed response. They simply end if the connection breaks or is aborted. */
export async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  while (true) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = (unread + value).split("\n");
    unread = lines.pop();
    yield* lines;
  }
}

/** The JSON of each server-sent event, up to OpenAI's end mark. */
export async function* eventsOf(response) {
  for await (const line of linesOf(response)) {
    if (line === "data: [DONE]") return;
    if (!line.startsWith("data: ")) continue;
    const event = JSON.parse(line.slice("data: ".length));
    if (event.error) throw errorOf(event.error, 500);
    yield event;
  }
  throw new ServerError("The connection to the server broke before the reply had ended.", 0);
}

/** OpenAI's chunks for a chat, or for a plain completion if the request has no `messages`. */
export async function* chunksOf(request, signal) {
  const path = request.messages ? "v1/chat/completions" : "v1/completions";
  const body = { ...request, stream: true, stream_options: { include_usage: true } };
  yield* eventsOf(await send(path, { body, signal }));
}

export function generate(request, signal, onUpdate) {
  return collectReply(request.model, chunksOf(request, signal), signal, onUpdate);
}
