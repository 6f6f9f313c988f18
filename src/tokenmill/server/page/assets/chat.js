// The Chat view. `Conversations` owns what is stored, `Replies` what is running, and this only
// which conversation the tab shows.
import { server } from "./backend.js";
import { newestBelow, shownPath } from "./branches.js";
import { actionsOf } from "./chat-actions.js";
import { Composer } from "./composer.js";
import { NEARLY_FULL, lastCounted, tokensUsedBy } from "./context.js";
import { Conversations, isEmptyDraft, newConversation } from "./conversations.js";
import { canChat, useFacts } from "./facts.js";
import { compact, count, percent } from "./format.js";
import { History } from "./history.js";
import { readStored, useLatest, useStored, writeStored } from "./hooks.js";
import { useObservable } from "./observable.js";
import { Replies } from "./replies.js";
import { SettingsDialog, SettingsSummary } from "./settings.js";
import { Transcript } from "./transcript.js";
import { html, useLayoutEffect, useMemo, useRef, useState } from "./vendor.js";
import { Empty, IconButton, ModelSelect, Problem, availableName } from "./widgets.js";

const SUGGESTIONS = [
  "Write a Python function that checks for a prime.",
  "Explain in three points why the sky is blue.",
];

/** Each tab has its own, and a new tab starts with the one that was opened last. */
function useCurrentId() {
  const lastOpened = { id: readStored("conversation", localStorage) };
  const [tab, setTab] = useStored("tab", lastOpened, sessionStorage);
  useLayoutEffect(() => writeStored("tab", tab, sessionStorage), []);
  function choose(id) {
    writeStored("conversation", id, localStorage);
    setTab({ id });
  }
  return [tab.id, choose];
}

/** Whether a person would miss the conversation. */
function holdsWriting({ messages, draft, title, settings }, usual) {
  const hasOwn = (name) => settings[name]?.trim() && settings[name] !== usual[name];
  return Boolean(
    messages.length || !isEmptyDraft(draft) || title || ["system", "tools"].some(hasOwn),
  );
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
    ${!model && html`<a href="#models">Get one under Models</a>`}
    <${Problem}>${error}<//>
    <div class="suggestions">
      ${onSend && SUGGESTIONS.map((content) => html`<button type="button" onClick=${() => onSend(content)}>${content}</button>`)}
    </div>
  <//>`;
}

/** The tokens that the last reply's prompt and text took, as the model counted them. */
function ContextMeter({ path, size }) {
  const last = lastCounted(path);
  if (!last || !size) return null;
  const used = tokensUsedBy(last);
  const words = `${count(used)} of ${count(size)} tokens`;
  return html`<span
    class="context ${used >= NEARLY_FULL * size ? "nearly-full" : ""}"
    title="Context: ${words}"
  >
    <progress aria-label="Context" aria-valuetext=${words} value=${used} max=${size} />
    <small
      >${percent(used / size)}<span class="wide-only">${` of ${count(size)} tokens`}</span></small
    >
  </span>`;
}

export function Chat({ models, backend = server }) {
  const store = useObservable(() => new Conversations());
  const replies = useObservable(() => new Replies(store, backend));
  const [currentId, setCurrentId] = useCurrentId();
  const [usualModel, setUsualModel] = useStored("chat-model", "");
  const [usualSettings, setUsualSettings] = useStored("chat-settings", {});
  const [found, setFound] = useState(null);
  const [panel, setPanel] = useState(null);
  const root = useRef();

  // Until its first change, a new conversation follows the usual model and settings.
  const kept = store.get(currentId);
  const blank = useMemo(() => newConversation(), [currentId, Boolean(kept)]);
  const likelyFirst = models.toSorted((a, b) => canChat(b.facts) - canChat(a.facts));
  const firstModel = availableName(likelyFirst, usualModel);
  const conversation = kept ?? { ...blank, model: firstModel, settings: usualSettings };
  const { id, model, settings, draft } = conversation;
  const { facts, error } = useFacts(models, model, backend);
  const isServed = Boolean(model) && availableName(models, model) === model;
  const path = shownPath(conversation);
  const isBlank = !path.length && (store.isLoaded || !currentId);
  const liveId = replies.liveIn(id);

  const focus = () => root.current.querySelector(".composer textarea").focus();
  const storeBlank = useLatest((wantedId) => {
    if (wantedId !== blank.id || store.get(wantedId)) return;
    store.add({ ...conversation, updated: Date.now() });
    setCurrentId(wantedId);
  });
  const actions = useMemo(
    () => actionsOf(id, { store, replies, focus, ensureStored: () => storeBlank(id) }),
    [id],
  );
  const isListed = (one) => holdsWriting(one, usualSettings);
  const open = useLatest((chosenId, messageId) => {
    if (kept && chosenId !== id && !isListed(kept)) store.remove(id);
    const chosen = store.get(chosenId);
    if (messageId && !shownPath(chosen).some((message) => message.id === messageId)) {
      store.update(chosenId, { leaf: newestBelow(chosen, messageId) });
    }
    setCurrentId(chosenId);
    setFound(messageId);
    setPanel(null);
    focus();
  });
  const remove = useLatest((removedId) => {
    store.remove(removedId);
    focus();
  });
  function chooseModel(name) {
    setUsualModel(name);
    actions.update({ model: name });
  }
  function closeHistory() {
    setPanel(null);
    root.current.querySelector("[aria-expanded]").focus();
  }
  function toggleHistory() {
    if (panel) return closeHistory();
    setPanel("history");
    requestAnimationFrame(() => root.current.querySelector(".history button").focus());
  }

  return html`<div class="chat" ref=${root}>
    <${History}
      store=${store}
      replies=${replies}
      isListed=${isListed}
      currentId=${id}
      isOpen=${panel === "history"}
      onOpen=${open}
      onRemove=${remove}
      onClose=${closeHistory}
    />
    <div class="talk">
      <div class="toolbar row">
        <span class="narrow-only">
          <${IconButton}
            icon="list"
            label="Conversations"
            aria-expanded=${panel === "history"}
            onClick=${toggleHistory}
          />
        </span>
        <${ModelSelect} models=${models} value=${model} onValue=${chooseModel} />
        <${ContextMeter} path=${path} size=${facts?.context_window} />
        <${IconButton} icon="settings" label="Settings" onClick=${() => setPanel("settings")} />
      </div>
      <${Transcript}
        key="${id} ${found}"
        conversation=${conversation}
        path=${path}
        liveId=${liveId}
        isBusy=${Boolean(liveId) || !isServed}
        failedRetry=${replies.failedRetries.get(id)}
        foundId=${found}
        backend=${backend}
        actions=${actions}
      >
        <${SettingsSummary} settings=${settings} onClick=${() => setPanel("settings")} />
        ${isBlank && html`<${Welcome} model=${model} facts=${facts} error=${error} onSend=${isServed && actions.suggest} />`}
      <//>
      <${Composer}
        label="Message"
        draft=${draft}
        onDraft=${actions.changeDraft}
        takesImages=${facts?.takes_images ?? true}
        isBusy=${Boolean(liveId)}
        canSend=${isServed}
        onSend=${actions.send}
        onStop=${actions.stop}
      >
        <${Problem}>
          ${store.problem && `This browser cannot store conversations, so delete some, or export them before you leave. ${store.problem}`}
        <//>
        <${Problem}
          >${model && !isServed && `This server does not offer ${model}. Choose another model to go on.`}<//
        >
      <//>
    </div>
    ${
      panel === "settings" &&
      html`<${SettingsDialog}
        settings=${settings}
        onChange=${(changed) => actions.update({ settings: changed })}
        onMakeUsual=${() => setUsualSettings(settings)}
        onClose=${() => setPanel(null)}
      />`
    }
  </div>`;
}
