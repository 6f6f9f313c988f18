// Draws Markdown. HTML in it stays text, and the sanitizer and the page's policy each back that up.
import { escape, marked } from "./markdown-syntax.js";
import { DOMPurify, hljs, html, temml, useLayoutEffect, useMemo, useRef } from "./vendor.js";
import { CopyButton } from "./widgets.js";

const ALLOWED = {
  ALLOWED_TAGS: `a br code del em h1 h2 h3 h4 h5 h6 hr p span strong
    table tbody td th thead tr`.split(/\s+/),
  ALLOWED_ATTR: ["href", "title", "align", "class"],
  ALLOWED_URI_REGEXP: /^(https?:|mailto:|[^:]*$)/i,
  ALLOW_DATA_ATTR: false,
};
// In ems and points, so that a formula cannot cover the page.
const LARGEST_FORMULA_SIZE = [20, 400];
const MOST_NESTING = 40;

DOMPurify.addHook("afterSanitizeAttributes", (node) => {
  if (node.tagName === "A") Object.assign(node, { target: "_blank", rel: "noopener noreferrer" });
});

const sanitized = (markup) => ({ __html: DOMPurify.sanitize(markup, ALLOWED) });

export function CodeBlock({ text, lang = "", caption }) {
  const [language] = lang.split(/\s/);
  const markup = useMemo(() => {
    const isKnown = hljs.getLanguage(language);
    return sanitized(isKnown ? hljs.highlight(text, { language }).value : escape(text));
  }, [text, language]);
  return html`<figure class="code">
    <figcaption>
      ${caption ?? (language || "text")}<${CopyButton} text=${text} label="Copy code" />
    </figcaption>
    <pre tabindex="0"><code dangerouslySetInnerHTML=${markup} /></pre>
  </figure>`;
}

/** Replaces TeX with MathML. TeX that cannot be read stays as it was written. */
function typeset(element) {
  const source = element.textContent;
  const displayMode = element.classList.contains("display");
  try {
    temml.render(source, element, {
      displayMode,
      throwOnError: true,
      maxSize: LARGEST_FORMULA_SIZE,
    });
    if (displayMode) element.tabIndex = 0;
  } catch {
    element.textContent = source;
  }
}

function Prose({ token }) {
  const element = useRef();
  const markup = useMemo(() => sanitized(marked.parser([token])), [token.raw]);
  useLayoutEffect(() => {
    element.current.querySelectorAll(".formula:not(:has(math))").forEach(typeset);
  }, [markup]);
  const scrolls = token.type === "table" && { class: "table", tabindex: 0 };
  return html`<div ref=${element} ...${scrolls} dangerouslySetInnerHTML=${markup} />`;
}

function List({ token: { ordered, start, items } }) {
  const item = ({ task, checked, tokens }) =>
    html`<li class=${task ? (checked ? "task checked" : "task") : undefined}>
      ${blocksOf(tokens)}
    </li>`;
  return html`<${ordered ? "ol" : "ul"} start=${ordered ? start : undefined}
    >${items.map(item)}<//
  >`;
}

function blockOf(token) {
  if (token.type === "code") return html`<${CodeBlock} ...${token} />`;
  if (token.type === "list") return html`<${List} token=${token} />`;
  if (token.type === "blockquote") return html`<blockquote>${blocksOf(token.tokens)}</blockquote>`;
  return html`<${Prose} token=${token} />`;
}

function blocksOf(tokens) {
  return tokens.filter(({ type }) => !["space", "def", "checkbox"].includes(type)).map(blockOf);
}

function isTooDeep(tokens, depth = 0) {
  if (depth > MOST_NESTING) return true;
  return tokens.some((token) => isTooDeep(token.items ?? token.tokens ?? [], depth + 1));
}

/** A model that repeats itself can nest quotes or lists deeply enough to overflow the stack. */
function tokensOf(text) {
  try {
    const tokens = marked.lexer(text);
    return isTooDeep(tokens) ? null : tokens;
  } catch {
    return null;
  }
}

/** Block by block, so that a growing reply redraws only its end. */
export function Markdown({ text }) {
  const blocks = useMemo(() => {
    const tokens = tokensOf(text);
    return tokens ? blocksOf(tokens) : html`<p class="plain">${text}</p>`;
  }, [text]);
  return html`<div class="markdown">${blocks}</div>`;
}
