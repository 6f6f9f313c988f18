// Conversations as a JSON file. docs/compatibility.md has the format.
import { EMPTY_DRAFT } from "./conversations.js";
import { VERSION } from "./records.js";

const FORMAT = "tokenmill.conversations";

// A rule is a test of a value. A file is checked whole, since the page trusts what it has stored.
const text = (value) => typeof value === "string";
const number = Number.isFinite;
const optional = (rule) => (value) => value === undefined || value === null || rule(value);
const listOf = (rule) => (value) => Array.isArray(value) && value.every(rule);
const object = (value) => value?.constructor === Object;
const shaped = (rules) => (value) =>
  object(value) && Object.entries(rules).every(([name, rule]) => rule(value[name]));
const texts = (value) => object(value) && Object.values(value).every(text);
// JSON's null would not get the default that a missing field gets.
const omissible = (rule) => (value) => value === undefined || rule(value);

const WRITING = {
  content: text,
  images: omissible(listOf((url) => text(url) && url.startsWith("data:image/"))),
  files: omissible(listOf(shaped({ name: text, text }))),
};
const SPEED = {
  tokens: number,
  promptTokens: number,
  firstSeconds: number,
  rate: optional(number),
};
const MESSAGE = {
  ...WRITING,
  id: (id) => text(id) && /^\d[\d-]*$/.test(id),
  parent: (id) => id === null || text(id),
  created: number,
  role: (role) => ["user", "assistant", "tool"].includes(role),
  model: optional(text),
  reasoning: optional(text),
  error: optional(text),
  finish: optional(text),
  speed: optional(shaped(SPEED)),
  messagesLeftOut: optional(number),
  imagesLeftOut: optional(number),
  contextWindow: optional(number),
  calls: omissible(listOf(shaped({ id: text, name: text, arguments: text }))),
  results: omissible(listOf(shaped({ id: text, name: text, content: text }))),
};
const DRAFT = {
  ...WRITING,
  edit: optional(shaped({ id: text, content: text })),
  results: optional(texts),
};
const isConversation = shaped({
  id: text,
  updated: number,
  model: text,
  title: optional(text),
  settings: texts,
  draft: omissible(shaped(DRAFT)),
  messages: (messages) => listOf(shaped(MESSAGE))(messages) && isTree(messages),
});

function isTree(messages) {
  const createdAt = new Map(messages.map(({ id, created }) => [id, created]));
  const followsParent = ({ parent, created }) => parent === null || createdAt.get(parent) < created;
  return createdAt.size === messages.length && messages.every(followsParent);
}

async function jsonOf(file) {
  return JSON.parse(new TextDecoder("utf-8", { fatal: true }).decode(await file.arrayBuffer()));
}

/** The file's conversations. It throws an error whose message continues the file's name. */
export async function readArchive(file) {
  const archive = await jsonOf(file).catch(() => null);
  if (archive?.format !== FORMAT || !Array.isArray(archive.conversations)) {
    throw new Error("is not a whole export of this page, in UTF-8");
  }
  if (archive.version !== VERSION) {
    const version = JSON.stringify(archive.version);
    throw new Error(`has version ${version}, and this page reads version ${VERSION}`);
  }
  const damaged = archive.conversations.findIndex((one) => !isConversation(one));
  if (damaged >= 0) throw new Error(`is damaged in conversation ${damaged + 1}`);
  return archive.conversations.map((one) => ({ draft: EMPTY_DRAFT, ...one }));
}

export function downloadArchive(conversations, name) {
  const json = JSON.stringify({ format: FORMAT, version: VERSION, conversations }, null, 2);
  const href = URL.createObjectURL(new Blob([json], { type: "application/json" }));
  Object.assign(document.createElement("a"), { href, download: `${name}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
