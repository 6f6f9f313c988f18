// Sets a reply's thoughts apart and cuts its answer at stop strings, however tokens split them.
// It reads a reply as text/reply_parser.py does.
import type { ReplyForm } from "./manifest.ts";
import type { Delta } from "./types.ts";

/** It yields whenever it needs more text. */
type Reading<Result> = Generator<void, Result>;

/** Where the longest ending of the text starts that may still become one of the markers. */
function unfinishedMatch(text: string, markers: string[]): number {
  let start = 0;
  const mayMatch = (marker: string) => marker.startsWith(text.slice(start));
  while (start < text.length && !markers.some(mayMatch)) start++;
  return start;
}

/** Cuts a stream of text before the first stop string to be complete. */
class StopStrings {
  hasMatched = false;
  held = "";

  constructor(private readonly stops: string[]) {}

  /** Returns the text that is now certain to come before any stop string. */
  add(piece: string): string {
    if (this.hasMatched) return "";
    const text = this.held + piece;
    const [first] = this.stops
      .map((stop) => ({ start: text.indexOf(stop), end: text.indexOf(stop) + stop.length }))
      .filter(({ start }) => start >= 0)
      .sort((a, b) => a.end - b.end || a.start - b.start);
    this.hasMatched = first !== undefined;
    const certain = first?.start ?? unfinishedMatch(text, this.stops);
    this.held = first ? "" : text.slice(certain);
    return text.slice(0, certain);
  }
}

export class ReplyText {
  /** The form's delimiters. The reply must show the control tokens that they spell. */
  readonly delimiters: string[];
  private readonly stops: StopStrings;
  private readonly thinking: "off" | "optional" | "open";
  private readonly reading: Reading<void>;
  private unread = "";
  private hasEnded = false;
  private found = { thoughts: "", answer: "" };

  constructor(
    private readonly form: ReplyForm,
    prompt: string,
    stops: string[],
  ) {
    const { reasoning, answer } = form;
    // A template opens the thoughts of a model that must reason, and closes them to switch it off.
    const ending = prompt.trimEnd();
    if (ending.endsWith(reasoning.close) && !reasoning.is_message) this.thinking = "off";
    else this.thinking = ending.endsWith(reasoning.open) ? "open" : "optional";
    const ofThoughts = this.thinking === "off" ? [] : [reasoning.open, reasoning.close];
    this.delimiters = [...ofThoughts, ...answer.opens, ...answer.closes];
    this.stops = new StopStrings(stops);
    this.reading = this.readReply();
  }

  get hasStopped(): boolean {
    return this.stops.hasMatched;
  }

  /** The last piece also releases what was held back for a marker that never came. */
  add(piece: string, isLast = false): Delta {
    this.unread += piece;
    this.hasEnded = isLast;
    this.found = { thoughts: "", answer: "" };
    this.reading.next();
    const { thoughts, answer } = this.found;
    const content = this.stops.add(answer) + (isLast ? this.stops.held : "");
    return { ...(thoughts && { reasoning_content: thoughts }), ...(content && { content }) };
  }

  private *readReply(): Reading<void> {
    const { reasoning, answer } = this.form;
    const mayThink = this.thinking === "optional";
    const thinks = mayThink ? yield* this.pass([reasoning.open]) : this.thinking === "open";
    if (thinks) yield* this.readThoughts();
    if (thinks || (mayThink && (yield* this.pass([reasoning.close])))) {
      yield* this.pass(["\n\n", "\n"], { afterSpace: false });
    }
    yield* this.pass(answer.opens);
    yield* this.readAnswer();
  }

  /** Reads the first of the markers that comes next, and returns whether one does. */
  private *pass(markers: string[], { afterSpace = true } = {}): Reading<boolean> {
    while (true) {
      const text = afterSpace ? this.unread.trimStart() : this.unread;
      const isBegun = (marker: string) => marker !== text && marker.startsWith(text);
      if (this.hasEnded || !markers.some(isBegun)) {
        const marker = markers.find((own) => text.startsWith(own));
        if (marker) this.unread = text.slice(marker.length);
        return marker !== undefined;
      }
      yield;
    }
  }

  private *readThoughts(): Reading<void> {
    const { close } = this.form.reasoning;
    const readUpTo = (end: number) => this.read(this.unread.slice(0, end).replace(/\n+$/, ""));
    yield* this.pass(["\n"], { afterSpace: false });
    while (!this.unread.includes(close) && !this.hasEnded) {
      this.found.thoughts += readUpTo(unfinishedMatch(this.unread, [close]));
      yield;
    }
    const end = this.unread.indexOf(close);
    this.found.thoughts += end < 0 ? this.read(this.unread) : readUpTo(end);
    yield* this.pass([close]);
  }

  /** A closing delimiter is dropped only where it ends the reply. */
  private *readAnswer(): Reading<void> {
    const { closes } = this.form.answer;
    while (true) {
      let text = this.unread;
      const close = closes.find((own) => text.trimEnd().endsWith(own));
      if (close) text = text.trimEnd().slice(0, -close.length).trimEnd();
      else if (closes.length && !this.hasEnded) {
        text = text.slice(0, unfinishedMatch(text, closes)).trimEnd();
      }
      this.found.answer += this.read(text);
      yield;
    }
  }

  /** Takes this start off the unread text, and returns it. */
  private read(start: string): string {
    this.unread = this.unread.slice(start.length);
    return start;
  }
}
