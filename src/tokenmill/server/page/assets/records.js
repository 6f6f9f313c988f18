// Groups of records in IndexedDB, which every tab keeps in step.
//
// A record's key is [group id, part]. A change names only the fields that it sets, and is applied to
// what is stored at that moment, so tabs do not overwrite each other. A change to a record that
// is gone is dropped, so a late write cannot bring back what was deleted.
import { Observable } from "./observable.js";
import { idb } from "./vendor.js";

export const HEAD = "head";
export const VERSION = 2;
const WRITE_INTERVAL_MS = 200;
const MERGED_AMONG = 32;

const resultOf = idb.promisifyRequest;
const rangeOf = (id) => IDBKeyRange.bound([id], [id, []]);
const patched = (record, fields) => ({ ...record, ...fields, version: VERSION });
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

export const newId = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

/**
 * A change is `{id, part, fields}`. Without `fields` it deletes the part, and without `part` the
 * group. `creates` lets it add a head, or a record to a group that has one. `replaces` is the
 * `updated` of the group's record of version 1, whose key is the bare id, and which then goes.
 */
function mayApply({ part, creates }, hasHead, record) {
  if (record) return record.version === VERSION;
  return creates && (hasHead || part === HEAD);
}

const deletesGroup = ({ part }) => !part;

async function writeChange(store, change) {
  const { id, part, fields, replaces } = change;
  if (deletesGroup(change)) {
    store.delete(id);
    return store.delete(rangeOf(id));
  }
  if (!fields) return store.delete([id, part]);
  const [hasHead, record] = await Promise.all([
    resultOf(store.count([id, HEAD])),
    resultOf(store.get([id, part])),
  ]);
  if (!mayApply(change, hasHead, record)) return;
  store.put(patched(record, fields), [id, part]);
  // A tab of the earlier version may have written that record again since it was read.
  if (replaces && (await resultOf(store.get(id)))?.updated === replaces) store.delete(id);
}

async function writeAllOrNone(store, changes) {
  try {
    for (const change of changes) await writeChange(store, change);
  } catch (error) {
    if (!store.transaction.error) store.transaction.abort();
    throw error;
  }
  await resultOf(store.transaction);
}

function applyChanges(groups, changes) {
  const copies = new Set();
  for (const change of changes) {
    const { id, part, fields } = change;
    const group = copies.has(groups.get(id)) ? groups.get(id) : new Map(groups.get(id));
    copies.add(group);
    if (deletesGroup(change)) group.clear();
    else if (!fields) group.delete(part);
    else if (mayApply(change, group.has(HEAD), group.get(part))) {
      group.set(part, patched(group.get(part), fields));
    }
    if (group.has(HEAD)) groups.set(id, group);
    else groups.delete(id);
  }
}

/** The [key, record] pairs within a range of keys, or all. */
async function entriesOf(store, range) {
  const requests = [store.getAllKeys(range), store.getAll(range)];
  const [keys, records] = await Promise.all(requests.map(resultOf));
  return keys.map((key, index) => [key, records[index]]);
}

/** Adds a change to a queue, or merges it into a recent one to the same record. */
function enqueue(queue, change) {
  const touchesIt = ({ id, part }) => id === change.id && (!part || part === change.part);
  const earlier = queue.slice(-MERGED_AMONG).findLast(touchesIt);
  if (!earlier?.fields || !change.fields) queue.push({ ...change });
  else Object.assign(earlier, change, { fields: { ...earlier.fields, ...change.fields } });
}

/** The changes of each group. Those that make room come first, without what they would undo. */
function batchesOf(changes) {
  const groups = [...Map.groupBy(changes, ({ id }) => id).values()];
  const batches = groups.map((own) => own.slice(Math.max(0, own.findLastIndex(deletesGroup))));
  return batches.sort(([a], [b]) => deletesGroup(b) - deletesGroup(a));
}

export class Records extends Observable {
  /** By id, a Map from part to record. A group that changes becomes a new Map. */
  groups = new Map();
  isLoaded = false;
  problem = null;

  #transact;
  #channel;
  #rescuePrefix;
  #queued = [];
  /** The changes that are being written, and those that have failed. */
  #writing = [];
  #isFlushing = false;

  /** `migrate(record, group)` gives the changes that replace a record of an earlier version. */
  constructor(database, store, migrate = () => []) {
    super();
    this.#transact = idb.createStore(database, store);
    this.#rescuePrefix = `${database}.unsaved.`;
    this.#channel = new BroadcastChannel(`${database}.${store}`);
    this.#channel.onmessage = ({ data }) => this.#reread(data).catch(this.#report);
    this.#load(migrate).catch(this.#report);
    addEventListener("beforeunload", (event) => {
      if (this.problem && this.#unsaved.length) event.preventDefault();
    });
    addEventListener("pagehide", () => this.#leaveUnsaved());
    addEventListener("storage", ({ key }) => this.isLoaded && this.#adoptUnsaved([key]));
  }

  /** The changes show at once, and those of one group are then written together or not at all. */
  change(changes) {
    applyChanges(this.groups, changes);
    for (const change of changes) enqueue(this.#queued, change);
    this.notify();
    this.#flush();
  }

  #report = (error) => {
    const isFull = error?.name === "QuotaExceededError";
    this.problem = isFull ? "Its storage is full." : error?.message || "The write was aborted.";
    this.notify();
  };

  async #load(migrate) {
    const entries = await this.#transact("readonly", entriesOf);
    this.#take(entries);
    this.isLoaded = true;
    const earlier = entries.filter(([, record]) => record.version < VERSION);
    this.change(earlier.flatMap(([, record]) => migrate(record, this.groups.get(record.id))));
    this.#adoptUnsaved(Object.keys(localStorage));
  }

  async #flush() {
    if (this.#isFlushing || !this.isLoaded) return;
    this.#isFlushing = true;
    while (this.#queued.length) {
      for (const change of this.#queued.splice(0)) enqueue(this.#writing, change);
      await this.#write();
      await pause(WRITE_INTERVAL_MS);
    }
    this.#isFlushing = false;
  }

  /** A group that does not fit holds up no other, and is tried again with the next change. */
  async #write() {
    const batches = batchesOf(this.#writing);
    const write = (batch) => this.#transact("readwrite", (store) => writeAllOrNone(store, batch));
    const outcomes = await Promise.allSettled(batches.map(write));
    const changesThat = (status) =>
      batches.filter((_, at) => outcomes[at].status === status).flat();
    this.#writing = changesThat("rejected");
    this.#channel.postMessage(changesThat("fulfilled").map(({ id, part }) => [id, part]));
    const failure = outcomes.find(({ status }) => status === "rejected");
    if (failure) this.#report(failure.reason);
    else this.#clearProblem();
  }

  #clearProblem() {
    if (!this.problem) return;
    this.problem = null;
    this.notify();
  }

  /** Takes over what another tab has written. A key without a part stands for a whole group. */
  async #reread(keys) {
    const ranges = keys.map(([id, part]) => (part ? IDBKeyRange.only([id, part]) : rangeOf(id)));
    const found = await this.#transact("readonly", (store) =>
      Promise.all(ranges.map((range) => entriesOf(store, range))),
    );
    const gone = keys.filter(([, part], index) => !part || !found[index].length);
    applyChanges(
      this.groups,
      gone.map(([id, part]) => ({ id, part })),
    );
    this.#take(found.flat());
    this.notify();
  }

  /** Shows stored records, with this tab's unsaved changes on top. */
  #take(entries) {
    const current = entries.filter(
      ([key, record]) => Array.isArray(key) && record.version === VERSION,
    );
    for (const [id, ofGroup] of Map.groupBy(current, ([[id]]) => id)) {
      const group = new Map(this.groups.get(id));
      for (const [[, part], record] of ofGroup) group.set(part, record);
      if (group.has(HEAD)) this.groups.set(id, group);
    }
    applyChanges(this.groups, this.#unsaved);
  }

  get #unsaved() {
    return [...this.#writing, ...this.#queued];
  }

  /** A page that closes cannot wait for IndexedDB, but localStorage is written at once. */
  #leaveUnsaved() {
    if (!this.#unsaved.length) return;
    try {
      localStorage.setItem(this.#rescuePrefix + newId(), JSON.stringify(this.#unsaved));
    } catch (error) {
      this.#report(error);
    }
  }

  #adoptUnsaved(keys) {
    for (const key of keys.filter((key) => key?.startsWith(this.#rescuePrefix))) {
      this.change(JSON.parse(localStorage.getItem(key)) ?? []);
      localStorage.removeItem(key);
    }
  }
}
