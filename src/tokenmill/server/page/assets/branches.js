// A conversation's messages form a tree. `leaf` picks the branch that is shown.

/** From the first message to the one with the id. */
export function pathTo({ messages }, id) {
  const byId = new Map(messages.map((message) => [message.id, message]));
  const path = [];
  for (let message = byId.get(id); message; message = byId.get(message.parent)) path.push(message);
  return path.reverse();
}

/** The id of the newest message at or below `id`. A parent is always older than its children. */
export function newestBelow({ messages }, id) {
  const below = new Set([id]);
  for (const message of messages) if (below.has(message.parent)) below.add(message.id);
  return [...below].at(-1);
}

export function shownPath(conversation) {
  const { messages, leaf } = conversation;
  const start = messages.some(({ id }) => id === leaf) ? leaf : null;
  return pathTo(conversation, newestBelow(conversation, start));
}

/** By a parent's id, or null, its children from the oldest. */
export const childrenOf = ({ messages }) => Map.groupBy(messages, ({ parent }) => parent);
