// Cuts a reply's text at stop strings and sets its thoughts apart, however tokens split it.
import type { Delta } from "./types.ts";

const [THOUGHTS_OPEN, THOUGHTS_CLOSE] = ["<think>", "</think>"];

/** Cuts a stream of text before the first of some markers to be complete. */
class MarkerSearch {
  /** What followed the marker, once one is found. */
  after: string | undefined;
  held = "";

  constructor(private readonly markers: string[]) {}

  /** Returns the text that is now certain to come before any marker. */
  add(piece: string): string {
    const text = this.held + piece;
    const [first] = this.markers
      .map((marker) => ({ start: text.indexOf(marker), end: text.indexOf(marker) + marker.length }))
      .filter(({ start }) => start >= 0)
      .sort((a, b) => a.end - b.end || a.start - b.start);
    if (first) {
      [this.held, this.after] = ["", text.slice(first.end)];
      return text.slice(0, first.start);
    }
    const mayMatch = (ending: string) => this.markers.some((marker) => marker.startsWith(ending));
    let safe = 0;
    while (safe < text.length && !mayMatch(text.slice(safe))) safe++;
    this.held = text.slice(safe);
    return text.slice(0, safe);
  }
}

export class ReplyText {
  private readonly stops: MarkerSearch;
  private readonly close = new MarkerSearch([THOUGHTS_CLOSE]);
  private stage: "opening" | "thoughts" | "after thoughts" | "answer";
  /** The reply's start, while it may still turn out to open thoughts. */
  private opening = "";

  constructor(prompt: string, stops: string[]) {
    this.stops = new MarkerSearch(stops);
    this.stage = prompt.trimEnd().endsWith(THOUGHTS_OPEN) ? "thoughts" : "opening";
  }

  get hasStopped(): boolean {
    return this.stops.after !== undefined;
  }

  add(piece: string): Delta {
    const delta: Delta = {};
    let text = piece;
    if (this.stage === "opening") text = this.open(text);
    if (this.stage === "thoughts") {
      const thoughts = this.close.add(text);
      if (thoughts) delta.reasoning_content = thoughts;
      if (this.close.after === undefined) return delta;
      [this.stage, text] = ["after thoughts", this.close.after];
    }
    if (this.stage === "after thoughts" && (text = text.trimStart())) this.stage = "answer";
    const content = this.stops.add(text);
    return content ? { ...delta, content } : delta;
  }

  /** Releases what was held back for a marker that never came. */
  finish(): Delta {
    const content = this.hasStopped ? "" : this.stops.add(this.opening) + this.stops.held;
    const thoughts = this.close.held;
    return { ...(thoughts && { reasoning_content: thoughts }), ...(content && { content }) };
  }

  private open(piece: string): string {
    const text = this.opening + piece;
    const start = text.trimStart();
    this.opening = "";
    if (start.startsWith(THOUGHTS_OPEN)) {
      this.stage = "thoughts";
      return start.slice(THOUGHTS_OPEN.length);
    }
    if (THOUGHTS_OPEN.startsWith(start)) {
      this.opening = text;
      return "";
    }
    this.stage = "answer";
    return text;
  }
}
