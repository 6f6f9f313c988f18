import { Chart } from "./chart.js";
import { Cluster } from "./cluster.js";
import { bytes, compact, count, duration, percent } from "./format.js";
import { level, ratio, seriesOf, waiting } from "./series.js";
import { html } from "./vendor.js";
import { Problem, State } from "./widgets.js";

function Charts({ samples }) {
  const times = samples.map(({ time }) => time);
  const { levels, rate, mean } = seriesOf(samples);
  const latency = (name) => mean(`${name}_seconds`, `${name}_count`);
  const filled = (status) =>
    ratio(level(status, "kv_cache_used_tokens"), level(status, "kv_cache_capacity_tokens"));
  const chart = (title, format, floor, series) =>
    html`<${Chart}
      title=${title}
      times=${times}
      format=${format}
      floor=${floor}
      series=${Object.entries(series)}
    />`;

  return html`<div class="charts">
    ${chart("Throughput", count, 10, {
      "Generated tokens/s": rate("decode_tokens"),
      "Prompt tokens/s": rate("prefill_tokens"),
    })}
    ${chart("Latency", duration, 0.05, {
      "To the first output": latency("time_to_first_token"),
      "Between tokens": latency("time_between_tokens"),
    })}
    ${chart("Queue", count, 4, {
      Running: levels((status) => level(status, "running_sequences")),
      Waiting: levels(waiting),
    })}
    ${chart("Requests", count, 4, { "Finished each second": rate("finished_requests") })}
    ${chart("Cache", percent, 1, {
      "KV cache in use": levels(filled),
      "Prompt tokens reused": mean("cached_tokens", "prompt_tokens"),
    })}
    ${chart("Memory", bytes, 1e8, {
      "In use": levels(({ memory }) => memory.used),
      Budget: levels(({ memory }) => memory.budget),
    })}
  </div>`;
}

function ModelRow({ model: { name, state, error, facts, open_requests, adapters }, isOffline }) {
  return html`<tr>
    <th scope="row">
      ${name} ${adapters.length > 0 && html`<small>Adapters: ${adapters.join(", ")}</small>`}
      <${Problem}>${error}<//>
    </th>
    <td><${State} name=${isOffline ? "unknown" : state} /></td>
    <td class="wide-only">${facts?.use}</td>
    <td class="wide-only">${facts && `${compact(facts.parameters)}, ${facts.formats}`}</td>
    <td class="number wide-only">${facts && count(facts.context_window)}</td>
    <td class="number wide-only">${facts && bytes(facts.memory_bytes)}</td>
    <td class="number wide-only">${isOffline ? "–" : open_requests}</td>
  </tr>`;
}

const hasFailed = (model) => Boolean(model.error || model.prefill?.error);

function urgency(model) {
  if (hasFailed(model)) return 2;
  return model.state === "unloaded" ? 0 : 1;
}

function summaryOf(models) {
  const ready = models.filter(({ state }) => state === "ready").length;
  const failed = models.filter(hasFailed).length;
  return `${ready} of ${models.length} models loaded${failed ? `, ${failed} failed` : ""}`;
}

export function Status({ status, samples, isOffline }) {
  const models = status.models.toSorted((a, b) => urgency(b) - urgency(a));
  return html`<div class="panel wide stack">
    <div>
      <h1>Status</h1>
      <p class="note">${isOffline ? "Unknown until the server answers" : summaryOf(models)}</p>
    </div>
    <div class="card scrolls tall" tabindex="0" hidden=${models.length === 0}>
      <table aria-label="Models">
        <thead>
          <tr>
            <th>Model</th>
            <th>State</th>
            <th class="wide-only">Use</th>
            <th class="wide-only">Weights</th>
            <th class="number wide-only">Context</th>
            <th class="number wide-only">Most memory</th>
            <th class="number wide-only">Requests</th>
          </tr>
        </thead>
        <tbody>
          ${models.map(
            (model) =>
              html`<${ModelRow} key=${model.name} model=${model} isOffline=${isOffline} />`,
          )}
        </tbody>
      </table>
    </div>
    ${
      status.nodes.length > 0 &&
      html`<${Cluster} status=${{ ...status, models }} isOffline=${isOffline} />`
    }
    <${Charts} samples=${samples} />
  </div>`;
}
