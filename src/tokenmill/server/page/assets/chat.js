import { generate } from "./api.js";
import { Composer, wireMessage } from "./composer.js";
import { newConversation, titleOf, useConversations } from "./conversations.js";
import { compact, count } from "./format.js";
import { useFacts, useStored, useWork } from "./hooks.js";
import { AssistantMessage, UserMessage } from "./messages.js";
import { SettingsDialog, openingOf, samplingOf } from "./settings.js";
import { html, useLayoutEffect, useRef, useState } from "./vendor.js";
import { Empty, Icon, IconButton, ModelSelect, Problem, availableName } from "./widgets.js";

const SUGGESTIONS = [
  "Write a Python function that checks for a prime.",
  "Explain in three points why the sky is blue.",
];
const NEAR_END_PIXELS = 60;

export const canChat = (facts) => !facts || ["chat", "caption"].includes(facts.use);

const hasSaid = ({ role, content }) => role === "user" || content;

function History({ conversations, currentId, isOpen, isBusy, onOpen, onRemove }) {
  return html`<aside class="history ${isOpen ? "open" : ""}" aria-label="Conversations">
    <button type="button" disabled=${isBusy} onClick=${() => onOpen(null)}>
      <${Icon} name="add" />New chat
    </button>
    <ul>
      ${conversations.map(
        (one) =>
          html`<li key=${one.id} class=${one.id === currentId ? "current" : ""}>
            <button
              type="button"
              class="quiet title"
              aria-current=${one.id === currentId}
              disabled=${isBusy}
              onClick=${() => onOpen(one.id)}
            >
              ${titleOf(one)}
            </button>
            <${IconButton}
              icon="remove"
              label="Delete: ${titleOf(one)}"
              disabled=${isBusy}
              onClick=${() => onRemove(one)}
            />
          </li>`,
      )}
    </ul>
    <small>Kept in this browser only.</small>
  </aside>`;
}

/** Follows a growing reply, unless the reader has scrolled up. */
function Transcript({ length, children }) {
  const [box, follows] = [useRef(), useRef(true)];
  useLayoutEffect(() => void (follows.current = true), [length]);
  useLayoutEffect(() => {
    if (follows.current) box.current.scrollTop = box.current.scrollHeight;
  });
  function onScroll({ target }) {
    follows.current =
      target.scrollHeight - target.scrollTop - target.clientHeight < NEAR_END_PIXELS;
  }
  return html`<div
    class="transcript"
    role="log"
    aria-label="Messages"
    tabindex="0"
    ref=${box}
    onScroll=${onScroll}
  >
    ${children}
  </div>`;
}

function Welcome({ model, facts, error, onSend }) {
  if (!canChat(facts)) {
    return html`<${Empty} title="This model does not chat"
      ><a href="#tasks">Try it under Tasks</a><//
    >`;
  }
  return html`<${Empty} title=${model ? "Ask anything" : "This server has no model"}>
    <p>
      ${facts && `${compact(facts.parameters)} parameters · ${facts.formats} · context of ${count(facts.context_window)} tokens`}
    </p>
    <${Problem}>${error}<//>
    <div class="suggestions">
      ${model && SUGGESTIONS.map((content) => html`<button type="button" onClick=${() => onSend({ role: "user", content })}>${content}</button>`)}
    </div>
  <//>`;
}

export function Chat({ models }) {
  const store = useConversations();
  const work = useWork();
  const [currentId, setCurrentId] = useStored("conversation", null);
  const [usual, setUsual] = useStored("chat", { model: "", settings: {} });
  const [live, setLive] = useState(null);
  const [panel, setPanel] = useState(null);

  const kept = store.all.find(({ id }) => id === currentId);
  const { settings, messages = [], model: wanted } = kept ?? usual;
  const likelyFirst = models.toSorted((a, b) => canChat(b.facts) - canChat(a.facts));
  const model = availableName(likelyFirst, wanted);
  const { facts, error } = useFacts(models, model);

  function change(fields) {
    setUsual({ model, settings, ...fields });
    if (kept) store.save({ ...kept, ...fields });
  }
  function open(id) {
    setCurrentId(id);
    setPanel(null);
  }
  function answer(history) {
    work.start(async (signal) => {
      const conversation = { ...(kept ?? newConversation(model, settings)), model };
      const holding = (all) => ({ ...conversation, messages: all, updated: Date.now() });
      setCurrentId(conversation.id);
      store.save(holding(history));
      setLive({ model, content: "" });
      const turns = [...openingOf(settings), ...history.filter(hasSaid).map(wireMessage)];
      const reply = await generate(
        { model, messages: turns, ...samplingOf(settings) },
        signal,
        setLive,
      );
      await store.finish(holding([...history, reply]));
      setLive(null);
    });
  }
  const send = (message) => answer([...messages, message]);
  const remove = (one) => confirm(`Delete "${titleOf(one)}"?`) && store.remove(one.id);
  const show = (message, index) =>
    message.role === "user"
      ? html`<${UserMessage}
          key="${currentId}-${index}"
          message=${message}
          isBusy=${work.isBusy}
          onEdit=${(edited) => answer([...messages.slice(0, index), edited])}
        />`
      : html`<${AssistantMessage}
          key="${currentId}-${index}"
          message=${message}
          isLive=${message === live}
          isBusy=${work.isBusy}
          onRetry=${() => answer(messages.slice(0, index))}
        />`;

  return html`<div class="chat">
    <${History}
      conversations=${store.all}
      currentId=${currentId}
      isOpen=${panel === "history"}
      isBusy=${work.isBusy}
      onOpen=${open}
      onRemove=${remove}
    />
    <div class="talk">
      <div class="toolbar row">
        <span class="narrow-only">
          <${IconButton}
            icon="list"
            label="Conversations"
            aria-expanded=${panel === "history"}
            onClick=${() => setPanel(panel ? null : "history")}
          />
        </span>
        <${ModelSelect}
          models=${models}
          value=${model}
          onValue=${(name) => change({ model: name })}
        />
        <${IconButton}
          icon="settings"
          label="Settings"
          disabled=${work.isBusy}
          onClick=${() => setPanel("settings")}
        />
      </div>
      <${Transcript} length="${currentId}-${messages.length}-${work.isBusy || ""}">
        <${Problem}>${store.problem}<//>
        ${
          messages.length
            ? [...messages, ...(live ? [live] : [])].map(show)
            : html`<${Welcome} model=${model} facts=${facts} error=${error} onSend=${send} />`
        }
      <//>
      <${Composer} label="Message" work=${work} takesImages=${facts?.takes_images} onSend=${send} />
    </div>
    ${
      panel === "settings" &&
      html`<${SettingsDialog}
        settings=${settings}
        onChange=${(changed) => change({ settings: changed })}
        onClose=${() => setPanel(null)}
      />`
    }
  </div>`;
}
