import { call, generate, pathOf } from "./api.js";
import { canChat } from "./chat.js";
import { Composer, wireMessage } from "./composer.js";
import { count, duration } from "./format.js";
import { useStored, useWork } from "./hooks.js";
import { ReplyBody, Speed } from "./reply.js";
import { SettingsDialog, openingOf, samplingOf } from "./settings.js";
import { html, useState } from "./vendor.js";
import { IconButton, ModelSelect } from "./widgets.js";

const COLUMNS = [0, 1, 2];

/** The model is loaded first, so that its timings are those of the reply alone. */
async function ask(model, message, settings, signal, onUpdate) {
  let facts;
  try {
    await call("tokenize", { body: { model, prompt: "" }, signal });
    facts = await call(`describe/${pathOf(model)}`, { signal });
  } catch (error) {
    return signal.aborted
      ? { content: "", finish: "stopped" }
      : { content: "", error: error.message };
  }
  const input = canChat(facts)
    ? { messages: [...openingOf(settings), wireMessage(message)] }
    : { prompt: message.content };
  return generate({ model, ...input, ...samplingOf(settings) }, signal, onUpdate);
}

function Timings({ reply }) {
  const { speed } = reply;
  if (!speed) return html`<${Speed} reply=${reply} />`;
  const figures = {
    "First token": duration(speed.firstSeconds),
    "Tokens/s": speed.rate ? count(speed.rate) : "–",
    Tokens: speed.tokens,
    Total: duration(speed.totalSeconds),
  };
  return html`<footer>
    <${Speed} reply=${{ finish: reply.finish }} />
    <dl class="figures">
      ${Object.entries(figures).map(
        ([name, value]) =>
          html`<div>
            <dt>${name}</dt>
            <dd>${value}</dd>
          </div>`,
      )}
    </dl>
  </footer>`;
}

export function Compare({ models }) {
  const work = useWork();
  const [chosen, setChosen] = useStored("compared", null);
  const [settings, setSettings] = useStored("compare-settings", { max_tokens: "256" });
  const [replies, setReplies] = useState({});
  const [showsSettings, setShowsSettings] = useState(false);

  const offered = models.flatMap((model) => [model.name, ...model.adapters]);
  const usual = models.filter(({ facts }) => canChat(facts)).map(({ name }) => name);
  const names = COLUMNS.map((column) => (chosen ?? usual)[column]).map((name) =>
    offered.includes(name) ? name : "",
  );

  function choose(column, name) {
    work.stop();
    setChosen(names.with(column, name));
    setReplies({});
  }
  function send(message) {
    setReplies({});
    work.start(async (signal) => {
      for (const column of COLUMNS.filter((column) => names[column])) {
        const show = (isLive) => (reply) =>
          setReplies((all) => ({ ...all, [column]: { reply, isLive } }));
        show(true)({ content: "" });
        show(false)(await ask(names[column], message, settings, signal, show(true)));
      }
    });
  }

  return html`<div class="panel wide stack">
    <div class="row">
      <div class="grow">
        <h1>Compare</h1>
        <p class="note">
          The models answer one after another, so that they do not slow each other.
        </p>
      </div>
      <${IconButton} icon="settings" label="Settings" onClick=${() => setShowsSettings(true)} />
    </div>
    <${Composer} label="Prompt" work=${work} onSend=${send} keepsText />
    <div class="columns">
      ${names.map((name, column) => {
        const { reply, isLive } = replies[column] ?? {};
        return html`<section class="card stack" aria-label="Column ${column + 1}">
          <${ModelSelect}
            label="Model ${column + 1}"
            none="No model"
            models=${models}
            value=${name}
            onValue=${(value) => choose(column, value)}
          />
          <div class="grow">${reply && html`<${ReplyBody} reply=${reply} isLive=${isLive} />`}</div>
          ${reply && !isLive && html`<${Timings} reply=${reply} />`}
        </section>`;
      })}
    </div>
    ${showsSettings && html`<${SettingsDialog} settings=${settings} onChange=${setSettings} onClose=${() => setShowsSettings(false)} />`}
  </div>`;
}
