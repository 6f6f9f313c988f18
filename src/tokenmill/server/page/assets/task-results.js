// The views of the tasks' results.
import { clock, score } from "./format.js";
import { html } from "./vendor.js";
import { CopyButton } from "./widgets.js";

const MOST_COMPARED = 12;

const dot = (a, b) => a.reduce((sum, value, index) => sum + value * b[index], 0);
const cosine = (a, b) => dot(a, b) / Math.sqrt(dot(a, a) * dot(b, b));

export function Bars({ rows }) {
  return html`<ol class="bars">
    ${rows.map(
      ([label, share]) =>
        html`<li>
          <span>${label}</span><b>${score(share)}</b>
          <progress value=${share} aria-hidden="true" />
        </li>`,
    )}
  </ol>`;
}

export function Similarities({ texts, vectors }) {
  const width = vectors[0].length;
  const shown = vectors.slice(0, MOST_COMPARED);
  const cell = (value) =>
    html`<td class="heat" style=${{ "--heat": Math.max(0, value) }}>${value.toFixed(2)}</td>`;
  return html`<div class="row">
      <p class="note grow">
        ${`Cosine similarity of ${shown.length} of ${vectors.length} vectors with ${width} dimensions`}
      </p>
      <${CopyButton} label="Copy the vectors as JSON" text=${JSON.stringify(vectors)} />
    </div>
    <div class="scrolls" tabindex="0">
      <table>
        <thead>
          <tr>
            <th>Text</th>
            ${shown.map((_, index) => html`<th class="heat">${index + 1}</th>`)}
          </tr>
        </thead>
        <tbody>
          ${shown.map(
            (vector, index) =>
              html`<tr>
                <th scope="row">${index + 1}. ${texts[index]}</th>
                ${shown.map((other) => cell(cosine(vector, other)))}
              </tr>`,
          )}
        </tbody>
      </table>
    </div>`;
}

/** `state` is "running", "broken" or "whole". */
export function Transcript({ segments, state }) {
  if (segments.length === 0) return html`<p class="note">No speech was heard.</p>`;
  const text = segments.map(({ delta }) => delta).join("");
  const line = ({ start, delta }) =>
    html`<li><span class="note number">${clock(start)}</span><span dir="auto">${delta}</span></li>`;
  return html`<div class="row">
      <h2 class="grow">Transcript</h2>
      <${CopyButton} label="Copy the text" text=${text.trim()} />
    </div>
    <ol class="transcript">
      ${segments.map(line)}
    </ol>
    ${state === "running" && html`<p class="waiting">Transcribing</p>`}
    ${state === "broken" && html`<p class="note">It stopped before the end of the recording.</p>`}`;
}
