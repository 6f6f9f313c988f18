// How much of the context window a conversation fills, and which turns to leave out.
import { textOf } from "./prompt.js";

const CHARACTERS_PER_IMAGE = 2000;
const OVERFLOW_CODES = ["context_length_exceeded", "request_too_large"];
export const NEARLY_FULL = 0.8;

export const tokensUsedBy = ({ speed }) => (speed ? speed.promptTokens + speed.tokens : 0);

export const lastCounted = (path) => path.findLast((message) => message.speed);

export const didOverflow = (reply) => OVERFLOW_CODES.includes(reply.errorCode);

export const filledWindow = (reply) =>
  reply.finish === "length" && tokensUsedBy(reply) >= reply.contextWindow;

function sizeOf(message) {
  const { images = [], results = [] } = message;
  const texts = [textOf(message), ...results.map(({ content }) => content)];
  return texts.join("").length + images.length * CHARACTERS_PER_IMAGE;
}

/**
 * The index of the user's turn that leaves about half of what `history` has from `start` on.
 * It is `start` if only one turn is left. Few large cuts let the prefix cache serve most turns.
 */
export function laterStart(history, start) {
  const sizes = history.map(sizeOf);
  const half = sizes.slice(start).reduce((sum, size) => sum + size, 0) / 2;
  let [later, passed] = [start, 0];
  for (let index = start + 1; index < history.length; index++) {
    passed += sizes[index - 1];
    if (history[index].role !== "user") continue;
    later = index;
    if (passed >= half) break;
  }
  return later;
}

/** Where the last reply's prompt started, or later if that left little room. */
export function usualStart(history, contextWindow) {
  const last = lastCounted(history);
  if (last?.contextWindow !== contextWindow) return 0;
  const start = last.messagesLeftOut ?? 0;
  return tokensUsedBy(last) < NEARLY_FULL * contextWindow ? start : laterStart(history, start);
}
