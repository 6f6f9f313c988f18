// Conversations in the browser's IndexedDB, one record each. docs/compatibility.md has the format.
import { idb, useEffect, useState } from "./vendor.js";

const VERSION = 1;
const store = idb.createStore("tokenmill", "conversations");

export function newConversation(model, settings) {
  const id = crypto.getRandomValues(new Uint32Array(4)).join("-");
  return { version: VERSION, id, updated: Date.now(), model, settings, messages: [] };
}

export function titleOf({ messages }) {
  return messages[0]?.content.trim().slice(0, 80) || "Image";
}

const newestFirst = (all) => all.toSorted((a, b) => b.updated - a.updated);

export function useConversations() {
  const [all, setAll] = useState([]);
  const [problem, setProblem] = useState(null);
  const report = (error) => setProblem(`This browser cannot keep conversations: ${error.message}`);
  const others = (id) => (kept) => kept.filter((conversation) => conversation.id !== id);

  useEffect(() => {
    // A later release's records stay as they are.
    const readable = (kept) => kept.filter(({ version }) => version === VERSION);
    idb.values(store).then((kept) => setAll(newestFirst(readable(kept))), report);
  }, []);
  function save(conversation) {
    setAll((kept) => newestFirst([conversation, ...others(conversation.id)(kept)]));
    if (conversation.messages.length) idb.set(conversation.id, conversation, store).catch(report);
  }
  function remove(id) {
    setAll(others(id));
    idb.del(id, store).catch(report);
  }
  return { all, save, remove, problem };
}
