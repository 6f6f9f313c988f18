// For each use of a model: its fields, its request and the view of its result.
import { call, generate } from "./api.js";
import { percent } from "./format.js";
import { ReplyBody, Speed } from "./reply.js";
import { html } from "./vendor.js";
import { CopyButton } from "./widgets.js";

const MOST_COMPARED = 12;

const lines = (text) => text.split("\n").filter((line) => line.trim());
const dot = (a, b) => a.reduce((sum, value, index) => sum + value * b[index], 0);
const cosine = (a, b) => dot(a, b) / Math.sqrt(dot(a, a) * dot(b, b));

function Bars({ rows }) {
  return html`<ol class="bars">
    ${rows.map(
      ([label, share]) =>
        html`<li>
          <span>${label}</span><b>${percent(share)}</b>
          <progress value=${share} aria-hidden="true" />
        </li>`,
    )}
  </ol>`;
}

function Similarities({ texts, vectors }) {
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

const streamed = (promptOf, sampling) => async (model, values, signal, show) => {
  const view = (isLive) => (reply) =>
    show(html`<${ReplyBody} reply=${reply} isLive=${isLive} isPlain /><${Speed} reply=${reply} />`);
  view(false)(await generate({ model, prompt: promptOf(values), ...sampling }, signal, view(true)));
};

export const FORMS = {
  embed: {
    action: "Embed",
    fields: {
      Texts: {
        hint: "One on each line",
        example: "The cat sat on the mat.\nA kitten rests on the rug.\nInterest rates rose again.",
      },
    },
    async run(model, { Texts }, signal, show) {
      const input = lines(Texts);
      const { data } = await call("v1/embeddings", { body: { model, input }, signal });
      show(html`<${Similarities} texts=${input} vectors=${data.map((item) => item.embedding)} />`);
    },
  },
  rerank: {
    action: "Rank",
    fields: {
      Query: { tag: "input", example: "How many people live in Berlin?" },
      Documents: {
        hint: "One on each line",
        example:
          "Berlin is known for its museums.\nBerlin has 3.7 million inhabitants.\nParis lies on the Seine.",
      },
    },
    async run(model, { Query, Documents }, signal, show) {
      const body = { model, query: Query, documents: lines(Documents) };
      const { results } = await call("v1/rerank", { body, signal });
      show(
        html`<${Bars} rows=${results.map((one) => [one.document.text, one.relevance_score])} />`,
      );
    },
  },
  classify: {
    action: "Classify",
    fields: { Text: { example: "What a delightful little film!" } },
    async run(model, { Text }, signal, show) {
      const { labels, data } = await call("classify", { body: { model, input: Text }, signal });
      const rows = labels.map((label, index) => [label, data[0].probs[index]]);
      show(html`<${Bars} rows=${rows.toSorted((a, b) => b[1] - a[1])} />`);
    },
  },
  tag: {
    action: "Label",
    fields: { Text: { example: "Anna Berg works in Oslo." } },
    async run(model, { Text }, signal, show) {
      const { data } = await call("pooling", { body: { model, input: Text }, signal });
      // The server counts code points, and a string's indices count UTF-16 units.
      const characters = [...Text];
      const rows = data[0].tokens.flatMap(({ start, end, label }, index) => {
        const name = `${characters.slice(start, end).join("")}: ${label}`;
        return end === null ? [] : [[name, Math.max(...data[0].data[index])]];
      });
      show(html`<${Bars} rows=${rows} />`);
    },
  },
  translate: {
    action: "Run",
    fields: {
      Task: {
        tag: "input",
        required: false,
        hint: "T5 takes its task from these words. Leave them out for a model with one task.",
        example: "translate English to German:",
      },
      Source: { example: "The house is wonderful." },
    },
    run: streamed(({ Task, Source }) => `${Task} ${Source}`.trim(), { temperature: 0 }),
  },
  answer: {
    action: "Answer",
    fields: {
      Context: { example: "The mill was built in 1820 by Anna Berg." },
      Question: { tag: "input", example: "Who built the mill?" },
    },
    run: streamed(({ Context, Question }) => `${Context}\n${Question}`),
  },
  complete: {
    action: "Continue",
    fields: { Beginning: { example: "Once upon a time" } },
    run: streamed(({ Beginning }) => Beginning),
  },
};
