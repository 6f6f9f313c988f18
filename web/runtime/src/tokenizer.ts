// Hugging Face's tokenizer, with a guard: a message that spells a control token stays plain text.
import { Tokenizer as Backend } from "@huggingface/tokenizers";

interface AddedToken {
  id: number;
  content: string;
  special: boolean;
}
export interface TokenizerJson {
  added_tokens: AddedToken[];
  normalizer: unknown;
}

// Unicode reserves these two for a program's internal use.
const [OPEN, CLOSE] = ["\ufdd0", "\ufdd1"];
const PLACEHOLDER = /\ufdd0(\d+)\ufdd1/g;
// Tokens that give a chat structure although the tokenizer does not call them special.
const MARKER = /^(<[|｜].+[|｜]>|[<[]\/?(think|tool|function)\w*[>\]])$/i;
const BRACKETED = /^[<[◁]\S+[>\]▷]$/;
const LOWERS_CASE = /"lowercase":true|"Lowercase"/;
const REPLACEMENT = "\ufffd";

function anyOf(texts: Iterable<string>): RegExp {
  const longestFirst = [...texts].sort((a, b) => b.length - a.length);
  const escaped = longestFirst.map((text) => text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"));
  return new RegExp(escaped.join("|") || "(?!)", "g");
}

function isMarker(spelling: string, templates: string[]): boolean {
  if (MARKER.test(spelling)) return true;
  return BRACKETED.test(spelling) && templates.some((source) => source.includes(spelling));
}

export class Tokenizer {
  /** The tokens that have no text in a reply, by their spelling. */
  readonly controls: Map<string, number>;
  private readonly backend: Backend;
  /** The back end knows control tokens and markers only under these, which no text can guess. */
  private readonly aliases = new Map<string, string>();
  private readonly spellings = new Map<string, string>();
  private readonly hidden: string[];
  private readonly patterns: Record<"controls" | "guarded" | "aliases", RegExp>;
  private readonly lowersCase: boolean;

  constructor(json: TokenizerJson, templates: string[]) {
    this.lowersCase = LOWERS_CASE.test(JSON.stringify(json.normalizer));
    const secret = crypto.randomUUID().replaceAll("-", "");
    const added_tokens = json.added_tokens.map((token) => {
      if (!token.special && !isMarker(token.content, templates)) return token;
      const alias = `<${secret}${token.id}>`;
      this.aliases.set(token.content, alias);
      this.spellings.set(alias, token.content);
      return { ...token, content: alias };
    });
    this.backend = new Backend({ ...json, added_tokens }, { clean_up_tokenization_spaces: false });
    const special = json.added_tokens.filter((token) => token.special);
    this.controls = new Map(special.map(({ content, id }) => [content, id]));
    this.hidden = [OPEN, ...this.aliases.keys()];
    this.patterns = {
      controls: anyOf([OPEN, ...this.controls.keys()]),
      guarded: anyOf(this.hidden),
      aliases: new RegExp(`<${secret}\\d+>`, "g"),
    };
  }

  /** Puts placeholders, which `encode` takes as plain text, for the spellings of control tokens. */
  hide(text: string, keepsMarkers = false): string {
    const pattern = keepsMarkers ? this.patterns.controls : this.patterns.guarded;
    return text.replace(pattern, (spelling) => OPEN + this.hidden.indexOf(spelling) + CLOSE);
  }

  encode(text: string): number[] {
    const aliased = text.replace(
      this.patterns.guarded,
      (found) => this.aliases.get(found) ?? found,
    );
    const revealed = aliased.replace(PLACEHOLDER, (found, number) => this.hidden[number] ?? found);
    // JavaScript would lower a word's last sigma to its final form, and the reference does not.
    const plain = this.lowersCase ? revealed.replaceAll("Σ", "σ") : revealed;
    return this.backend.encode(plain.toWellFormed(), { add_special_tokens: false }).ids;
  }

  /** A model may have more logits than its tokenizer has tokens. Those have no text either. */
  isSilent(token: number): boolean {
    const name = this.backend.id_to_token(token);
    return name === undefined || this.controls.has(this.spellings.get(name) ?? "");
  }

  decode(tokens: number[]): string {
    if (!tokens.length) return "";
    const text = this.backend.decode(tokens);
    return text.replace(this.patterns.aliases, (alias) => this.spellings.get(alias)!);
  }
}

/** Turns tokens into text one at a time. A token's text may depend on the one before it. */
export class Detokenizer {
  private context: number[] = [];
  private unsettled: number[] = [];
  private readonly visible = new Set<number>();

  /** Control tokens have no text, unless one of the `delimiters` spells them. */
  constructor(
    private readonly tokenizer: Tokenizer,
    delimiters: string[],
  ) {
    for (const [spelling, token] of tokenizer.controls) {
      if (delimiters.some((delimiter) => delimiter.includes(spelling))) this.visible.add(token);
    }
  }

  add(token: number): string {
    if (this.tokenizer.isSilent(token) && !this.visible.has(token)) return "";
    this.unsettled.push(token);
    const piece = this.rest();
    if (piece.endsWith(REPLACEMENT)) return ""; // The last character may still be completed.
    [this.context, this.unsettled] = [this.unsettled, []];
    return piece;
  }

  /** The text that is held back. */
  rest(): string {
    const sent = this.tokenizer.decode(this.context).length;
    return this.tokenizer.decode([...this.context, ...this.unsettled]).slice(sent);
  }
}
