// The form that downloads models into the library, with a line for each download.
import { bytes } from "./format.js";
import { useMap, useStored } from "./hooks.js";
import { problemOf, pull } from "./library.js";
import { html, useState } from "./vendor.js";
import { Field, IconButton, Problem, submitted } from "./widgets.js";

function Download({ name, download: { stop, done, total, isDone, problem }, onDismiss }) {
  return html`<li aria-label="Download of ${name}">
    <div class="row">
      <b class="grow plain">${name}</b>
      ${stop && total > 0 && html`<span class="number">${`${bytes(done)} of ${bytes(total)}`}</span>`}
      ${stop && html`<button type="button" onClick=${stop}>Stop</button>`}
      ${!stop && html`<${IconButton} icon="close" label="Dismiss" onClick=${onDismiss} />`}
    </div>
    ${stop && !total && html`<p class="waiting" role="status">Asking the hub</p>`}
    ${stop && total > 0 && html`<progress value=${done} max=${total} aria-label="Progress" />`}
    ${isDone && html`<p class="success" role="status">It is in the library.</p>`}
    <${Problem}>${problem}<//>
  </li>`;
}

export function Pulls({ adminKey, onChange, children }) {
  const [typed, setTyped] = useStored("pull", "");
  const [isMissing, setMissing] = useState(false);
  const [downloads, setDownload] = useMap();

  async function start() {
    const name = typed.trim();
    setMissing(!name);
    if (!name || downloads.get(name)?.stop) return;
    const running = new AbortController();
    const show = (progress) => setDownload(name, { ...progress, stop: () => running.abort() });
    show({});
    try {
      await pull(name, adminKey, running.signal, show);
      setDownload(name, { isDone: true });
      onChange();
    } catch (error) {
      const stopped = "The download is stopped. Pull it again to go on from here.";
      setDownload(name, { problem: running.signal.aborted ? stopped : problemOf(error) });
    }
  }
  const line = ([name, download]) =>
    html`<${Download}
      key=${name}
      name=${name}
      download=${download}
      onDismiss=${() => setDownload(name, undefined)}
    />`;

  return html`<form class="card stack" onSubmit=${submitted(start)}>
    <${Field}
      label="Model to pull"
      hint="A short name such as qwen3:8b, or org/name or org/name:Q4_K_M from Hugging Face"
      problem=${isMissing && !typed.trim() && "Type the name of a model."}
      autocapitalize="none"
      spellcheck=${false}
      value=${typed}
      onValue=${setTyped}
    />
    ${children}
    <div class="row end"><button class="primary">Pull</button></div>
    ${
      downloads.size > 0 &&
      html`<ul class="downloads">
        ${[...downloads].map(line)}
      </ul>`
    }
  </form>`;
}
