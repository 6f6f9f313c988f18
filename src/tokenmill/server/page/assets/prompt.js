// From stored messages to the request that a model gets.
import { canChat } from "./facts.js";
import { openingOf, samplingOf, toolsOf } from "./settings.js";

const IMAGE_FIELD = /^messages\[(\d+)\]\.content\[(\d+)\]\.image_url/;

function fenced({ name, text }) {
  const runs = text.match(/`+/g) ?? [];
  const fence = "`".repeat(runs.reduce((most, run) => Math.max(most, run.length + 1), 3));
  return `${name}:\n${fence}\n${text}\n${fence}`;
}

export function textOf({ content, files = [] }) {
  return [...files.map(fenced), content].filter(Boolean).join("\n\n");
}

function userTurns(message, images) {
  const text = textOf(message);
  if (!images.length) return [{ role: "user", content: text || "[An image is left out.]" }];
  const pictures = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return [{ role: "user", content: [...pictures, { type: "text", text }] }];
}

function assistantTurns({ content, reasoning, calls, finish }) {
  // The arguments of a call that was cut off are not JSON.
  const whole = finish === "tool_calls" ? calls : undefined;
  if (!content && !whole) return [];
  const tool_calls = whole?.map(({ id, ...call }) => ({ id, type: "function", function: call }));
  return [{ role: "assistant", content, reasoning_content: reasoning || undefined, tool_calls }];
}

function toolTurns({ results = [] }) {
  return results.map(({ id, content }) => ({ role: "tool", tool_call_id: id, content }));
}

/** The picture that an error's `param` names, or the oldest if it names the messages as a whole. */
export function blamedImage({ messages }, param = "") {
  const [, turn, part] = IMAGE_FIELD.exec(param) ?? [];
  if (turn) return messages[turn].content[part].image_url.url;
  if (param !== "messages") return undefined;
  return messages.find(({ content }) => Array.isArray(content))?.content[0].image_url.url;
}

/** Returns the request, and how many of the history's images it lacks, such as the `refused`. */
export function requestOf(history, model, facts, settings, refused = new Set()) {
  const isSendable = (url) => facts.takes_images && !refused.has(url);
  let imagesLeftOut = 0;
  const turns = history.flatMap((message) => {
    if (message.role === "assistant") return assistantTurns(message);
    if (message.role === "tool") return toolTurns(message);
    const images = message.images?.filter(isSendable) ?? [];
    imagesLeftOut += (message.images?.length ?? 0) - images.length;
    return userTurns(message, images);
  });
  const messages = [...openingOf(settings), ...turns];
  const request = { model, messages, tools: toolsOf(settings), ...samplingOf(settings) };
  return { request, imagesLeftOut };
}

/** The same for one message, which a model that does not chat continues. */
export function loneRequestOf(message, model, facts, settings) {
  if (canChat(facts)) return requestOf([message], model, facts, settings);
  const request = { model, prompt: textOf(message), ...samplingOf(settings) };
  return { request, imagesLeftOut: message.images.length };
}
