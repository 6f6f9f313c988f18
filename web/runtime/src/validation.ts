import { EngineError } from "./errors.ts";

// Clients send these, and none changes a result.
const HARMLESS = ["model", "user", "metadata", "store", "service_tier", "parallel_tool_calls"];
// With these values, the fields ask for nothing.
const NEUTRAL: Record<string, string[]> = {
  n: ["1"],
  logprobs: ["false"],
  tools: ["[]"],
  tool_calls: ["[]"],
  tool_choice: ['"none"', '"auto"'],
  response_format: ['{"type":"text"}'],
  encoding_format: ['"float"'],
};

export function refuse(problem: string): never {
  throw new EngineError("bad_request", problem);
}

export function checkFields(value: unknown, what: string, known: string[]): void {
  if (typeof value !== "object" || !value) refuse(`${what} must be an object.`);
  for (const [name, given] of Object.entries(value)) {
    if (given == null || known.includes(name) || HARMLESS.includes(name)) continue;
    if (Object.hasOwn(NEUTRAL, name) && NEUTRAL[name]!.includes(JSON.stringify(given))) continue;
    throw new EngineError("unsupported", `${what} has ${name}, which a browser does not support.`);
  }
}

export interface Range {
  min: number;
  max: number;
  isInteger?: boolean;
}

export function checkNumber(value: unknown, name: string, { min, max, isInteger }: Range): number {
  const isNumber = typeof value === "number" && (!isInteger || Number.isInteger(value));
  if (isNumber && value >= min && value <= max) return value;
  const kind = isInteger ? "a whole number" : "a number";
  refuse(`${name} must be ${kind} from ${min} to ${max}.`);
}
