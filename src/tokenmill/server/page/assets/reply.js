// What a model has written, and what there is to say about it.
import { isEmptyReply } from "./chunks.js";
import { count, duration } from "./format.js";
import { CodeBlock, Markdown } from "./markdown.js";
import { html, useEffect, useState } from "./vendor.js";
import { Problem } from "./widgets.js";

const SILENCE_MS = 5000;
const ENDINGS = {
  length: "cut off at the token limit",
  stopped: "stopped",
  unfinished: "unfinished",
};

function ToolCall({ call }) {
  const caption = html`<span>Tool call: <b>${call.name}</b></span>`;
  return html`<${CodeBlock} text=${call.arguments} lang="json" caption=${caption} />`;
}

function LeftOut({ reply: { messagesLeftOut: messages, imagesLeftOut: images, speed, error } }) {
  if (error && !speed) return null;
  const notes = [
    messages === 1 && "The first message was left out.",
    messages > 1 && `The first ${messages} messages were left out.`,
    images === 1 && "An image was left out, since this model cannot read it.",
    images > 1 && `${images} images were left out, since this model cannot read them.`,
  ].filter(Boolean);
  return notes.length > 0 && html`<p class="note left-out">${notes.join(" ")}</p>`;
}

export function ReplyBody({ reply, isLive, isPlain }) {
  const { content, reasoning, calls, error } = reply;
  return html`
    <${LeftOut} reply=${reply} />
    ${
      reasoning &&
      html`<details class="reasoning">
        <summary>${isLive && !content && !calls ? "Thinking…" : "Reasoning"}</summary>
        <${Markdown} text=${reasoning} />
      </details>`
    }
    ${isPlain ? html`<p class="plain">${content}</p>` : html`<${Markdown} text=${content} />`}
    ${calls && html`<div class="calls">${calls.map((call) => html`<${ToolCall} call=${call} />`)}</div>`}
    ${isLive && isEmptyReply(reply) && html`<p class="waiting" role="status">Waiting for the model</p>`}
    <${Problem}>${error}<//>
  `;
}

export function Speed({ reply: { speed, finish } }) {
  if (!speed) return html`<span class="speed">${ENDINGS[finish]}</span>`;
  const { rate, tokens, firstSeconds, cachedTokens, promptTokens } = speed;
  const main = `${rate ? `${count(rate)} tokens/s · ` : ""}${tokens} tokens`;
  const cached = cachedTokens ? ` · ${cachedTokens} of ${promptTokens} prompt tokens cached` : "";
  const details = ` · first after ${duration(firstSeconds)}${cached}`;
  const ending = ENDINGS[finish] && ` · ${ENDINGS[finish]}`;
  return html`<span class="speed">${main}<span class="wide-only">${details}</span>${ending}</span>`;
}

/** Says so while a live reply is silent and the back end is too. The reply goes on if that wakes. */
export function FreezeNotice({ reply, backend, onRetry }) {
  const [frozenAt, setFrozenAt] = useState(null);
  useEffect(() => {
    let timer;
    let isWatching = true;
    async function probe() {
      const isResponsive = await backend.isResponsive();
      if (!isWatching) return;
      setFrozenAt(isResponsive ? null : reply);
      timer = setTimeout(probe, SILENCE_MS);
    }
    timer = setTimeout(probe, SILENCE_MS);
    return () => {
      isWatching = false;
      clearTimeout(timer);
    };
  }, [reply]);
  if (frozenAt !== reply) return null;
  return html`<div class="offer">
    <${Problem}>The server does not answer. The reply goes on if it recovers.<//>
    <button type="button" onClick=${onRetry}>Try again</button>
  </div>`;
}
