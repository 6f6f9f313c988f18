// The system prompt, the tools and the sampling values, all as text. An empty one is the model's own.
import { html, useState } from "./vendor.js";
import { Dialog, Field } from "./widgets.js";

const LARGEST = Number.MAX_SAFE_INTEGER;
const NUMBERS = {
  temperature: { label: "Temperature", min: 0, max: 1e6, step: "any" },
  top_p: { label: "Top-p", min: 0, max: 1, step: "any" },
  top_k: { label: "Top-k", min: 0, max: 1e9, step: 1 },
  min_p: { label: "Min-p", min: 0, max: 1, step: "any" },
  repetition_penalty: { label: "Repetition penalty", min: 0.001, max: 1000, step: "any" },
  max_tokens: { label: "Most tokens", min: 1, max: 1e9, step: 1 },
  seed: { label: "Seed", min: -LARGEST, max: LARGEST, step: 1 },
};
const TOOLS_EXAMPLE = '[{"type": "function", "function": {"name": "weather", "parameters": {}}}]';

export function samplingOf(settings) {
  const given = Object.keys(NUMBERS).filter((name) => settings[name]);
  return Object.fromEntries(given.map((name) => [name, Number(settings[name])]));
}

export function openingOf({ system }) {
  return system?.trim() ? [{ role: "system", content: system }] : [];
}

export function toolsOf({ tools }) {
  if (!tools?.trim()) return undefined;
  const parsed = JSON.parse(tools);
  if (Array.isArray(parsed) && parsed.every((tool) => tool?.function?.name)) return parsed;
  throw new Error("Give a list of tools, each with a function that has a name.");
}

function toolsProblem(tools) {
  try {
    toolsOf({ tools });
    return "";
  } catch (error) {
    return error.message;
  }
}

/** Shows the settings that are in force, so that none acts unseen. */
export function SettingsSummary({ settings, onClick }) {
  const parts = [
    ...Object.entries(samplingOf(settings)).map(
      ([name, value]) => `${NUMBERS[name].label} ${value}`,
    ),
    settings.tools?.trim() && "Tools",
    settings.drops_oldest && "Leaves out the oldest turns",
    settings.system?.trim() && `System prompt: ${settings.system}`,
  ].filter(Boolean);
  if (!parts.length) return null;
  return html`<button type="button" class="quiet in-force" onClick=${onClick}>
    <span>${parts.join(" · ")}</span>
  </button>`;
}

function Checkbox({ label, checked, onValue }) {
  return html`<label class="row">
    <input type="checkbox" checked=${checked} onChange=${() => onValue(!checked)} />${label}
  </label>`;
}

/**
 * A valid value takes effect as it is typed. With an invalid one, the setting keeps the value that it
 * had when the dialog opened. Only a conversation has `onMakeUsual`.
 */
export function SettingsDialog({ settings, onChange, onClose, onMakeUsual }) {
  const [opened] = useState(settings);
  const [typed, setTyped] = useState(settings);
  const [problems, setProblems] = useState({});
  const [makesUsual, setMakesUsual] = useState(false);

  function take(name, input) {
    if (name === "tools") input.setCustomValidity(toolsProblem(input.value));
    setTyped({ ...typed, [name]: input.value });
    setProblems({ ...problems, [name]: input.validationMessage });
    onChange({ ...settings, [name]: input.validity.valid ? input.value : (opened[name] ?? "") });
  }
  function reset({ target: { form } }) {
    form.reset();
    form.elements.tools.setCustomValidity("");
    setTyped({});
    setProblems({});
    onChange({});
  }
  function close() {
    if (makesUsual) onMakeUsual();
    onClose();
  }
  const bind = (name) => ({
    name,
    value: typed[name] ?? "",
    problem: problems[name],
    onInput: (event) => take(name, event.target),
  });

  return html`<${Dialog} title="Settings" onClose=${close}>
    <form method="dialog" class="stack settings">
      <${Field} label="System prompt" tag="textarea" rows="4" autofocus ...${bind("system")} />
      <div class="numbers">
        ${Object.entries(NUMBERS).map(
          ([name, field]) =>
            html`<${Field} type="number" placeholder="Default" ...${field} ...${bind(name)} />`,
        )}
      </div>
      <${Field}
        label="Tools, as OpenAI's JSON"
        tag="textarea"
        rows="2"
        placeholder=${TOOLS_EXAMPLE}
        ...${bind("tools")}
      />
      ${
        onMakeUsual &&
        html`<div>
          <${Checkbox}
            label="Leave out the oldest turns when the context fills"
            checked=${Boolean(settings.drops_oldest)}
            onValue=${(isOn) => onChange({ ...settings, drops_oldest: isOn ? "on" : "" })}
          />
          <${Checkbox}
            label="Start new chats with these settings"
            checked=${makesUsual}
            onValue=${setMakesUsual}
          />
        </div>`
      }
      <div class="row end">
        <button type="button" onClick=${reset}>Reset</button>
        <button class="primary">Done</button>
      </div>
    </form>
  <//>`;
}
