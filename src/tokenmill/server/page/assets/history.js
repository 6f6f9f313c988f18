// The list of conversations.
import { downloadArchive, readArchive } from "./archive.js";
import { titleOf } from "./conversations.js";
import { Memo } from "./memo.js";
import { search } from "./search.js";
import { html, useLayoutEffect, useRef, useState } from "./vendor.js";
import { Icon, IconButton, Problem } from "./widgets.js";

function TitleInput({ title, onDone }) {
  const input = useRef();
  useLayoutEffect(() => {
    input.current.focus();
    input.current.select();
  }, []);
  function onKeyDown(event) {
    if (event.isComposing || !["Enter", "Escape"].includes(event.key)) return;
    event.preventDefault();
    if (event.key === "Escape") input.current.value = title;
    input.current.closest("li").querySelector(".title").focus();
  }
  return html`<input
    ref=${input}
    aria-label="Title"
    defaultValue=${title}
    onKeyDown=${onKeyDown}
    onBlur=${(event) => onDone(event.target.value.trim())}
  />`;
}

function Entry({ conversation, messageId, excerpt, isCurrent, isLive, store, onOpen, onRemove }) {
  const [isRenaming, setRenaming] = useState(false);
  const { id, messages } = conversation;
  const title = titleOf(conversation);
  function rename(typed) {
    setRenaming(false);
    if (typed !== title) store.update(id, { title: typed });
  }
  const note = isLive ? "Replying…" : (excerpt ?? (!messages.length && "Draft"));
  return html`<li class=${isCurrent ? "current" : ""}>
    <button
      type="button"
      class="quiet title"
      aria-current=${isCurrent}
      onClick=${() => onOpen(id, messageId)}
    >
      <span dir="auto">${title}</span>${note && html`<small>${note}</small>`}
    </button>
    ${isRenaming && html`<${TitleInput} title=${title} onDone=${rename} />`}
    <span class="actions">
      <${IconButton} icon="edit" label="Rename: ${title}" onClick=${() => setRenaming(true)} />
      <${IconButton}
        icon="download"
        label="Export: ${title}"
        onClick=${() => downloadArchive([conversation], title)}
      />
      <${IconButton}
        icon="remove"
        label="Delete: ${title}"
        onClick=${() => confirm(`Delete "${title}"?`) && onRemove(id)}
      />
    </span>
  </li>`;
}

function Transfer({ store }) {
  const picker = useRef();
  const [outcome, setOutcome] = useState({});
  async function onPick({ target }) {
    const [file] = target.files;
    target.value = "";
    try {
      const conversations = await readArchive(file);
      for (const conversation of conversations) store.add(conversation);
      const noun = conversations.length === 1 ? "conversation" : "conversations";
      setOutcome({ done: `Imported ${conversations.length} ${noun}.` });
    } catch (error) {
      setOutcome({ problem: `${file.name} ${error.message}. Nothing was imported.` });
    }
  }
  return html`<${Problem}>${outcome.problem}<//>
    <div class="row transfer">
      <small class="grow" role="status">${outcome.done ?? "Kept in this browser only."}</small>
      <input ref=${picker} type="file" accept=".json" hidden onChange=${onPick} />
      <${IconButton}
        icon="upload"
        label="Import conversations"
        onClick=${() => picker.current.click()}
      />
      <${IconButton}
        icon="download"
        label="Export all conversations"
        onClick=${() => downloadArchive(store.all, "tokenmill-conversations")}
      />
    </div>`;
}

/** `onOpen` takes a conversation's id, or null for a new one, and the id of a message to show. */
export function History({
  store,
  replies,
  isListed,
  currentId,
  isOpen,
  onOpen,
  onRemove,
  onClose,
}) {
  const [query, setQuery] = useState("");
  const found = search(store.all.filter(isListed), query);
  function onKeyDown(event) {
    if (event.key !== "Escape" || event.defaultPrevented || !(query || isOpen)) return;
    event.preventDefault();
    if (query) setQuery("");
    else onClose();
  }
  return html`<aside
    class="history ${isOpen ? "open" : ""}"
    aria-label="Conversations"
    onKeyDown=${onKeyDown}
  >
    <button type="button" onClick=${() => onOpen(null)}><${Icon} name="add" />New chat</button>
    <input
      type="search"
      aria-label="Search"
      placeholder="Search"
      value=${query}
      onInput=${(event) => setQuery(event.target.value)}
    />
    ${query.trim() && !found.length && html`<small role="status">No conversation has this text.</small>`}
    <ul>
      ${found.map(
        ({ conversation, messageId, excerpt }) =>
          html`<${Memo}
            key=${conversation.id}
            view=${Entry}
            conversation=${conversation}
            messageId=${messageId}
            excerpt=${excerpt}
            isCurrent=${conversation.id === currentId}
            isLive=${Boolean(replies.liveIn(conversation.id))}
            store=${store}
            onOpen=${onOpen}
            onRemove=${onRemove}
          />`,
      )}
    </ul>
    <${Transfer} store=${store} />
  </aside>`;
}
