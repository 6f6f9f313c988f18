import { count, duration } from "./format.js";
import { Markdown } from "./markdown.js";
import { html } from "./vendor.js";
import { Problem } from "./widgets.js";

const ENDINGS = { length: "cut off at the token limit", stopped: "stopped" };

export function ReplyBody({ reply, isLive, isPlain }) {
  const { content, reasoning, error } = reply;
  return html`
    ${
      reasoning &&
      html`<details class="reasoning">
        <summary>${isLive && !content ? "Thinking…" : "Reasoning"}</summary>
        <${Markdown} text=${reasoning} />
      </details>`
    }
    ${isPlain ? html`<p class="plain">${content}</p>` : html`<${Markdown} text=${content} />`}
    ${isLive && !content && !reasoning && html`<p class="waiting" role="status">Waiting for the model</p>`}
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
