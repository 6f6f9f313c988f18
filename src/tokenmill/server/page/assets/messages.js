// One message of a conversation. `actions` are those of chat-actions.js.
import { GrowingText } from "./composer.js";
import { didOverflow, filledWindow } from "./context.js";
import { isEmptyDraft } from "./conversations.js";
import { CodeBlock } from "./markdown.js";
import { FreezeNotice, ReplyBody, Speed } from "./reply.js";
import { html, useLayoutEffect, useRef } from "./vendor.js";
import { CopyButton, Field, IconButton, Problem, submitted } from "./widgets.js";

/** The buttons at the ends are not `disabled`, since they would lose the focus. */
function Branches({ position, branches, previous, next, actions }) {
  if (branches < 2) return null;
  const step = (icon, label, id) =>
    html`<${IconButton}
      icon=${icon}
      label=${label}
      aria-disabled=${!id}
      onClick=${() => id && actions.showBranch(id)}
    />`;
  return html`<span class="branches">
    ${step("previous", "Previous version", previous)}
    <span>${position} / ${branches}</span>
    ${step("next", "Next version", next)}
  </span>`;
}

function Editor({ message, content, isBusy, actions }) {
  const form = useRef();
  useLayoutEffect(() => {
    // An edit that another tab has begun does not take the focus from what is typed here.
    if (!document.activeElement.matches("textarea")) form.current.querySelector("textarea").focus();
  }, []);
  const isReady = !isBusy && !isEmptyDraft({ ...message, content });
  function onKeyDown(event) {
    if (event.key !== "Escape" || event.isComposing) return;
    event.preventDefault();
    actions.cancelEdit();
  }
  return html`<form
    class="editor stack"
    ref=${form}
    onSubmit=${submitted(() => !isBusy && actions.sendEdit(message))}
    onKeyDown=${onKeyDown}
  >
    <${GrowingText}
      aria-label="Edited message"
      value=${content}
      onValue=${(typed) => actions.edit(message, typed)}
    />
    <div class="row end">
      <small>The earlier version and its replies are kept.</small>
      <button type="button" onClick=${actions.cancelEdit}>Cancel</button>
      <button class="primary" disabled=${!isReady}>Send again</button>
    </div>
  </form>`;
}

function AttachedFile({ name, text }) {
  return html`<details class="file">
    <summary>${name}</summary>
    <pre tabindex="0">${text}</pre>
  </details>`;
}

export function UserMessage(props) {
  const { message, edited, isEditing, isBusy, actions } = props;
  if (edited !== undefined) return html`<${Editor} ...${props} content=${edited} />`;
  return html`<article class="message user" aria-label="You" data-id=${message.id}>
    <div class="bubble">
      ${message.images?.map((url) => html`<img src=${url} alt="Attached image" />`)}
      ${message.files?.map((file) => html`<${AttachedFile} ...${file} />`)}
      <p class="plain" dir="auto">${message.content}</p>
    </div>
    <footer>
      <${IconButton}
        icon="edit"
        label="Edit"
        disabled=${isBusy || isEditing}
        onClick=${() => actions.edit(message, message.content)}
      />
      <${Branches} ...${props} />
    </footer>
  </article>`;
}

export function ToolMessage(props) {
  const { id, results = [] } = props.message;
  const result = ({ name, content }) =>
    html`<${CodeBlock} text=${content} caption=${html`<span>Result of <b>${name}</b></span>`} />`;
  return html`<article class="message tool" aria-label="Tool results" data-id=${id}>
    <div class="calls">${results.map(result)}</div>
    <${Branches} ...${props} />
  </article>`;
}

/** The page runs no tools, so a person gives their results. */
export function ResultsForm({ reply, results, isBusy, actions }) {
  return html`<form class="stack results" onSubmit=${submitted(() => actions.sendResults(reply))}>
    ${reply.calls.map(
      ({ id, name }) =>
        html`<${Field}
          label="Result of ${name}"
          tag="textarea"
          rows="2"
          required
          value=${results?.[id] ?? ""}
          onValue=${(value) => actions.changeDraft(() => ({ results: { ...results, [id]: value } }))}
        />`,
    )}
    <div class="row end"><button class="primary" disabled=${isBusy}>Send the results</button></div>
  </form>`;
}

/** The way on after a reply that failed or had no room. `outcome` is the reply, or a retry of it. */
function WayOn({ message, outcome, actions }) {
  if (didOverflow(outcome) || filledWindow(outcome)) {
    const start = actions.laterStartFor(message, outcome);
    if (start === null) {
      return html`<p class="note offer">
        This turn alone fills the context. Shorten it, or choose a model with more room.
      </p>`;
    }
    return html`<div class="offer">
      <span class="note">The context is full.</span>
      <button type="button" onClick=${() => actions.retryFrom(message, start)}>
        Go on without the oldest turns
      </button>
    </div>`;
  }
  if (!outcome.error && outcome.finish !== "unfinished") return null;
  return html`<div class="offer">
    <button type="button" onClick=${() => actions.retry(message)}>Try again</button>
  </div>`;
}

export function AssistantMessage(props) {
  const { message, isLive, isLast, isBusy, failedRetry, backend, actions } = props;
  const retry = () => actions.retry(message);
  const offersWayOn = !isBusy && (isLast || failedRetry);
  return html`<article
    class="message assistant"
    aria-label=${message.model}
    aria-busy=${isLive}
    data-id=${message.id}
  >
    <header class="author">${message.model}</header>
    <${ReplyBody} reply=${message} isLive=${isLive} />
    <${Problem}>${failedRetry && `The retry failed. ${failedRetry.error}`}<//>
    ${isLive && html`<${FreezeNotice} reply=${message} backend=${backend} onRetry=${retry} />`}
    ${offersWayOn && html`<${WayOn} message=${message} outcome=${failedRetry ?? message} actions=${actions} />`}
    <footer>
      <${Branches} ...${props} />
      <${CopyButton} text=${message.content} />
      <${IconButton} icon="retry" label="Retry" disabled=${isBusy} onClick=${retry} />
      ${!isLive && html`<${Speed} reply=${message} />`}
    </footer>
  </article>`;
}
