// The box in which a message is written. Its owner keeps the draft.
import { readAttachments } from "./attachments.js";
import { isEmptyDraft } from "./conversations.js";
import { html, useLayoutEffect, useRef, useState } from "./vendor.js";
import { Icon, IconButton, Problem, submitted } from "./widgets.js";

const LINE_PIXELS = 34;

/** Enter submits its form, and Shift+Enter adds a line. */
export function GrowingText({ value, onValue, ...rest }) {
  const area = useRef();
  useLayoutEffect(() => {
    area.current.style.height = "auto";
    area.current.style.height = `${area.current.scrollHeight || LINE_PIXELS}px`;
  }, [value]);
  function onKeyDown(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    event.target.form.requestSubmit();
  }
  return html`<textarea
    ref=${area}
    rows="1"
    dir="auto"
    value=${value}
    onKeyDown=${onKeyDown}
    onInput=${(event) => onValue(event.target.value)}
    ...${rest}
  />`;
}

/** Esc stops the reply wherever the focus is, unless something else in the view has a use for it. */
function useEscape(element, onEscape) {
  useLayoutEffect(() => {
    function onKeyDown(event) {
      const isTaken =
        event.defaultPrevented || event.isComposing || document.querySelector("dialog[open]");
      if (event.key === "Escape" && !isTaken && element.current.checkVisibility()) onEscape();
    }
    document.addEventListener("keydown", onKeyDown);
    return () => document.removeEventListener("keydown", onKeyDown);
  });
}

function Attached({ images, files, onRemove }) {
  const remover = (label, fields) =>
    html`<${IconButton} icon="close" label="Remove ${label}" onClick=${() => onRemove(fields)} />`;
  return html`<div class="attached">
    ${images.map(
      (url, index) =>
        html`<span>
          <img src=${url} alt="Image ${index + 1}" />
          ${remover(`image ${index + 1}`, { images: images.toSpliced(index, 1) })}
        </span>`,
    )}
    ${files.map(
      ({ name }, index) =>
        html`<span class="file"
          ><b>${name}</b>${remover(name, { files: files.toSpliced(index, 1) })}</span
        >`,
    )}
  </div>`;
}

/**
 * `onDraft` takes a function from the present draft to the fields that change, since the draft may
 * have changed by the time that a file has been read.
 */
export function Composer({
  label,
  draft,
  onDraft,
  takesImages,
  isBusy,
  canSend = true,
  onSend,
  onStop,
  children,
}) {
  const [problem, setProblem] = useState(null);
  const [picker, form] = [useRef(), useRef()];
  const area = () => form.current.querySelector("textarea");
  const focus = () => area().focus();
  useLayoutEffect(focus, []);
  useEscape(form, onStop);
  const isReady = canSend && !isEmptyDraft(draft);

  async function attach(chosen) {
    if (!chosen.length) return;
    const { images, files, refusals } = await readAttachments([...chosen], takesImages);
    setProblem(refusals.join(" "));
    onDraft((now) => ({ images: [...now.images, ...images], files: [...now.files, ...files] }));
    focus();
  }
  function send() {
    // Enter may come before the last letters have been drawn, and so before they are in `draft`.
    const { images, files } = draft;
    const message = { role: "user", content: area().value, images, files };
    if (!canSend || isBusy || isEmptyDraft(message)) return;
    onSend(message);
    setProblem(null);
    focus();
  }
  function stop(event) {
    // The second click of a double click on Send lands here.
    if (event.detail < 2) onStop();
    focus();
  }
  function remove(fields) {
    onDraft(() => fields);
    focus();
  }
  function onPick({ target }) {
    attach(target.files);
    target.value = "";
  }
  function onPaste({ clipboardData }) {
    // Office programs put a picture of the copied text beside it.
    if (!clipboardData.types.includes("text/rtf")) attach(clipboardData.files);
  }
  function onDrag(event) {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    if (event.type === "drop") attach(event.dataTransfer.files);
  }

  const button = isBusy
    ? html`<button
        key="stop"
        type="button"
        class="primary square"
        aria-label="Stop"
        title="Stop (Esc)"
        onClick=${stop}
      >
        <${Icon} name="stop" />
      </button>`
    : html`<button
        key="send"
        class="primary square"
        aria-label="Send"
        title="Send (Enter)"
        disabled=${!isReady}
      >
        <${Icon} name="send" />
      </button>`;
  return html`<form
    class="composer"
    ref=${form}
    onSubmit=${submitted(send)}
    onDragOver=${onDrag}
    onDrop=${onDrag}
  >
    ${children}
    <${Problem}>${problem}<//>
    <${Attached} images=${draft.images} files=${draft.files} onRemove=${remove} />
    <div class="row bottom">
      <input ref=${picker} type="file" multiple hidden onChange=${onPick} />
      <${IconButton}
        icon="attach"
        label=${takesImages ? "Attach an image or a text file" : "Attach a text file"}
        onClick=${() => picker.current.click()}
      />
      <${GrowingText}
        aria-label=${label}
        placeholder=${label}
        value=${draft.content}
        onValue=${(content) => onDraft(() => ({ content }))}
        onPaste=${onPaste}
      />
      ${button}
    </div>
  </form>`;
}
