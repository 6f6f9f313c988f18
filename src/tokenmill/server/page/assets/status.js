import { Chart } from "./chart.js";
import { Cluster } from "./cluster.js";
import { bytes, compact, count, duration, percent } from "./format.js";
import { html } from "./vendor.js";
import { Problem } from "./widgets.js";

const sum = (values) => values.reduce((total, value) => total + value, 0);
const level = (sample, name) => sum(sample.models.map(({ counters }) => counters[name] ?? 0));
const ratio = (amount, per) => (per > 0 ? amount / per : null);

/** How much a counter rose. That of a model which was loaded again starts from zero. */
function gain(before, after, name) {
  const earlier = new Map(before.models.map((model) => [model.name, model.counters[name] ?? 0]));
  const own = (model) => Math.max(0, (model.counters[name] ?? 0) - (earlier.get(model.name) ?? 0));
  return sum(after.models.map(own));
}

function Charts({ samples }) {
  const times = samples.map(({ time }) => time);
  const between = (measure) =>
    samples.map((now, index) => (index ? measure(samples[index - 1], now) : null));
  const levels = (name) => samples.map((sample) => level(sample, name));
  const rate = (name) => between((a, b) => gain(a, b, name) / (b.time - a.time));
  const mean = (amount, per) => between((a, b) => ratio(gain(a, b, amount), gain(a, b, per)));
  const latency = (name) => mean(`${name}_seconds`, `${name}_count`);
  const filled = (sample) =>
    ratio(level(sample, "kv_cache_used_tokens"), level(sample, "kv_cache_capacity_tokens"));
  const chart = (title, format, floor, series) =>
    html`<${Chart}
      title=${title}
      times=${times}
      format=${format}
      floor=${floor}
      series=${Object.entries(series)}
    />`;

  return html`<div class="charts">
    ${chart("Throughput", count, 10, { "Generated tokens/s": rate("decode_tokens"), "Prompt tokens/s": rate("prefill_tokens") })}
    ${chart("Latency", duration, 0.05, { "To the first token": latency("time_to_first_token"), "Between tokens": latency("time_between_tokens") })}
    ${chart("Queue", count, 4, { Running: levels("running_sequences"), Waiting: levels("waiting_sequences") })}
    ${chart("Cache", percent, 1, { "KV cache in use": samples.map(filled), "Prompt tokens reused": mean("cached_tokens", "prompt_tokens") })}
    ${chart("Memory", bytes, 1e8, { "In use": samples.map(({ memory }) => memory.used), Budget: samples.map(({ memory }) => memory.budget) })}
  </div>`;
}

function ModelRow({ model: { name, state, error, facts, open_requests, adapters } }) {
  return html`<tr>
    <th scope="row">
      ${name} ${adapters.length > 0 && html`<small>Adapters: ${adapters.join(", ")}</small>`}
      <${Problem}>${error}<//>
    </th>
    <td><span class="state ${state}">${state}</span></td>
    <td class="wide-only">${facts?.use}</td>
    <td class="wide-only">${facts && `${compact(facts.parameters)}, ${facts.formats}`}</td>
    <td class="number wide-only">${facts && count(facts.context_window)}</td>
    <td class="number wide-only">${facts && bytes(facts.memory_bytes)}</td>
    <td class="number">${open_requests}</td>
  </tr>`;
}

export function Status({ samples }) {
  const { models, nodes } = samples.at(-1);
  const activeFirst = models.toSorted(
    (a, b) => (a.state === "unloaded") - (b.state === "unloaded"),
  );
  const ready = models.filter(({ state }) => state === "ready").length;
  return html`<div class="panel wide stack">
    <div>
      <h1>Status</h1>
      <p class="note">${ready} of ${models.length} models loaded</p>
    </div>
    <div class="card scrolls tall" tabindex="0">
      <table aria-label="Models">
        <thead>
          <tr>
            <th>Model</th>
            <th>State</th>
            <th class="wide-only">Use</th>
            <th class="wide-only">Weights</th>
            <th class="number wide-only">Context</th>
            <th class="number wide-only">Most memory</th>
            <th class="number">Requests</th>
          </tr>
        </thead>
        <tbody>
          ${activeFirst.map((model) => html`<${ModelRow} key=${model.name} model=${model} />`)}
        </tbody>
      </table>
    </div>
    ${nodes.length > 0 && html`<${Cluster} status=${samples.at(-1)} />`}
    <${Charts} samples=${samples} />
  </div>`;
}
