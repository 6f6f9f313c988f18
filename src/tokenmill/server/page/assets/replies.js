// The replies that are being written, at most one for each conversation, whichever is on the screen.
//
// A reply is stored as "unfinished" while it grows, which stays true if its tab dies. That it is
// still running is never stored: tabs tell each other.
import { pathTo } from "./branches.js";
import { collectReply, emptyReply, endingOf, isEmptyReply } from "./chunks.js";
import { didOverflow, laterStart, usualStart } from "./context.js";
import { Observable } from "./observable.js";
import { blamedImage, requestOf } from "./prompt.js";

const ROLL_CALL_MS = 2000;
const MOST_MISSED_CALLS = 2;

export class Replies extends Observable {
  /** By conversation, `{messageId, failure}` of a retry that brought nothing and so left no branch. */
  failedRetries = new Map();

  #store;
  #backend;
  /** By conversation, `{messageId, controller}`. */
  #here = new Map();
  /** By conversation, `{messageId, missedCalls}`. */
  #elsewhere = new Map();
  #channel = new BroadcastChannel("tokenmill.replies");

  constructor(store, backend) {
    super();
    this.#store = store;
    this.#backend = backend;
    this.#channel.onmessage = ({ data }) => this.#hear(data);
    this.#channel.postMessage({ kind: "roll call" });
    setInterval(() => this.#callRoll(), ROLL_CALL_MS);
    store.subscribe(() => {
      for (const id of this.#here.keys()) if (!store.get(id)) this.stop(id);
    });
    addEventListener("pagehide", () => {
      for (const id of this.#here.keys()) this.#channel.postMessage({ kind: "ended", id });
    });
  }

  /** The id of the conversation's reply that any tab is writing. */
  liveIn(id) {
    const messageId = (this.#here.get(id) ?? this.#elsewhere.get(id))?.messageId;
    const isDone = this.#store.groups.get(id)?.get(messageId)?.finish !== "unfinished";
    return isDone ? undefined : messageId;
  }

  stop(id) {
    if (this.#here.has(id)) this.#here.get(id).controller.abort();
    else if (this.#elsewhere.has(id)) this.#channel.postMessage({ kind: "stop", id });
  }

  /** Answers the message `parent`. */
  answer(id, parent) {
    return this.#write(id, parent);
  }

  /** Answers again beside `reply`, which stays unless it is empty. `start` is the first message sent. */
  async retry(id, reply, start) {
    this.stop(id);
    const { leaf, messages } = this.#store.get(id);
    const isReplaced = isEmptyReply(reply) && !messages.some(({ parent }) => parent === reply.id);
    if (isReplaced) this.#store.removeMessage(id, reply.id);
    const again = await this.#write(id, reply.parent, start);
    if (isReplaced || !isEmptyReply(again) || !again.error) return;
    this.#store.removeMessage(id, again.id);
    this.#store.update(id, { leaf });
    this.failedRetries.set(id, { messageId: reply.id, failure: again });
    this.notify();
  }

  async #write(id, parent, start) {
    const store = this.#store;
    const conversation = store.get(id);
    const begun = { ...emptyReply(conversation.model), finish: "unfinished" };
    const messageId = store.addMessage(id, parent, begun);
    const run = { messageId, controller: new AbortController() };
    this.#here.set(id, run);
    this.failedRetries.delete(id);
    this.#announce();

    const { signal } = run.controller;
    const save = (fields) => store.updateMessage(id, messageId, fields);
    let reply;
    try {
      const history = pathTo(conversation, parent);
      reply = await this.#generate(conversation, history, start, signal, save);
    } catch (error) {
      reply = endingOf(error, signal);
    }
    save({ finish: null, ...reply });
    if (this.#here.get(id) === run) this.#here.delete(id);
    return { ...reply, id: messageId };
  }

  async #generate({ model, settings }, history, start, signal, save) {
    const facts = await this.#backend.describe(model, signal);
    if (facts.use === "caption") start = history.length - 1;
    start ??= settings.drops_oldest ? usualStart(history, facts.context_window) : 0;
    const refused = new Set();
    while (true) {
      const sent = history.slice(start);
      const { request, imagesLeftOut } = requestOf(sent, model, facts, settings, refused);
      const notes = { messagesLeftOut: start, imagesLeftOut, contextWindow: facts.context_window };
      save(notes);
      const chunks = this.#backend.stream(request, signal);
      const reply = await collectReply(model, chunks, signal, (soFar) =>
        save({ ...soFar, finish: "unfinished" }),
      );
      const isTooLong = didOverflow(reply);
      const later = isTooLong && settings.drops_oldest ? laterStart(history, start) : start;
      const blamed = !isTooLong && blamedImage(request, reply.errorParam);
      // An earlier picture that the model refuses would otherwise fail every later turn.
      if (blamed && !history.at(-1).images?.includes(blamed)) refused.add(blamed);
      else if (later > start) start = later;
      else return { ...reply, ...notes };
    }
  }

  #announce() {
    for (const [id, { messageId }] of this.#here) {
      this.#channel.postMessage({ kind: "running", id, messageId });
    }
    this.notify();
  }

  #hear({ kind, id, messageId }) {
    if (kind === "roll call") return this.#announce();
    if (kind === "stop") return this.#here.get(id)?.controller.abort();
    if (kind === "running") this.#elsewhere.set(id, { messageId, missedCalls: 0 });
    else this.#elsewhere.delete(id);
    this.notify();
  }

  /** Forgets the replies of tabs that have crashed. A hidden tab's timers are slow, but it answers. */
  #callRoll() {
    if (!this.#elsewhere.size) return;
    for (const [id, run] of this.#elsewhere) {
      if (++run.missedCalls > MOST_MISSED_CALLS) this.#elsewhere.delete(id);
    }
    this.#channel.postMessage({ kind: "roll call" });
    this.notify();
  }
}
