import { canChat } from "./chat.js";
import { useFacts, useStored, useWork } from "./hooks.js";
import { FORMS } from "./task-forms.js";
import { html, useState } from "./vendor.js";
import { Field, ModelSelect, Problem, availableName, submitted } from "./widgets.js";

function TaskForm({ model, form }) {
  const fields = Object.entries(form.fields);
  const work = useWork();
  const [values, setValues] = useState(
    Object.fromEntries(fields.map(([label, { example }]) => [label, example])),
  );
  const [result, setResult] = useState(null);

  const run = () =>
    work.start(async (signal) => {
      setResult(html`<p class="waiting">Waiting for the model</p>`);
      await form.run(model, values, signal, setResult).catch((error) => {
        setResult(signal.aborted ? null : html`<${Problem}>${error.message}<//>`);
      });
    });

  return html`<form class="card stack" onSubmit=${submitted(run)}>
      ${fields.map(
        ([label, { hint, tag = "textarea", required = true }]) =>
          html`<${Field}
            label=${label}
            hint=${hint}
            tag=${tag}
            rows="4"
            required=${required}
            value=${values[label]}
            onValue=${(value) => setValues({ ...values, [label]: value })}
          />`,
      )}
      <div class="row end">
        ${work.isBusy && html`<button type="button" onClick=${work.stop}>Stop</button>`}
        <button class="primary">${form.action}</button>
      </div>
    </form>
    ${result && html`<section class="card stack" aria-label="Result" aria-live="polite" aria-busy=${work.isBusy}>${result}</section>`}`;
}

export function Tasks({ models }) {
  const [wanted, setWanted] = useStored("task-model", "");
  const [first] = useState(() => models.find(({ facts }) => !canChat(facts))?.name);
  const model = availableName(models, wanted || first);
  const { facts, error } = useFacts(models, model);
  const form = facts && FORMS[facts.use === "chat" ? "complete" : facts.use];
  return html`<div class="panel stack">
    <div>
      <h1>Tasks</h1>
      <p class="note">
        Embed, rank, classify, translate or continue a text. The form follows the model.
      </p>
    </div>
    <${ModelSelect} models=${models} value=${model} onValue=${setWanted} />
    <${Problem}>${error}<//>
    ${model && !facts && !error && html`<p class="waiting" role="status">Fetching the model</p>`}
    ${form && html`<${TaskForm} key=${model} model=${model} form=${form} />`}
    ${facts && !form && html`<p>This model describes images. <a href="#chat">Try it under Chat</a></p>`}
  </div>`;
}
