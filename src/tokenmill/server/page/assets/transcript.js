// The shown branch of a conversation.
import { childrenOf } from "./branches.js";
import { useFollowing } from "./following.js";
import { Memo } from "./memo.js";
import { AssistantMessage, ResultsForm, ToolMessage, UserMessage } from "./messages.js";
import { html, useLayoutEffect, useRef, useState } from "./vendor.js";

const MESSAGES_A_PAGE = 100;
const VIEWS = { user: UserMessage, assistant: AssistantMessage, tool: ToolMessage };

/** `foundId` is a message to start at, in place of the end. `children` come above the messages. */
export function Transcript({
  conversation,
  path,
  liveId,
  isBusy,
  failedRetry,
  foundId,
  backend,
  actions,
  children,
}) {
  const box = useRef();
  const { stopFollowing } = useFollowing(box, liveId);
  const lastPage = Math.max(0, path.length - MESSAGES_A_PAGE);
  const [wantedFirst, setFirst] = useState(() => {
    const found = path.findIndex(({ id }) => id === foundId);
    return found < 0 ? lastPage : found - 1;
  });
  const first = Math.max(0, Math.min(wantedFirst, lastPage));

  function reveal(id) {
    const element = id && box.current.querySelector(`[data-id="${id}"]`);
    if (!element) return;
    stopFollowing();
    element.scrollIntoView();
  }
  useLayoutEffect(() => reveal(foundId), []);
  function showEarlier() {
    setFirst(first - MESSAGES_A_PAGE);
    box.current.focus();
    requestAnimationFrame(() => reveal(path[first].id));
  }
  // What a click unfolds or switches must stay under the pointer.
  function onClick({ target }) {
    if (!liveId && target.closest("summary, .branches")) stopFollowing();
  }

  const { edit, results } = conversation.draft;
  const childrenById = childrenOf(conversation);
  const last = path.at(-1);
  // The draft holds one edit, which a second would replace.
  const isEditing = path.slice(first).some(({ id }) => id === edit?.id);
  function show(message, index) {
    const siblings = childrenById.get(message.parent);
    const at = siblings.indexOf(message);
    return html`<${Memo}
      key=${first + index}
      view=${VIEWS[message.role]}
      message=${message}
      position=${at + 1}
      branches=${siblings.length}
      previous=${siblings[at - 1]?.id}
      next=${siblings[at + 1]?.id}
      edited=${edit?.id === message.id ? edit.content : undefined}
      failedRetry=${failedRetry?.messageId === message.id ? failedRetry.failure : undefined}
      isEditing=${isEditing}
      isLive=${message.id === liveId}
      isLast=${message === last}
      isBusy=${isBusy}
      backend=${backend}
      actions=${actions}
    />`;
  }

  return html`<div
    class="messages"
    role="log"
    aria-label="Messages"
    tabindex="0"
    ref=${box}
    onClick=${onClick}
  >
    <div>
      ${children}
      ${first > 0 && html`<button type="button" class="earlier" onClick=${showEarlier}>Show earlier messages (${first})</button>`}
      ${path.slice(first).map(show)}
      ${last?.finish === "tool_calls" && last.calls && html`<${ResultsForm} reply=${last} results=${results} isBusy=${isBusy} actions=${actions} />`}
    </div>
  </div>`;
}
