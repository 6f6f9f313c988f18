// What a person can do in one conversation. Each action reads the conversation as it is by then.
import { newestBelow, pathTo, shownPath } from "./branches.js";
import { laterStart } from "./context.js";
import { EMPTY_DRAFT, isEmptyDraft } from "./conversations.js";

/** `ensureStored` stores a new conversation. `focus` goes to the box for the next message. */
export function actionsOf(id, { store, replies, ensureStored, focus }) {
  const now = () => store.get(id);

  function update(fields) {
    ensureStored();
    store.update(id, fields);
  }
  function changeDraft(fieldsOf) {
    ensureStored();
    if (now()) store.updateDraft(id, fieldsOf(now().draft));
  }
  /** Moves writing from the draft, whose fields `cleared` replaces, to a message below `parent`. */
  function post(parent, message, cleared) {
    store.updateDraft(id, cleared);
    replies.answer(id, store.addMessage(id, parent, message));
    focus();
  }
  function send(message, cleared = EMPTY_DRAFT) {
    ensureStored();
    post(shownPath(now()).at(-1)?.id ?? null, message, cleared);
  }
  function retry(reply, start) {
    replies.retry(id, reply, start);
    focus();
  }

  return {
    update,
    changeDraft,
    send,
    retry,
    stop: () => replies.stop(id),
    suggest: (content) => send({ role: "user", content }, {}),
    showBranch: (messageId) => update({ leaf: newestBelow(now(), messageId) }),
    edit: (message, content) => changeDraft(() => ({ edit: { id: message.id, content } })),
    cancelEdit() {
      changeDraft(() => ({ edit: null }));
      focus();
    },
    sendEdit({ parent, images = [], files = [] }) {
      const message = { role: "user", content: now().draft.edit.content, images, files };
      if (!isEmptyDraft(message)) post(parent, message, { edit: null });
    },
    sendResults(reply) {
      const typed = now().draft.results;
      const results = reply.calls.map((call) => ({
        id: call.id,
        name: call.name,
        content: typed[call.id],
      }));
      post(reply.id, { role: "tool", content: "", results }, { results: null });
    },
    /** Where a shorter prompt than that of `outcome` would start, or null if there is none. */
    laterStartFor(reply, { messagesLeftOut: start = 0 }) {
      const later = laterStart(pathTo(now(), reply.parent), start);
      return later > start ? later : null;
    },
    retryFrom(reply, start) {
      update({ settings: { ...now().settings, drops_oldest: "on" } });
      retry(reply, start);
    },
  };
}
