// What a model has written, and what there is to say about it.
import { count, duration } from "./format.js";
import { CodeBlock, Markdown } from "./markdown.js";
import { isEmptyReply } from "./chunks.js";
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
  const parts = [
    messages > 0 && (messages > 1 ? `the first ${messages} messages` : "the first message"),
    images > 0 &&
      (images > 1 ? `${images} images that it cannot read` : "an image that it cannot read"),
  ].filter(Boolean);
  return (
    parts.length > 0 &&
    html`<p class="note left-out">The model did not get ${parts.join(", or ")}.</p>`
  );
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
  const parts = [
    speed?.rate && `${count(speed.rate)} tokens/s`,
    speed && `${speed.tokens} tokens`,
    speed && `first after ${duration(speed.firstSeconds)}`,
    speed?.cachedTokens && `${speed.cachedTokens} of ${speed.promptTokens} prompt tokens cached`,
    ENDINGS[finish],
  ];
  return html`<span class="speed">${parts.filter(Boolean).join(" · ")}</span>`;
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
