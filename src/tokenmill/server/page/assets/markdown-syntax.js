// How a model's Markdown is read: HTML stays text, and formulas and arithmetic keep their signs.
import { Marked } from "./vendor.js";

export const escape = (text) => text.replace(/[&<>"']/g, (letter) => `&#${letter.charCodeAt(0)};`);

const BLOCK_FORMULA =
  /^ {0,3}(?:\$\$((?:(?!\$\$)[^])+)\$\$|\\\[((?:(?!\\\])[^])+)\\\])[ \t]*(?:\n|$)/;
const BLOCK_FORMULA_START = /\n {0,3}(\$\$|\\\[)[ \t]*\n/;
const INLINE_DISPLAY_FORMULA = /^(?:\$\$([^$`]+)\$\$|\\\[(\s[^`]+?)\\\])/;
// Pandoc's rule, which spares prices: no space inside the dollar signs, and no digit after them.
const INLINE_FORMULA = /^(?:\\\(([^`]+?)\\\)|\$(?!\s)((?:\\.|[^\\$`\n])+)(?<!\s)\$(?!\w))/;

function formulaToken(type, match, isDisplay) {
  return match
    ? { type, raw: match[0], text: (match[1] ?? match[2]).trim(), isDisplay }
    : undefined;
}

/** The element holds the formula's source, which markdown.js sets once it is on the page. */
const formulaMarkup = ({ text, isDisplay }) =>
  `<span class="formula${isDisplay ? " display" : ""}">${escape(text)}</span>`;

const blockFormula = {
  name: "blockFormula",
  level: "block",
  start: (source) => source.match(BLOCK_FORMULA_START)?.index,
  tokenizer: (source) => formulaToken("blockFormula", BLOCK_FORMULA.exec(source), true),
  renderer: formulaMarkup,
};

const inlineFormula = {
  name: "inlineFormula",
  level: "inline",
  start: (source) => source.match(/\$|\\[([]/)?.index,
  tokenizer: (source) =>
    formulaToken("inlineFormula", INLINE_DISPLAY_FORMULA.exec(source), true) ??
    formulaToken("inlineFormula", INLINE_FORMULA.exec(source), false),
  renderer: formulaMarkup,
};

/** Stars between two operands, as in 2*3*4 or x**2, are operators. */
const operator = {
  name: "operator",
  level: "inline",
  tokenizer(source, earlier) {
    const match = /^(\*(?=[\w(])|\*\*(?=[\d(]))/.exec(source);
    const followsOperand = match && /[\w)\]]$/.test(earlier.at(-1)?.raw ?? "");
    return followsOperand ? { type: "text", raw: match[0], text: match[0] } : undefined;
  },
};

export const marked = new Marked({
  breaks: true,
  extensions: [blockFormula, inlineFormula, operator],
  tokenizer: { html: () => undefined, tag: () => undefined },
  renderer: {
    // Fetching a picture would tell its host what the model chose to put in the address.
    image: ({ href, text }) => `<a href="${escape(href)}">${escape(text || href)}</a>`,
    checkbox: () => "",
  },
});
