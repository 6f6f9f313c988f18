// Lays a request's sampling options over the model's defaults, as the Python engine does.
import type { Manifest } from "./manifest.ts";
import type { ChatCompletionRequest } from "./types.ts";
import { checkNumber, refuse } from "./validation.ts";

const LARGEST_COUNT = 2 ** 30 - 1;
// Each with the value that is off.
const NUMBERS = {
  temperature: { off: 1, min: 0, max: 1e6 },
  top_p: { off: 1, min: 0, max: 1 },
  top_k: { off: 0, min: -1, max: LARGEST_COUNT, isInteger: true },
  min_p: { off: 0, min: 0, max: 1 },
  typical_p: { off: 1, min: 0, max: 1 },
  repetition_penalty: { off: 1, min: 1e-3, max: 1e3 },
  frequency_penalty: { off: 0, min: -2, max: 2 },
  presence_penalty: { off: 0, min: -2, max: 2 },
  repeat_last_n: { off: 0, min: -1, max: LARGEST_COUNT, isInteger: true },
  max_tokens: { off: LARGEST_COUNT, min: 0, max: LARGEST_COUNT, isInteger: true },
};
const PENALTIES = ["repetition_penalty", "frequency_penalty", "presence_penalty"] as const;
const SEEDS = { min: -(2 ** 63), max: 2 ** 64, isInteger: true };

type Numbers = Record<keyof typeof NUMBERS, number>;
export interface Sampling extends Numbers {
  seed: bigint;
  biases: Map<number, number>;
  stop: string[];
}

export const SAMPLING_FIELDS = [
  ...Object.keys(NUMBERS),
  ...["max_completion_tokens", "seed", "stop", "logit_bias", "ignore_eos"],
];

function numbersOf(request: ChatCompletionRequest, manifest: Manifest): Numbers {
  const given = { ...request, max_tokens: request.max_completion_tokens ?? request.max_tokens };
  const defaults = { ...manifest.defaults };
  // The model's window belongs to the model's penalties, and must not change a caller's.
  if (PENALTIES.some((name) => (given[name] ?? NUMBERS[name].off) !== NUMBERS[name].off)) {
    delete defaults.repeat_last_n;
  }
  const numbers = {} as Numbers;
  for (const name of Object.keys(NUMBERS) as (keyof Numbers)[]) {
    const value = given[name] ?? defaults[name] ?? NUMBERS[name].off;
    numbers[name] = checkNumber(value, name, NUMBERS[name]);
  }
  if ((given.repeat_last_n ?? defaults.repeat_last_n) === 0) {
    for (const name of PENALTIES) numbers[name] = NUMBERS[name].off;
  }
  return { ...numbers, top_k: Math.max(0, numbers.top_k) };
}

function biasesOf(request: ChatCompletionRequest, manifest: Manifest): Map<number, number> {
  const own = Object.entries(manifest.defaults?.logit_bias ?? {});
  const biases = new Map(own.map(([token, bias]) => [Number(token), bias]));
  const tokens = { min: 0, max: manifest.vocabulary_size - 1, isInteger: true };
  for (const [key, value] of Object.entries(request.logit_bias ?? {})) {
    const token = checkNumber(Number(key), "A token of logit_bias", tokens);
    const bias = checkNumber(value, "A value of logit_bias", { min: -100, max: 100 });
    biases.set(token, bias + (biases.get(token) ?? 0));
  }
  for (const token of manifest.defaults?.banned_tokens ?? []) biases.set(token, -Infinity);
  return biases;
}

export function samplingOf(request: ChatCompletionRequest, manifest: Manifest): Sampling {
  const seed = request.seed ?? manifest.defaults?.seed;
  const stop = [request.stop ?? manifest.defaults?.stop ?? []].flat();
  if (!stop.every((text) => typeof text === "string" && text)) {
    refuse("stop must be a text or a list of texts, none of them empty.");
  }
  return {
    ...numbersOf(request, manifest),
    seed:
      seed == null
        ? crypto.getRandomValues(new BigUint64Array(1))[0]!
        : BigInt.asUintN(64, BigInt(checkNumber(seed, "seed", SEEDS))),
    biases: biasesOf(request, manifest),
    stop: request.ignore_eos ? stop : [...stop, ...manifest.chat!.end_strings],
  };
}
