// A packaged model's page: the server's Chat view, with the model in this tab.
import { Chat } from "./assets/chat.js";
import { keepFocusWithin } from "./assets/focus.js";
import { html, render, useEffect, useMemo, useState } from "./assets/vendor.js";
import { Empty, Problem, ThemeButton } from "./assets/widgets.js";
import { createEngine } from "./runtime/index.js";

const RELOADED_KEY = `tokenmill.reloaded ${location.pathname}`;

/** Resolves to false while the page reloads, which it must do once for its service worker. */
async function startServiceWorker() {
  const script = new URL("service-worker.js", import.meta.url).href;
  const hasReloaded = sessionStorage.getItem(RELOADED_KEY);
  sessionStorage.removeItem(RELOADED_KEY);
  if (hasReloaded || navigator.serviceWorker.controller?.scriptURL === script) return true;
  const { installing, waiting, active } = await navigator.serviceWorker.register(script);
  const worker = installing ?? waiting ?? active;
  while (!["activated", "redundant"].includes(worker.state)) {
    await new Promise((resolve) => worker.addEventListener("statechange", resolve, { once: true }));
  }
  sessionStorage.setItem(RELOADED_KEY, "yes");
  location.reload();
  return false;
}

/** What assets/backend.js is for a server. */
function backendOf(engine) {
  const { parameters, formats, contextWindow } = engine.info;
  const facts = { use: "chat", parameters, formats, context_window: contextWindow };
  return {
    describe: async () => ({ ...facts, takes_images: false }),
    load: async () => {},
    async *stream(request, signal) {
      const streamed = { ...request, stream: true, stream_options: { include_usage: true } };
      yield* await engine.chat.completions.create(streamed, { signal });
    },
    isResponsive: async () => true,
  };
}

function deviceWords({ device, threads }) {
  if (device === "webgpu") return "Runs on this device's GPU";
  return `Runs on this device's CPU, on ${threads} ${threads === 1 ? "thread" : "threads"}`;
}

function Loading({ report }) {
  return html`<${Empty} title="Getting the model">
    <progress aria-label="Progress" value=${report?.progress ?? 0} />
    <p>${report?.text ?? "Starting"}</p>
    <p class="note">It runs in this browser, so what you write stays on this device.</p>
  <//>`;
}

/** Each button loads the page anew, which also frees the memory of this attempt. */
function Failure({ error }) {
  const goWith = (name, value) => () => {
    const url = new URL(location.href);
    url.searchParams.set(name, value);
    location.assign(url);
  };
  return html`<${Empty} title="The model cannot start">
    <${Problem}>${error.message}<//>
    <div class="row wraps">
      <button type="button" class="primary" onClick=${() => location.reload()}>Try again</button>
      ${error.code === "storage_full" && html`<button type="button" onClick=${goWith("cache", "off")}>Run without storing it</button>`}
    </div>
  <//>`;
}

function Talk({ engine }) {
  const backend = useMemo(() => backendOf(engine), [engine]);
  const models = useMemo(() => [{ name: engine.info.model, adapters: [] }], [engine]);
  if (engine.info.task === "generate") return html`<${Chat} models=${models} backend=${backend} />`;
  return html`<${Empty} title="This model does not chat">
    <p>
      ${engine.info.model} has loaded. It embeds texts for scripts that import runtime/index.js.
    </p>
  <//>`;
}

function optionsOfAddress() {
  const given = new URLSearchParams(location.search);
  const number = (name) => (given.has(name) ? Number(given.get(name)) : undefined);
  return {
    device: given.get("device") ?? "auto",
    threads: number("threads"),
    contextWindow: number("context"),
    cache: given.get("cache") !== "off",
  };
}

function Site() {
  const [{ report, engine, error }, setState] = useState({});
  useEffect(() => {
    const initProgressCallback = (report) => setState({ report });
    createEngine(new URL(".", import.meta.url), {
      ...optionsOfAddress(),
      initProgressCallback,
    }).then(
      (engine) => {
        document.title = engine.info.model;
        setState({ engine });
      },
      (error) => setState({ error }),
    );
  }, []);
  const chats = engine?.info.task === "generate";
  return html`<header class="top site-top">
      <span class="brand"
        ><img src="assets/icon.svg" alt="" width="26" height="26" /><b class="wide-only"
          >tokenmill</b
        ></span
      >
      <small>${engine && deviceWords(engine.info)}</small>
      <${ThemeButton} />
    </header>
    <main>
      <div class="view ${chats ? "" : "before-chat"}">
        ${engine && html`<${Talk} engine=${engine} />`}
        ${error && html`<${Failure} error=${error} />`}
        ${!engine && !error && html`<${Loading} report=${report} />`}
      </div>
    </main>`;
}

const root = document.getElementById("app");
root.replaceChildren();
// Without a service worker, as in some private windows, the page runs on one thread and online.
const mayStart = await startServiceWorker().catch((error) => {
  console.warn("The page has no service worker.", error);
  return true;
});
if (mayStart) {
  keepFocusWithin(root);
  render(html`<${Site} />`, root);
}
