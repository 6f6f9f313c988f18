// The dialogs that deploy and stop a cluster's models, and read their logs.
import { call, pathOf } from "./api.js";
import { useMap, useStored } from "./hooks.js";
import { html, useState } from "./vendor.js";
import { Dialog, Field, IconButton, Problem, submitted } from "./widgets.js";

const EXAMPLE = `version: 1
models:
  - name: chat
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    autoscaling: {min_replicas: 0, max_replicas: 2}
`;

/**
 * The admin key, which is kept only while the page is open, and each operation's outcome by its
 * title. An operation belongs here and not to its dialog, so closing that does not end it.
 */
export function useAdmin() {
  const [key, setKey] = useState("");
  const [outcomes, setOutcome] = useMap();
  async function run(title, request) {
    if (outcomes.get(title)?.isBusy) return;
    setOutcome(title, { isBusy: true });
    setOutcome(title, await request(key.trim()).catch((error) => ({ failed: [problemOf(error)] })));
  }
  return { key, setKey, outcomes, run, forget: (title) => setOutcome(title, undefined) };
}

function problemOf({ status, message }) {
  if (status === 401) return "The server does not accept this admin key.";
  return status === 0 ? `${message} A change that it has begun may go on.` : message;
}

function Outcome({ isBusy, done = [], failed = [], log }) {
  return html`
    ${isBusy && html`<p class="waiting" role="status">Working</p>`}
    ${done.map((line) => html`<p class="success" role="status">${line}</p>`)}
    ${failed.map((line) => html`<${Problem}>${line}<//>`)}
    ${log && html`<pre class="scrolls tall" role="status" tabindex="0">${log}</pre>`}
  `;
}

/** The operations whose dialogs are closed. */
export function Outcomes({ admin }) {
  return [...admin.outcomes].map(
    ([title, outcome]) =>
      html`<section key=${title} class="card stack" aria-label=${title}>
        <div class="row">
          <h2 class="grow">${title}</h2>
          ${
            !outcome.isBusy &&
            html`<${IconButton}
              icon="close"
              label="Dismiss"
              onClick=${() => admin.forget(title)}
            />`
          }
        </div>
        <${Outcome} ...${outcome} />
      </section>`,
  );
}

function AdminDialog({ title, action, request, admin, onClose, children }) {
  const outcome = admin.outcomes.get(title) ?? {};
  function close() {
    if (!outcome.isBusy) admin.forget(title);
    onClose();
  }
  return html`<${Dialog} title=${title} onClose=${close}>
    <form class="stack" onSubmit=${submitted(() => admin.run(title, request))}>
      ${children}
      <${Field}
        label="Admin key"
        type="password"
        required
        value=${admin.key}
        onValue=${admin.setKey}
      />
      <${Outcome} ...${outcome} />
      <div class="row end">
        <button class="primary" aria-disabled=${outcome.isBusy}>${action}</button>
      </div>
    </form>
  <//>`;
}

async function deploy(text, key) {
  if (!text.trim()) return { failed: ["Model file is empty."] };
  const { models, failed, unused } = await call("admin/deploy", { key, body: { text } }).catch(
    (error) => (error.body?.failed ? error.body : Promise.reject(error)),
  );
  const notes = unused.length ? [`Without effect: ${unused.join(", ")}`] : [];
  return {
    done: [...models.map((name) => `Deployed: ${name}`), ...notes],
    failed: Object.entries(failed).map(([name, cause]) => `Not deployed: ${name}. ${cause}`),
  };
}

export function DeployDialog(props) {
  // A model file may hold secrets, so it does not outlast the tab.
  const [text, setText] = useStored("deploy", EXAMPLE, sessionStorage);
  const request = (key) => deploy(text, key);
  return html`<${AdminDialog} title="Deploy" action="Deploy" request=${request} ...${props}>
    <${Field}
      label="Model file"
      tag="textarea"
      class="mono"
      rows="9"
      spellcheck=${false}
      value=${text}
      onValue=${setText}
    />
  <//>`;
}

export function LogsDialog({ name, ...props }) {
  async function request(key) {
    const { text } = await call(`admin/logs/${pathOf(name)}`, { key });
    return { log: text || "The log is empty." };
  }
  return html`<${AdminDialog}
    title="Logs of ${name}"
    action="Fetch"
    request=${request}
    ...${props}
  />`;
}

export function StopDialog({ name, ...props }) {
  async function request(key) {
    await call(`admin/models/${pathOf(name)}`, { key, method: "DELETE" });
    return { done: [`Stopped: ${name}`] };
  }
  return html`<${AdminDialog} title="Stop ${name}" action="Stop" request=${request} ...${props}>
    <p>Its running requests finish, and then it is removed.</p>
  <//>`;
}
