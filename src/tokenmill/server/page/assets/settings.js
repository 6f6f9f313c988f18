// The system prompt and the sampling values. One that is left empty is the model's own.
import { html } from "./vendor.js";
import { Dialog, Field } from "./widgets.js";

const NUMBERS = {
  temperature: { label: "Temperature", min: 0, step: "any" },
  top_p: { label: "Top-p", min: 0, max: 1, step: "any" },
  top_k: { label: "Top-k", min: 0, step: 1 },
  min_p: { label: "Min-p", min: 0, max: 1, step: "any" },
  repetition_penalty: { label: "Repetition penalty", min: 0.001, step: "any" },
  max_tokens: { label: "Most tokens", min: 1, step: 1 },
  seed: { label: "Seed", step: 1 },
};

export function samplingOf(settings) {
  const given = Object.keys(NUMBERS).filter((name) => settings[name]);
  return Object.fromEntries(given.map((name) => [name, Number(settings[name])]));
}

export function openingOf({ system }) {
  return system?.trim() ? [{ role: "system", content: system }] : [];
}

export function SettingsDialog({ settings, onChange, onClose }) {
  const bind = (name) => ({
    value: settings[name] ?? "",
    onValue: (value) => onChange({ ...settings, [name]: value }),
  });
  return html`<${Dialog} title="Settings" onClose=${onClose}>
    <form method="dialog" class="stack">
      <${Field} label="System prompt" tag="textarea" rows="4" autofocus ...${bind("system")} />
      <div class="numbers">
        ${Object.entries(NUMBERS).map(
          ([name, field]) =>
            html`<${Field} type="number" placeholder="Default" ...${field} ...${bind(name)} />`,
        )}
      </div>
      <div class="row end">
        <button type="button" onClick=${() => onChange({})}>Reset</button>
        <button class="primary">Done</button>
      </div>
    </form>
  <//>`;
}
