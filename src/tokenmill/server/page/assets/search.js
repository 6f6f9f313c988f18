// Finds conversations by any text in any of their branches.
import { titleOf } from "./conversations.js";

const CHARACTERS_BEFORE = 12;
const CHARACTERS_AFTER = 60;

function textsOf({ content, reasoning = "", files = [], calls = [], results = [] }) {
  return [
    content,
    reasoning ?? "",
    ...files.flatMap(({ name, text }) => [name, text]),
    ...calls.flatMap((call) => [call.name, call.arguments]),
    ...results.map((result) => result.content),
  ];
}

function patternOf(query) {
  const escaped = query.trim().replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  return new RegExp(escaped.replace(/\s+/g, "\\s+"), "iu");
}

function findIn(conversation, pattern) {
  for (const message of [...conversation.messages, conversation.draft]) {
    for (const text of textsOf(message)) {
      const at = text.search(pattern);
      if (at < 0) continue;
      const start = Math.max(0, at - CHARACTERS_BEFORE);
      const excerpt = (start ? "…" : "") + text.slice(start, at + CHARACTERS_AFTER);
      return { conversation, messageId: message.id, excerpt };
    }
  }
  return pattern.test(titleOf(conversation)) ? { conversation } : null;
}

/** `{conversation, messageId, excerpt}` of each first match. Letter case does not count. */
export function search(conversations, query) {
  if (!query.trim()) return conversations.map((conversation) => ({ conversation }));
  const pattern = patternOf(query);
  return conversations.map((one) => findIn(one, pattern)).filter(Boolean);
}
