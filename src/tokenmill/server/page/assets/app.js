import { call, keys } from "./api.js";
import { Chat } from "./chat.js";
import { Compare } from "./compare.js";
import { keepFocusWithin } from "./focus.js";
import { Models } from "./models.js";
import { useStatus } from "./polling.js";
import { Status } from "./status.js";
import { Tasks } from "./tasks.js";
import { html, render, useEffect, useRef, useState } from "./vendor.js";
import { Dialog, Field, Icon, Problem, ThemeButton, submitted } from "./widgets.js";

const VIEWS = { chat: Chat, compare: Compare, tasks: Tasks, models: Models, status: Status };

function useView() {
  const read = () =>
    Object.hasOwn(VIEWS, location.hash.slice(1)) ? location.hash.slice(1) : "chat";
  const [view, setView] = useState(read);
  useEffect(() => addEventListener("hashchange", () => setView(read())), []);
  return view;
}

function KeyDialog({ onAccepted }) {
  const [key, setKey] = useState("");
  const [remember, setRemember] = useState(false);
  const [problem, setProblem] = useState(null);
  async function check() {
    try {
      await call("status", { key: key.trim() });
    } catch (error) {
      return setProblem(
        error.status === 401 ? "The server does not accept this key." : error.message,
      );
    }
    keys.set(key.trim(), remember);
    onAccepted();
  }
  return html`<${Dialog} title="This server needs a key">
    <form class="stack" onSubmit=${submitted(check)}>
      <${Field} label="API key" type="password" autofocus required value=${key} onValue=${setKey} />
      <label class="row">
        <input type="checkbox" checked=${remember} onChange=${() => setRemember(!remember)} />
        Remember it in this browser
      </label>
      <${Problem}>${problem}<//>
      <div class="row end"><button class="primary">Connect</button></div>
    </form>
  <//>`;
}

function Outage({ error, onRetry }) {
  if (error.status === 401) return html`<${KeyDialog} onAccepted=${onRetry} />`;
  return html`<div class="banner row" role="alert">
    <p>${error.message} The page keeps trying.</p>
    <button type="button" onClick=${onRetry}>Try now</button>
  </div>`;
}

function App() {
  const view = useView();
  const { status, samples, error, refresh } = useStatus();
  // A view stays mounted once it has been seen, so that its replies go on streaming.
  const seen = useRef(new Set()).current.add(view);
  const shared = { status, models: status?.models, samples, isOffline: Boolean(error), refresh };
  const link = (name) =>
    html`<a href="#${name}" aria-current=${name === view && "page"}
      ><${Icon} name=${name} />${name[0].toUpperCase() + name.slice(1)}</a
    >`;
  const show = ([name, View]) =>
    html`<div key=${name} id="view-${name}" class="view" hidden=${name !== view}>
      ${status && seen.has(name) && html`<${View} ...${shared} />`}
    </div>`;

  return html`<header class="top">
      <span class="brand"
        ><img src="assets/icon.svg" alt="" width="26" height="26" /><b>tokenmill</b></span
      >
      <nav aria-label="Views">${Object.keys(VIEWS).map(link)}</nav>
      <${ThemeButton} />
    </header>
    <div>${error && html`<${Outage} error=${error} onRetry=${refresh} />`}</div>
    <main>${Object.entries(VIEWS).map(show)}</main>`;
}

const root = document.getElementById("app");
keepFocusWithin(root);
render(html`<${App} />`, root);
