// The state of the Compare view: its draft, the last prompt that was sent, and the replies to that.
import { collectReply, emptyReply, endingOf } from "./chunks.js";
import { EMPTY_DRAFT } from "./conversations.js";
import { loneRequestOf } from "./prompt.js";
import { HEAD, Records, newId } from "./records.js";

const DRAFT = "draft";
const PROMPT = "prompt";

/** A reply belongs to a model in a column, so a picker can change and come back. */
const partOf = ({ column, model }) => `${column} ${model}`;

export class Comparison extends Records {
  #backend;
  /** `{prompt, column, model, controller}` of each reply to come. The first is being written. */
  #queue = [];

  constructor(backend) {
    super("tokenmill-compare", "comparison");
    this.#backend = backend;
  }

  get draft() {
    return { ...EMPTY_DRAFT, ...this.groups.get(DRAFT)?.get(HEAD) };
  }

  /** `{id, message, settings}`, if one has been sent. */
  get prompt() {
    return this.groups.get(PROMPT)?.get(HEAD);
  }

  get isBusy() {
    return this.#queue.length > 0;
  }

  replyOf(place) {
    return this.groups.get(PROMPT)?.get(partOf(place));
  }

  /** 0 while the reply is being written, more while it waits, and -1 otherwise. */
  turnOf(place) {
    return this.#queue.findIndex((job) => partOf(job) === partOf(place));
  }

  changeDraft(fieldsOf) {
    this.change([{ id: DRAFT, part: HEAD, fields: fieldsOf(this.draft), creates: true }]);
  }

  start(message, settings, places) {
    const fields = { id: newId(), message, settings };
    this.change([{ id: PROMPT }, { id: PROMPT, part: HEAD, fields, creates: true }]);
    for (const place of places) this.ask(place);
  }

  /** Gives the last prompt to one more model. */
  async ask(place) {
    this.#queue.push({ ...place, prompt: this.prompt, controller: new AbortController() });
    this.notify();
    if (this.#queue.length > 1) return;
    while (this.#queue.length) {
      await this.#answer(this.#queue[0]);
      this.#queue.shift();
      this.notify();
    }
  }

  stop() {
    this.#queue.splice(1);
    this.#queue[0]?.controller.abort();
  }

  /** Gives up the reply that is being written, and asks for it again. */
  restart(place) {
    this.#queue[0].controller.abort();
    this.ask(place);
  }

  /** The model is loaded first, so that its timings are those of the reply alone. */
  async #answer(job) {
    const { model, prompt } = job;
    const { signal } = job.controller;
    const where = { id: PROMPT, part: partOf(job) };
    const save = (fields) => {
      // Another tab may have sent a new prompt.
      if (this.prompt?.id === prompt.id) this.change([{ ...where, fields, creates: true }]);
    };
    this.change([where]);
    save({ ...emptyReply(model), finish: "unfinished" });
    try {
      await this.#backend.load(model, signal);
      const facts = await this.#backend.describe(model, signal);
      const { request, imagesLeftOut } = loneRequestOf(
        prompt.message,
        model,
        facts,
        prompt.settings,
      );
      save({ imagesLeftOut });
      const chunks = this.#backend.stream(request, signal);
      save({ finish: null, ...(await collectReply(model, chunks, signal, save)) });
    } catch (error) {
      save({ finish: null, ...endingOf(error, signal) });
    }
  }
}
