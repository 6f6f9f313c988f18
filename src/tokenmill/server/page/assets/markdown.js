// Markdown in which HTML stays text. The sanitizer and the page's policy each back that up.
import { DOMPurify, Marked, hljs, html, useMemo } from "./vendor.js";
import { CopyButton } from "./widgets.js";

const ALLOWED = {
  ALLOWED_TAGS: `a blockquote br code del em h1 h2 h3 h4 h5 h6 hr li ol p pre span strong
    table tbody td th thead tr ul`.split(/\s+/),
  ALLOWED_ATTR: ["href", "title", "start", "align", "class"],
  ALLOWED_URI_REGEXP: /^(https?:|mailto:|[^:]*$)/i,
  ALLOW_DATA_ATTR: false,
};

const escape = (text) => text.replace(/[&<>"']/g, (letter) => `&#${letter.charCodeAt(0)};`);

const marked = new Marked({
  breaks: true,
  tokenizer: { html: () => undefined, tag: () => undefined },
  renderer: {
    // Fetching a picture would tell its host what the model chose to put in the address.
    image: ({ href, text }) => `<a href="${escape(href)}">${escape(text || href)}</a>`,
    checkbox: ({ checked }) => (checked ? "☑ " : "☐ "),
  },
});

DOMPurify.addHook("afterSanitizeAttributes", (node) => {
  if (node.tagName === "A") Object.assign(node, { target: "_blank", rel: "noopener noreferrer" });
});

const sanitized = (markup) => ({ __html: DOMPurify.sanitize(markup, ALLOWED) });

function CodeBlock({ text, lang = "" }) {
  const [language] = lang.split(/\s/);
  const markup = useMemo(() => {
    const isKnown = hljs.getLanguage(language);
    return sanitized(isKnown ? hljs.highlight(text, { language }).value : escape(text));
  }, [text, language]);
  return html`<figure class="code">
    <figcaption>${language || "text"}<${CopyButton} text=${text} label="Copy code" /></figcaption>
    <pre tabindex="0"><code dangerouslySetInnerHTML=${markup} /></pre>
  </figure>`;
}

function Prose({ token }) {
  const markup = useMemo(() => sanitized(marked.parser([token])), [token.raw]);
  return html`<div dangerouslySetInnerHTML=${markup} />`;
}

/** Block by block, so that a growing reply redraws only its end. */
export function Markdown({ text }) {
  const tokens = useMemo(() => marked.lexer(text).filter(({ type }) => type !== "space"), [text]);
  const block = (token) =>
    token.type === "code" ? html`<${CodeBlock} ...${token} />` : html`<${Prose} token=${token} />`;
  return html`<div class="markdown">${tokens.map(block)}</div>`;
}
