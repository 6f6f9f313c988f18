// The Models view: what the server has, and loading, unloading and deleting it.
import { bytes, compact } from "./format.js";
import { load, problemOf, readLibrary, remove, unload } from "./library.js";
import { Pulls } from "./pulls.js";
import { html, useEffect, useState } from "./vendor.js";
import { Dialog, Field, IconButton, Problem, State, submitted } from "./widgets.js";

// The files in the other stores belong to other programs.
const DELETABLE_STORES = ["hub", "created", "URL"];

/** Reading it scans the disk, so that is done only when the models have changed. */
function useLibrary(models, isOffline) {
  const [state, setState] = useState({});
  const mark = JSON.stringify(models.map(({ name, facts }) => [name, facts?.memory_bytes]));
  useEffect(() => {
    if (isOffline) return;
    const stop = new AbortController();
    readLibrary(stop.signal).then(
      (library) => setState({ library }),
      (error) => stop.signal.aborted || setState(({ library }) => ({ library, error })),
    );
    return () => stop.abort();
  }, [mark, isOffline]);
  return state;
}

function detailsOf({ store, file_bytes, parameters, quantization }) {
  if (file_bytes === null) return "Not on this machine's disk";
  const parts = [
    `${bytes(file_bytes)} on disk`,
    parameters && `${compact(parameters)} parameters`,
    quantization,
    !["hub", "path", "created"].includes(store) && `from ${store}`,
  ];
  return parts.filter(Boolean).join(" · ");
}

function Fit({ listed: { memory_bytes, is_estimate, fits } }) {
  if (memory_bytes === null) return null;
  const need = `${is_estimate ? "about " : ""}${bytes(memory_bytes)} of memory`;
  if (fits === null) return html`<small>Takes ${need}</small>`;
  if (fits) return html`<small>Fits, with ${need}</small>`;
  return html`<small class="bad">${is_estimate ? "May not" : "Does not"} fit, with ${need}</small>`;
}

function ModelItem({ model: { name, state, error }, listed, isOffline, onChange, onDelete }) {
  const [{ isBusy, problem }, setOutcome] = useState({});
  const [action, request] = state === "ready" ? ["Unload", unload] : ["Load", load];
  const canAct = !isBusy && !["loading", "unloading"].includes(state);
  async function act() {
    if (!canAct) return;
    setOutcome({ isBusy: true });
    try {
      await request(name);
      setOutcome({});
    } catch (error) {
      setOutcome({ problem: problemOf(error) });
    }
    onChange();
  }
  return html`<li aria-label=${name}>
    <div class="about">
      <b class="plain">${name}</b>
      ${listed && html`<small>${detailsOf(listed)}</small><${Fit} listed=${listed} />`}
      <${Problem}>${problem ?? error}<//>
    </div>
    <div class="row">
      <${State} name=${isOffline ? "unknown" : state} />
      <button type="button" aria-label="${action} ${name}" aria-disabled=${!canAct} onClick=${act}>
        ${action}
      </button>
      ${
        onDelete &&
        html`<${IconButton}
          icon="remove"
          label="Delete ${name}"
          disabled=${!DELETABLE_STORES.includes(listed?.store)}
          onClick=${onDelete}
        />`
      }
    </div>
  </li>`;
}

function DeleteDialog({ name, adminKey, onChange, onClose, children }) {
  const [{ isBusy, problem }, setOutcome] = useState({});
  async function run() {
    if (isBusy) return;
    setOutcome({ isBusy: true });
    try {
      await remove(name, adminKey);
    } catch (error) {
      return setOutcome({ problem: problemOf(error) });
    }
    onChange();
    onClose();
  }
  return html`<${Dialog} title="Delete ${name}?" onClose=${isBusy ? null : onClose}>
    <form class="stack" onSubmit=${submitted(run)}>
      <p>Its files are removed from the server's disk.</p>
      ${children}
      <${Problem}>${problem}<//>
      <div class="row end"><button class="primary" aria-disabled=${isBusy}>Delete</button></div>
    </form>
  <//>`;
}

function summaryOf(models, library) {
  const onDisk = library.models.reduce((sum, model) => sum + (model.file_bytes ?? 0), 0);
  const parts = [
    `${models.length} ${models.length === 1 ? "model" : "models"}`,
    onDisk > 0 && `${bytes(onDisk)} of files`,
    library.usable_bytes && `${bytes(library.usable_bytes)} of memory for models`,
  ];
  return parts.filter(Boolean).join(" · ");
}

function noteOn({ code, message }) {
  if (code !== "no_library") return message;
  return html`To pull and delete models here, start <code>tokenmill serve</code> without a model.`;
}

function Library({ models, isOffline, refresh }) {
  const { library, error } = useLibrary(models, isOffline);
  const [typedKey, setTypedKey] = useState("");
  const [deleted, setDeleted] = useState(null);
  if (!library) return html`<${Problem}>${error?.message}<//>`;

  const needsKey = library.refusal?.code === "invalid_admin_key";
  const mayChange = needsKey || !library.refusal;
  const changing = { adminKey: needsKey ? typedKey.trim() : undefined, onChange: refresh };
  const keyField =
    needsKey &&
    html`<${Field}
      label="Admin key"
      type="password"
      required
      value=${typedKey}
      onValue=${setTypedKey}
    />`;
  const listed = new Map(library.models.map((model) => [model.name, model]));
  const item = (model) =>
    html`<${ModelItem}
      key=${model.name}
      model=${model}
      listed=${listed.get(model.name)}
      isOffline=${isOffline}
      onChange=${refresh}
      onDelete=${mayChange && (() => setDeleted(model.name))}
    />`;

  return html`<p class="note subtitle">${summaryOf(models, library)}</p>
    <${Problem}>${error?.message}<//>
    ${mayChange && html`<${Pulls} ...${changing}>${keyField}<//>`}
    ${
      models.length > 0 &&
      html`<ul class="card library" aria-label="Library">
        ${models.toSorted((a, b) => a.name.localeCompare(b.name)).map(item)}
      </ul>`
    }
    ${!mayChange && html`<p class="note">${noteOn(library.refusal)}</p>`}
    ${
      deleted &&
      html`<${DeleteDialog} name=${deleted} onClose=${() => setDeleted(null)} ...${changing}>
        ${keyField}
      <//>`
    }`;
}

export function Models({ status, ...props }) {
  return html`<div class="panel stack">
    <h1>Models</h1>
    ${
      status.nodes.length > 0
        ? html`<p>
            A cluster's models are deployed and stopped under <a href="#status">Status</a>.
          </p>`
        : html`<${Library} ...${props} />`
    }
  </div>`;
}
