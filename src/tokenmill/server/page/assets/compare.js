// The Compare view.
import { server } from "./backend.js";
import { Comparison } from "./comparison.js";
import { Composer } from "./composer.js";
import { canChat } from "./facts.js";
import { count, duration } from "./format.js";
import { useStored } from "./hooks.js";
import { useObservable } from "./observable.js";
import { FreezeNotice, ReplyBody, Speed } from "./reply.js";
import { SettingsDialog, SettingsSummary } from "./settings.js";
import { html, useState } from "./vendor.js";
import { IconButton, ModelSelect, Problem } from "./widgets.js";

const COLUMNS = [0, 1, 2];

function Timings({ reply }) {
  const { speed } = reply;
  if (!speed) return html`<${Speed} reply=${reply} />`;
  const mark = speed.cachedTokens ? " *" : "";
  const figures = {
    "First token": duration(speed.firstSeconds) + mark,
    "Tokens/s": speed.rate ? count(speed.rate) : "–",
    Tokens: speed.tokens,
    Total: duration(speed.totalSeconds) + mark,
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
    ${mark && html`<p class="note">* ${speed.cachedTokens} of ${speed.promptTokens} prompt tokens came from the cache.</p>`}
  </footer>`;
}

function Answer({ comparison, place, backend }) {
  const reply = comparison.replyOf(place);
  const turn = comparison.turnOf(place);
  if (!place.model || !comparison.prompt) return null;
  if (turn > 0) return html`<p class="note">Waits for its turn.</p>`;
  function ask({ target }) {
    target.closest("section").querySelector("select").focus();
    comparison.ask(place);
  }
  const offer = (words) =>
    html`<div class="offer"><button type="button" onClick=${ask}>${words}</button></div>`;
  if (!reply) return offer("Ask this model too");
  const isLive = turn === 0;
  const didFail = reply.error || ["unfinished", "stopped"].includes(reply.finish);
  return html`<div class="grow" aria-busy=${isLive}>
      <${ReplyBody} reply=${reply} isLive=${isLive} />
      ${isLive && html`<${FreezeNotice} reply=${reply} backend=${backend} onRetry=${() => comparison.restart(place)} />`}
      ${!isLive && didFail && offer("Try again")}
    </div>
    ${!isLive && html`<${Timings} reply=${reply} />`}`;
}

export function Compare({ models, backend = server }) {
  const comparison = useObservable(() => new Comparison(backend));
  const [chosen, setChosen] = useStored("compared", null);
  const [settings, setSettings] = useStored("compare-settings", { max_tokens: "256" });
  const [showsSettings, setShowsSettings] = useState(false);

  const usual = models.filter(({ facts }) => canChat(facts)).map(({ name }) => name);
  const names = COLUMNS.map((column) => (chosen ?? usual)[column] ?? "");
  const places = names.map((model, column) => ({ column, model }));
  const filled = places.filter(({ model }) => model);
  const factsOf = (model) => models.find(({ name }) => name === model)?.facts;

  function send(message) {
    // The usual models change as the server learns what each is for.
    setChosen(names);
    comparison.start(message, settings, filled);
  }

  return html`<div class="panel wide stack compare">
    <div class="row">
      <div class="grow">
        <h1>Compare</h1>
        <p class="note">
          The models answer one after another, so that they do not slow each other.
        </p>
      </div>
      <${IconButton} icon="settings" label="Settings" onClick=${() => setShowsSettings(true)} />
    </div>
    <${SettingsSummary} settings=${settings} onClick=${() => setShowsSettings(true)} />
    <${Composer}
      label="Prompt"
      draft=${comparison.draft}
      onDraft=${(fieldsOf) => comparison.changeDraft(fieldsOf)}
      takesImages=${filled.some(({ model }) => factsOf(model)?.takes_images ?? true)}
      isBusy=${comparison.isBusy}
      canSend=${filled.length > 0}
      onSend=${send}
      onStop=${() => comparison.stop()}
    >
      <${Problem}
        >${comparison.problem && `This browser cannot store the comparison. ${comparison.problem}`}<//
      >
    <//>
    ${
      comparison.prompt &&
      comparison.prompt.message.content !== comparison.draft.content &&
      html`<p class="note asked">The replies below are to: ${comparison.prompt.message.content}</p>`
    }
    <div class="columns">
      ${places.map(
        (place) =>
          html`<section class="card stack" aria-label="Column ${place.column + 1}">
            <${ModelSelect}
              label="Model ${place.column + 1}"
              none="No model"
              models=${models}
              value=${place.model}
              onValue=${(name) => setChosen(names.with(place.column, name))}
            />
            <${Answer}
              key=${place.model}
              comparison=${comparison}
              place=${place}
              backend=${backend}
            />
          </section>`,
      )}
    </div>
    ${showsSettings && html`<${SettingsDialog} settings=${settings} onChange=${setSettings} onClose=${() => setShowsSettings(false)} />`}
  </div>`;
}
