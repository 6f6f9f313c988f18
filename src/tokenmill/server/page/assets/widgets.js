// The small parts that every view uses.
import { useStored } from "./hooks.js";
import { html, useId, useLayoutEffect, useRef, useState } from "./vendor.js";

const ICONS = {
  chat: "M4 5h16v11H9l-5 4z",
  compare: "M4 4h6.5v16H4zM13.5 4H20v16h-6.5z",
  tasks: "M4 6h16M4 12h11M4 18h6",
  models: "M12 3l8 4.5v9L12 21l-8-4.5v-9zM4 7.5l8 4.5 8-4.5M12 12v9",
  status: "M3 12h4l3-7 4 14 3-7h4",
  theme: "M12 3a9 9 0 1 0 0 18 9 9 0 0 0 0-18zM12 3v18M12 8l4-4M12 14l8-7M12 20l9-8",
  add: "M12 5v14M5 12h14",
  close: "M6 6l12 12M18 6L6 18",
  list: "M4 5h16v14H4zM10 5v14",
  settings: "M4 8h9M17 8h3M4 16h3M11 16h9M13 5v6h4V5zM7 13v6h4v-6z",
  send: "M12 19V5M6 11l6-6 6 6",
  stop: "M7 7h10v10H7z",
  attach:
    "M19 11l-7.5 7.5a4.6 4.6 0 0 1-6.5-6.5l8-8a3 3 0 0 1 4.3 4.3l-8 8a1.5 1.5 0 0 1-2.1-2.1L14 7.5",
  previous: "M14 6l-6 6 6 6",
  next: "M10 6l6 6-6 6",
  unfold: "M6 9l6 6 6-6",
  download: "M12 4v11M7 10l5 5 5-5M5 20h14",
  upload: "M12 15V4M7 9l5-5 5 5M5 20h14",
  microphone: "M9 6a3 3 0 0 1 6 0v5a3 3 0 0 1-6 0zM5 11a7 7 0 0 0 14 0M12 18v3",
  copy: "M9 9h11v11H9zM15 5H5v10",
  done: "M5 13l4 4L19 7",
  retry: "M20 12a8 8 0 1 1-3-6.2M19 3v4h-4",
  edit: "M4 20l1-4L16 5l3 3L8 19z",
  remove: "M5 7h14M10 4h4M7 7l1 13h8l1-13",
};

export function Icon({ name }) {
  return html`<svg class="icon" viewBox="0 0 24 24" aria-hidden="true">
    <path d=${ICONS[name]} />
  </svg>`;
}

export function IconButton({ icon, label, ...rest }) {
  return html`<button
    type="button"
    class="quiet square"
    title=${label}
    aria-label=${label}
    ...${rest}
  >
    <${Icon} name=${icon} />
  </button>`;
}

export async function copyText(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // Browsers keep the clipboard from pages that come over plain HTTP from another machine.
  const put = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", put, { once: true });
  document.execCommand("copy");
}

export function CopyButton({ text, label = "Copy" }) {
  const [isDone, setDone] = useState(false);
  async function copy() {
    await copyText(text);
    setDone(true);
    setTimeout(setDone, 1200, false);
  }
  return html`<${IconButton} icon=${isDone ? "done" : "copy"} label=${label} onClick=${copy} />`;
}

export function Field({ label, hint, problem, tag = "input", onValue, ...rest }) {
  const id = useId();
  return html`<div class="field">
    <label for=${id}>${label}</label>
    <${tag}
      id=${id}
      aria-invalid=${Boolean(problem)}
      aria-describedby="${id}-notes"
      onInput=${(event) => onValue(event.target.value)}
      ...${rest}
    />
    <div id="${id}-notes">
      ${problem ? html`<${Problem}>${problem}<//>` : hint && html`<small>${hint}</small>`}
    </div>
  </div>`;
}

const namesOf = (models) => models.flatMap((model) => [model.name, ...model.adapters]);

/** The chosen name if the server still has it, or else the first. */
export function availableName(models, wanted) {
  const names = namesOf(models);
  return names.includes(wanted) ? wanted : (names[0] ?? "");
}

/** A select cuts a long name short, so it lies invisible over a text that can wrap. */
export function ModelSelect({ models, value, onValue, label = "Model", none }) {
  const titles = new Map(none ? [["", none]] : []);
  for (const name of namesOf(models)) titles.set(name, name);
  if (value && !titles.has(value)) titles.set(value, `${value} (not served)`);
  return html`<span class="picker">
    <span aria-hidden="true">${titles.get(value) ?? "No model"}</span>
    <${Icon} name="unfold" />
    <select aria-label=${label} value=${value} onChange=${(event) => onValue(event.target.value)}>
      ${[...titles].map(([name, title]) => html`<option key=${name} value=${name}>${title}</option>`)}
    </select>
  </span>`;
}

export function ThemeButton() {
  const [chosen, choose] = useStored("theme", null);
  useLayoutEffect(() => void (document.documentElement.style.colorScheme = chosen ?? ""), [chosen]);
  const isDark = () =>
    chosen ? chosen === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  return html`<${IconButton}
    icon="theme"
    label="Switch the theme"
    onClick=${() => choose(isDark() ? "light" : "dark")}
  />`;
}

export function State({ name }) {
  return html`<span class="state ${name}">${name}</span>`;
}

export function Problem({ children }) {
  return children ? html`<p class="problem" role="alert">${children}</p>` : null;
}

export function Empty({ title, children }) {
  return html`<div class="empty">
    <img src="assets/icon.svg" alt="" width="44" height="44" />
    <h2>${title}</h2>
    ${children}
  </div>`;
}

export function Dialog({ title, onClose, children }) {
  const dialog = useRef();
  useLayoutEffect(() => {
    const opener = document.activeElement;
    dialog.current.showModal();
    dialog.current.querySelector("input, textarea")?.focus();
    // The browser gives the focus back only if the dialog is closed before it is removed.
    return () =>
      queueMicrotask(() => {
        if (document.activeElement === document.body) opener.focus();
      });
  }, []);
  const reopen = () => dialog.current?.showModal();
  return html`<dialog ref=${dialog} aria-label=${title} onClose=${onClose ?? reopen}>
    <header>
      <h2>${title}</h2>
      ${onClose && html`<${IconButton} icon="close" label="Close" onClick=${() => dialog.current.close()} />`}
    </header>
    ${children}
  </dialog>`;
}

export const submitted = (handle) => (event) => {
  event.preventDefault();
  handle();
};
