import { GrowingText } from "./composer.js";
import { ReplyBody, Speed } from "./reply.js";
import { html, useLayoutEffect, useRef, useState } from "./vendor.js";
import { CopyButton, IconButton, submitted } from "./widgets.js";

function Editor({ text, onSave, onCancel }) {
  const [draft, setDraft] = useState(text);
  const form = useRef();
  useLayoutEffect(() => form.current.querySelector("textarea").focus(), []);
  return html`<form
    class="editor stack"
    ref=${form}
    onSubmit=${submitted(() => onSave(draft))}
    onKeyDown=${(event) => event.key === "Escape" && onCancel()}
  >
    <${GrowingText} aria-label="Edited message" value=${draft} onValue=${setDraft} />
    <div class="row end">
      <small>The later messages are replaced.</small>
      <button type="button" onClick=${onCancel}>Cancel</button>
      <button class="primary">Send again</button>
    </div>
  </form>`;
}

export function UserMessage({ message, isBusy, onEdit }) {
  const [isEditing, setEditing] = useState(false);
  function save(content) {
    if (isBusy) return;
    setEditing(false);
    onEdit({ ...message, content });
  }
  if (isEditing) {
    return html`<${Editor}
      text=${message.content}
      onSave=${save}
      onCancel=${() => setEditing(false)}
    />`;
  }
  return html`<article class="message user" aria-label="You">
    <${IconButton} icon="edit" label="Edit" disabled=${isBusy} onClick=${() => setEditing(true)} />
    <div class="bubble">
      ${message.images?.map((url) => html`<img src=${url} alt="Attached image" />`)}
      <p class="plain">${message.content}</p>
    </div>
  </article>`;
}

export function AssistantMessage({ message, isLive, isBusy, onRetry }) {
  return html`<article class="message assistant" aria-label=${message.model} aria-busy=${isLive}>
    <${ReplyBody} reply=${message} isLive=${isLive} />
    ${
      !isLive &&
      html`<footer class="row">
        <${CopyButton} text=${message.content} />
        <${IconButton} icon="retry" label="Retry" disabled=${isBusy} onClick=${onRetry} />
        <${Speed} reply=${message} />
      </footer>`
    }
  </article>`;
}
