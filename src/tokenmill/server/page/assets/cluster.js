// What the status view adds in a cluster.
import { DeployDialog, LogsDialog, Outcomes, StopDialog, useAdmin } from "./cluster-admin.js";
import { bytes, count } from "./format.js";
import { html, useState } from "./vendor.js";

const amount = (name, value) => (name === "memory" ? bytes(value) : count(value));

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
    <div class="scrolls tall" tabindex="0">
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

export function Cluster({ status, isOffline }) {
  const admin = useAdmin();
  const [{ Shown, name }, show] = useState({});
  return html`<div class="stack">
    ${!Shown && html`<${Outcomes} admin=${admin} />`}
    <div class="halves" hidden=${isOffline}>
      <${Replicas} status=${status} open=${(Shown, name) => show({ Shown, name })} />
      <${Nodes} status=${status} />
    </div>
    ${Shown && html`<${Shown} name=${name} admin=${admin} onClose=${() => show({})} />`}
  </div>`;
}
