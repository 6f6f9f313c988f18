// What the status view adds in a cluster.
import { call, pathOf } from "./api.js";
import { bytes, count } from "./format.js";
import { useWork } from "./hooks.js";
import { html, useState } from "./vendor.js";
import { Dialog, Field, Problem, submitted } from "./widgets.js";

const EXAMPLE = `version: 1
models:
  - name: chat
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    autoscaling: {min_replicas: 0, max_replicas: 2}
`;

const amount = (name, value) => (name === "memory" ? bytes(value) : count(value));

/** A form that makes one call to an admin route. The key is kept only while the page is open. */
function AdminDialog({ title, action, request, admin, onClose, children }) {
  const work = useWork();
  const [outcome, setOutcome] = useState({});
  const run = () =>
    work.start(async (signal) => {
      setOutcome({});
      const text = request({ key: admin.key, signal });
      setOutcome(
        await text.then(
          (text) => ({ text }),
          (error) => ({ error: error.message }),
        ),
      );
    });
  return html`<${Dialog} title=${title} onClose=${onClose}>
    <form class="stack" onSubmit=${submitted(run)}>
      ${children}
      <${Field}
        label="Admin key"
        type="password"
        required
        value=${admin.key}
        onValue=${admin.setKey}
      />
      ${work.isBusy && html`<p class="waiting" role="status">Working</p>`}
      <${Problem}>${outcome.error}<//>
      ${outcome.text && html`<pre class="scrolls tall" role="status" tabindex="0">${outcome.text}</pre>`}
      <div class="row end"><button class="primary">${action}</button></div>
    </form>
  <//>`;
}

function DeployDialog(props) {
  const [text, setText] = useState(EXAMPLE);
  async function request(options) {
    const { models, unused } = await call("admin/deploy", { ...options, body: { text } });
    const note = unused.length ? `\nWithout effect: ${unused.join(", ")}` : "";
    return `Deployed: ${models.join(", ")}${note}`;
  }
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

function LogsDialog({ name, ...props }) {
  const request = async (options) => (await call(`admin/logs/${pathOf(name)}`, options)).text;
  return html`<${AdminDialog}
    title="Logs of ${name}"
    action="Fetch"
    request=${request}
    ...${props}
  />`;
}

function StopDialog({ name, ...props }) {
  async function request(options) {
    await call(`admin/models/${pathOf(name)}`, { ...options, method: "DELETE" });
    return `Stopped: ${name}`;
  }
  return html`<${AdminDialog} title="Stop ${name}" action="Stop" request=${request} ...${props}>
    <p>Its running requests finish, and then it is removed.</p>
  <//>`;
}

function Nodes({ status: { nodes, models, resources } }) {
  const replicas = models.flatMap(({ replica_details, prefill }) => [
    ...replica_details,
    ...(prefill?.replica_details ?? []),
  ]);
  const owned = (node) =>
    Object.entries(node.resources).map(([name, value]) => `${name} ${amount(name, value)}`);
  return html`<section class="card stack" aria-label="Nodes">
    <h2>Nodes</h2>
    <ol class="bars">
      ${Object.entries(resources).map(
        ([name, { used, total }]) =>
          html`<li>
            <span>${`${name} reserved`}</span
            ><b>${`${amount(name, used)} of ${amount(name, total)}`}</b>
            <progress value=${used} max=${total} aria-hidden="true" />
          </li>`,
      )}
    </ol>
    <div class="scrolls tall">
      <table>
        <thead>
          <tr>
            <th>Address</th>
            <th>State</th>
            <th class="number">Replicas</th>
          </tr>
        </thead>
        <tbody>
          ${nodes.map(
            (node) =>
              html`<tr key=${node.id}>
                <th scope="row">${node.address}<small>${owned(node).join(", ")}</small></th>
                <td>
                  <span class="state ${node.is_alive ? "ready" : "failed"}"
                    >${node.is_alive ? "alive" : "dead"}</span
                  >
                </td>
                <td class="number">
                  ${replicas.filter((replica) => replica.node === node.id).length}
                </td>
              </tr>`,
          )}
        </tbody>
      </table>
    </div>
  </section>`;
}

function Replicas({ status: { nodes, models }, open }) {
  const place = ({ state, node }) =>
    `${state} on ${nodes.find(({ id }) => id === node)?.address ?? "no node yet"}`;
  const running = (pool) => `${pool.replicas} of ${pool.wanted_replicas}`;
  return html`<section class="card stack" aria-label="Replicas">
    <div class="row">
      <h2 class="grow">Replicas</h2>
      <button type="button" class="primary" onClick=${() => open(DeployDialog)}>Deploy</button>
    </div>
    <div class="scrolls tall">
      <table>
        <tbody>
          ${models.map(
            ({ name, prefill, ...decode }) =>
              html`<tr key=${name}>
                <th scope="row">
                  ${name}${decode.replica_details.map((one) => html`<small>${place(one)}</small>`)}
                  ${prefill?.replica_details.map(
                    (one) => html`<small>${`prefill: ${place(one)}`}</small>`,
                  )}
                  ${prefill?.error && html`<small>${`prefill: ${prefill.error}`}</small>`}
                </th>
                <td class="number">
                  ${running(decode)}${prefill && html`<small>${`prefill: ${running(prefill)}`}</small>`}
                </td>
                <td>
                  <div class="row end">
                    <button
                      type="button"
                      aria-label="Logs of ${name}"
                      onClick=${() => open(LogsDialog, name)}
                    >
                      Logs
                    </button>
                    <button
                      type="button"
                      aria-label="Stop ${name}"
                      onClick=${() => open(StopDialog, name)}
                    >
                      Stop
                    </button>
                  </div>
                </td>
              </tr>`,
          )}
        </tbody>
      </table>
    </div>
  </section>`;
}

export function Cluster({ status }) {
  const [key, setKey] = useState("");
  const [{ Shown, name }, show] = useState({});
  return html`<div class="halves">
    <${Replicas} status=${status} open=${(Shown, name) => show({ Shown, name })} />
    <${Nodes} status=${status} />
    ${Shown && html`<${Shown} name=${name} admin=${{ key, setKey }} onClose=${() => show({})} />`}
  </div>`;
}
