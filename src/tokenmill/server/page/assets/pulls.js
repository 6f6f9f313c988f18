// The form that downloads models into the library, with a line for each download.
import { bytes, count } from "./format.js";
import { useMap, useStored } from "./hooks.js";
import { problemOf, pull, readFit } from "./library.js";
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
    ${stop && !total && html`<p class="waiting" role="status">Asking the Hub</p>`}
    ${stop && total > 0 && html`<progress value=${done} max=${total} aria-label="Progress" />`}
    ${isDone && html`<p class="success" role="status">It is in the library.</p>`}
    <${Problem}>${problem}<//>
  </li>`;
}

function FitTable({ fit: { context, choices } }) {
  const row = ({ quantization, file_bytes, memory_bytes, is_estimate, fits }) =>
    html`<tr>
      <th scope="row">${quantization}</th>
      <td class="number">${bytes(file_bytes)}</td>
      <td class="number">${`${is_estimate ? "about " : ""}${bytes(memory_bytes)}`}</td>
      <td class=${fits ? "" : "bad"}>${fits ? "Yes" : "No"}</td>
    </tr>`;
  return html`<div class="scrolls" tabindex="0">
      <table aria-label="Fit">
        <thead>
          <tr>
            <th>Weights</th>
            <th class="number">Files</th>
            <th class="number">Memory</th>
            <th>Fits</th>
          </tr>
        </thead>
        <tbody>
          ${choices.map(row)}
        </tbody>
      </table>
    </div>
    <small>
      ${`With a context of ${count(context)} tokens. `} To choose a GGUF file, add its tag to the
      name. Other models are served as stored, unless the server has <code>--quantization</code>.
    </small>`;
}

function FitCheck({ check: { fit, problem } }) {
  if (problem) return html`<${Problem}>${problem}<//>`;
  if (fit) return html`<${FitTable} fit=${fit} />`;
  return html`<p class="waiting" role="status">Reading its headers</p>`;
}

export function Pulls({ adminKey, onChange, children }) {
  const [typed, setTyped] = useStored("pull", "");
  const [isMissing, setMissing] = useState(false);
  const [downloads, setDownload] = useMap();
  const [checks, setCheck] = useMap();
  const name = typed.trim();

  async function checkFit() {
    setMissing(!name);
    if (!name) return;
    setCheck(name, {});
    try {
      setCheck(name, { fit: await readFit(name, adminKey) });
    } catch (error) {
      setCheck(name, { problem: problemOf(error) });
    }
  }
  async function start() {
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
      problem=${isMissing && !name && "Type the name of a model."}
      autocapitalize="none"
      spellcheck=${false}
      value=${typed}
      onValue=${setTyped}
    />
    ${children}
    <div class="row end">
      <button type="button" onClick=${checkFit}>Does it fit?</button>
      <button class="primary">Pull</button>
    </div>
    ${checks.has(name) && html`<${FitCheck} check=${checks.get(name)} />`}
    ${
      downloads.size > 0 &&
      html`<ul class="downloads">
        ${[...downloads].map(line)}
      </ul>`
    }
  </form>`;
}
