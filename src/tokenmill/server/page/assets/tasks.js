import { canChat, useFacts } from "./facts.js";
import { readStored, useMap, useStored, useWork, writeStored } from "./hooks.js";
import { FORMS } from "./task-forms.js";
import { faultOf, missingValue, valuesOf } from "./task-input.js";
import { html, useLayoutEffect, useRef, useState } from "./vendor.js";
import { Empty, Field, ModelSelect, Problem, availableName, submitted } from "./widgets.js";

function TextField({ field: { tag = "textarea", isList, hint }, ...rest }) {
  return html`<${Field}
    tag=${tag}
    rows=${tag === "textarea" ? 4 : null}
    hint=${isList ? "One on each line" : hint}
    ...${rest}
  />`;
}

function TaskForm({ model, facts, form, typed, onTyped, result, onResult }) {
  const work = useWork();
  const element = useRef();
  const [fault, setFault] = useState(null);
  useLayoutEffect(() => element.current.querySelector("[aria-invalid=true]")?.focus(), [fault]);

  async function run(signal) {
    const missing = missingValue(form, typed);
    setFault(missing);
    if (missing) return onResult(undefined);
    let shown;
    const show = (view) => onResult((shown = view));
    onResult(html`<p class="waiting">Waiting for the model</p>`);
    try {
      await form.run(model, valuesOf(form, typed), signal, show);
    } catch (error) {
      onResult(shown);
      if (!signal.aborted) setFault(faultOf(error, form, typed, facts));
    }
  }
  function change(label, value) {
    if (fault?.label === label) setFault(null);
    onTyped(label, value);
  }
  const control = ([label, { Control = TextField, ...field }]) =>
    html`<${Control}
      label=${label}
      field=${field}
      value=${typed[label]}
      problem=${fault?.label === label && fault.message}
      onValue=${(value) => change(label, value)}
    />`;

  return html`<div class="stack" onKeyDown=${({ key }) => key === "Escape" && work.stop()}>
    <form ref=${element} class="card stack" onSubmit=${submitted(() => work.start(run))}>
      ${Object.entries(form.fields).map(control)}
      <${Problem}>${!fault?.label && fault?.message}<//>
      <div class="row end">
        ${work.isBusy && html`<button type="button" onClick=${work.stop}>Stop</button>`}
        <button class="primary" aria-disabled=${work.isBusy}>${form.action}</button>
      </div>
    </form>
    ${
      result &&
      html`<section
        class="card stack"
        aria-label="Result"
        aria-live="polite"
        aria-busy=${work.isBusy}
      >
        ${result}
      </section>`
    }
  </div>`;
}

/** What is in the fields of a form, for every model of its use. Only texts outlast a reload. */
function useTyped(use) {
  const [inThisTab, setInThisTab] = useMap();
  // Each field is stored by itself, so that a tab overwrites only what is typed in it.
  const keyOf = (label) => `task.${use}.${label}`;
  const typed = {};
  for (const [label, { example }] of Object.entries(FORMS[use]?.fields ?? {})) {
    typed[label] = inThisTab.get(keyOf(label)) ?? readStored(keyOf(label), localStorage) ?? example;
  }
  function setTyped(label, value) {
    setInThisTab(keyOf(label), value);
    if (typeof value === "string") writeStored(keyOf(label), value, localStorage);
  }
  return [typed, setTyped];
}

/** A server that has restarted knows no facts for a while, and the form stays meanwhile. */
function useLastFacts(models, model) {
  const { facts, error } = useFacts(models, model);
  const known = useRef(new Map()).current;
  if (facts) known.set(model, facts);
  return { facts: known.get(model), error };
}

export function Tasks({ models }) {
  const [wanted, setWanted] = useStored("task-model", "");
  const [first] = useState(() => models.find(({ facts }) => !canChat(facts))?.name);
  const model = availableName(models, wanted || first);
  const { facts, error } = useLastFacts(models, model);
  const use = facts?.use === "chat" ? "complete" : facts?.use;
  const [typed, setTyped] = useTyped(use);
  const [results, setResult] = useMap();
  if (!model) {
    return html`<${Empty} title="This server has no model"><a href="#models">Go to Models</a><//>`;
  }
  return html`<div class="panel stack">
    <div>
      <h1>Tasks</h1>
      <p class="note">
        Embed, rank, classify, translate, transcribe or continue. The form follows the model.
      </p>
    </div>
    <${ModelSelect} models=${models} value=${model} onValue=${setWanted} />
    <${Problem}>${error}<//>
    ${!facts && !error && html`<p class="waiting" role="status">Fetching the model</p>`}
    ${
      FORMS[use] &&
      html`<${TaskForm}
        key=${model}
        model=${model}
        facts=${facts}
        form=${FORMS[use]}
        typed=${typed}
        onTyped=${setTyped}
        result=${results.get(model)}
        onResult=${(result) => setResult(model, result)}
      />`
    }
    ${use === "caption" && html`<p>This model describes images. <a href="#chat">Try it under Chat</a></p>`}
  </div>`;
}
