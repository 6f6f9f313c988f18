// The requests of the Models view. All but the first two are Ollama's.
import { ServerError, call, linesOf, send } from "./api.js";

export const readLibrary = (signal) => call("library", { signal });

export const readFit = (model, key) => call("library/fit", { body: { model }, key });

export const load = (model) => call("api/generate", { body: { model } });

export const unload = (model) => call("api/generate", { body: { model, keep_alive: 0 } });

export const remove = (model, key) =>
  call("api/delete", { method: "DELETE", body: { model }, key });

/** `onProgress` gets the bytes `done` and the `total` of the files that have begun. */
export async function pull(model, key, signal, onProgress) {
  const files = new Map();
  const sumOf = (field) => [...files.values()].reduce((sum, file) => sum + file[field], 0);
  for await (const line of linesOf(await send("api/pull", { body: { model }, key, signal }))) {
    const record = JSON.parse(line);
    if (record.error) throw new ServerError(record.error, 500);
    if (record.status === "success") return;
    if (!record.digest) continue;
    files.set(record.digest, record);
    onProgress({ done: sumOf("completed"), total: sumOf("total") });
  }
  throw new ServerError("The connection broke. Pull it again to go on from here.", 0);
}

/** The server words these for programs. */
export function problemOf({ status, message }) {
  if (status === 401) return "The server does not accept this admin key.";
  return message.replace(/^model not found: /, "");
}
