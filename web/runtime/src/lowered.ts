// A model for WebGPU, and the words of a batch. backends/wgpu/lowered.py and batch_words.py
// explain each field.
export const LOWERED_VERSION = 1;

export type RowSet = "tokens" | "outputs";

export interface Dispatch {
  shader: number;
  buffers: number[];
  numbers: number[];
  rows: RowSet;
  groups: [number, number];
  rows_per_group: number;
  needs: string | null;
  work: number;
  most_places: number;
}

export interface Output {
  buffer: number;
  start: number;
  width: number;
}

export interface LoweredProgram {
  stages: Dispatch[][];
  slice_rows: number;
  inputs: Record<string, number>;
  outputs: { result: Output };
  carried: [buffer: number, rowBytes: number][];
}

export interface GroupPages {
  kind: "full" | "window" | "recurrent";
  layers: { buffer: number; page_bytes: number }[];
}

export interface Lowered {
  version: number;
  shaders: { code: string; writes: boolean[] }[];
  buffers: { size: number; has_content: boolean }[];
  state: GroupPages[];
  programs: Record<string, LoweredProgram>;
}

/** New tokens of the one sequence, whose pages lie in order. */
export interface Batch {
  tokens: Int32Array;
  past: number;
  outRow: number | undefined;
}

export const PAGE_TOKENS = 16;
const TOKENS_AT = 5;
const OUTPUTS_AT = 6;
const GROUPS_AT = 7;

export function pagesFor(tokens: number): number {
  return Math.ceil(tokens / PAGE_TOKENS);
}

/** The first four words are left for the slice. */
export function batchWords({ tokens, past, outRow }: Batch, state: GroupPages[]): Int32Array {
  const rows = tokens.length;
  const words = new Array<number>(GROUPS_AT + 4 * state.length).fill(0);
  words[TOKENS_AT] = words.length;
  for (const [row, token] of tokens.entries()) {
    const place = past + row;
    words.push(token, place, 0, -1, place, 0, 0, 0, rows, row + 1, 0, rows);
  }
  words[OUTPUTS_AT] = words.length;
  words.push(outRow ?? rows, rows);
  for (const [group, { kind }] of state.entries()) {
    words[GROUPS_AT + 4 * group] = words.length;
    if (kind === "recurrent") words.push(0, past ? 0 : -1);
    else for (let page = 0; page < pagesFor(past + rows); page++) words.push(page);
  }
  return Int32Array.from(words);
}
