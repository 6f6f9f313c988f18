// Conversations in the browser's IndexedDB, one record each. docs/compatibility.md has the format.
import { idb, useEffect, useState } from "./vendor.js";

const VERSION = 1;
const LONGEST_WRITE_MS = 2000;
const store = idb.createStore("tokenmill", "conversations");

export function newConversation(model, settings) {
  const id = crypto.getRandomValues(new Uint32Array(4)).join("-");
  return { version: VERSION, id, updated: Date.now(), model, settings, messages: [] };
}

export function titleOf({ messages }) {
  return messages[0]?.content.trim().slice(0, 80) || "Image";
}

const newestFirst = (all) => all.toSorted((a, b) => b.updated - a.updated);

/** A chat may begin before the store answers. A later release's records stay as they are. */
function joined(begun, stored) {
  const ids = new Set(begun.map(({ id }) => id));
  const earlier = stored.filter(({ id, version }) => version === VERSION && !ids.has(id));
  return newestFirst([...begun, ...earlier]);
}

export function useConversations() {
  const [all, setAll] = useState([]);
  const [problem, setProblem] = useState(null);
  const report = (error) => setProblem(`This browser cannot keep conversations: ${error.message}`);
  const others = (id) => (kept) => kept.filter((conversation) => conversation.id !== id);

  useEffect(() => {
    idb.values(store).then((stored) => setAll((begun) => joined(begun, stored)), report);
  }, []);
  const write = (conversation) => idb.set(conversation.id, conversation, store).catch(report);
  function show(conversation) {
    setAll((kept) => newestFirst([conversation, ...others(conversation.id)(kept)]));
  }
  function save(conversation) {
    show(conversation);
    if (conversation.messages.length) write(conversation);
  }
  /** Writes first, so that a reload cannot lose a reply that looked finished. */
  async function finish(conversation) {
    const timeout = new Promise((resolve) => setTimeout(resolve, LONGEST_WRITE_MS));
    await Promise.race([write(conversation), timeout]);
    show(conversation);
  }
  function remove(id) {
    setAll(others(id));
    idb.del(id, store).catch(report);
  }
  return { all, save, finish, remove, problem };
}
