// The stored conversations. Each is a head, a draft and its messages, all records of their own.
// docs/compatibility.md has the format.
import { childrenOf } from "./branches.js";
import { HEAD, Records, newId } from "./records.js";

const DRAFT = "draft";
const LONGEST_TITLE = 80;
export const EMPTY_DRAFT = { content: "", images: [], files: [] };

/** It is stored with its first change. */
export function newConversation(model, settings) {
  const head = { id: newId(), updated: Date.now(), model, settings, leaf: null };
  return { ...head, draft: EMPTY_DRAFT, messages: [], isNew: true };
}

export function titleOf({ title, messages, draft, settings }) {
  const first = messages[0] ?? draft;
  const text = first.content.trim() || first.files?.[0]?.name || (first.images?.length && "Image");
  const start = (text || settings.system?.trim() || "New chat").slice(0, 2 * LONGEST_TITLE);
  return title || [...start].slice(0, LONGEST_TITLE).join("");
}

export const isEmptyDraft = ({ content, images, files }) =>
  !content.trim() && !images?.length && !files?.length;

const messageChange = (id, message) => ({ id, part: message.id, fields: message, creates: true });

function changesOf({ draft, messages, isNew, ...head }) {
  const { id } = head;
  return [
    { id, part: HEAD, fields: head, creates: true },
    { id, part: DRAFT, fields: draft, creates: true },
    ...messages.map((message) => messageChange(id, message)),
  ];
}

/**
 * Version 1 had one record, with a list of messages. A tab of that version that is still open can
 * write it again, so the messages that `known` has are skipped, and the others go below them.
 */
function treeOfVersion1({ updated, messages }, known) {
  const children = childrenOf({ messages: known });
  const added = [];
  let last = { id: null, created: 0 };
  for (const [index, message] of messages.entries()) {
    const same = children.get(last.id)?.find((one) => saySame(one, message));
    const created = Math.max(updated - messages.length + index, last.created + 1);
    // Tabs that migrate a record at the same time give its messages the same ids.
    last = same ?? { ...message, id: `${updated}-${index}`, parent: last.id, created };
    if (!same) added.push(last);
  }
  return { added, leaf: last.id };
}

const saySame = (a, b) =>
  ["role", "content", "reasoning", "images"].every((name) => String(a[name]) === String(b[name]));

function migration(record, group) {
  const { id, updated, model, settings } = record;
  const known = group && conversationOf(group);
  const { added, leaf } = treeOfVersion1(record, known?.messages ?? []);
  const head = known?.updated > updated ? {} : { id, updated, model, settings, leaf };
  // A draft without fields leaves a stored one as it is.
  const [first, ...rest] = changesOf({ ...head, id, draft: {}, messages: added });
  return [{ ...first, replaces: updated }, ...rest];
}

const assembled = new WeakMap();

function conversationOf(group) {
  if (!assembled.has(group)) {
    const ids = [...group.keys()].filter((part) => part !== HEAD && part !== DRAFT);
    const messages = ids.map((id) => group.get(id));
    messages.sort((a, b) => a.created - b.created || a.id.localeCompare(b.id));
    const draft = { ...EMPTY_DRAFT, ...group.get(DRAFT) };
    assembled.set(group, { ...group.get(HEAD), draft, messages });
  }
  return assembled.get(group);
}

export class Conversations extends Records {
  constructor() {
    super("tokenmill", "conversations", migration);
  }

  /** The newest first. */
  get all() {
    return [...this.groups.values()].map(conversationOf).sort((a, b) => b.updated - a.updated);
  }

  get(id) {
    return this.groups.has(id) ? conversationOf(this.groups.get(id)) : undefined;
  }

  /** Stores a conversation. One that is there already only gains the messages that it lacks. */
  add(conversation) {
    const { id, messages } = conversation;
    const group = this.groups.get(id);
    if (!group) return this.change(changesOf(conversation));
    const missing = messages.filter((message) => !group.has(message.id));
    this.change(missing.map((message) => messageChange(id, message)));
  }

  remove(id) {
    this.change([{ id }]);
  }

  update(id, fields) {
    this.change([{ id, part: HEAD, fields }]);
  }

  updateDraft(id, fields) {
    this.change([{ id, part: DRAFT, fields }]);
  }

  /** Adds a message below `parent`, shows its branch, and returns its id. */
  addMessage(id, parent, fields) {
    // The order of messages must not depend on the clock's resolution, or on its going back.
    const created = Math.max(Date.now(), (this.get(id).messages.at(-1)?.created ?? 0) + 1);
    const message = { ...fields, id: newId(), parent, created };
    const head = { leaf: message.id, updated: created };
    this.change([messageChange(id, message), { id, part: HEAD, fields: head }]);
    return message.id;
  }

  updateMessage(id, messageId, fields) {
    this.change([{ id, part: messageId, fields }]);
  }

  removeMessage(id, messageId) {
    this.change([{ id, part: messageId }]);
  }
}
