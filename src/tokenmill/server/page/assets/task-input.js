// From what is typed into a task's form to its request's values, and from an error back to a field.
import { count } from "./format.js";

const isBlank = (value) => (typeof value === "string" ? !value.trim() : !value);

/** The lines that are not blank, each with its number in the field. */
const itemsOf = (text) =>
  text.split("\n").flatMap((line, index) => (isBlank(line) ? [] : [{ line, number: index + 1 }]));

export function valuesOf(form, typed) {
  const valueOf = (label, { isList }) =>
    isList ? itemsOf(typed[label]).map(({ line }) => line) : typed[label];
  return Object.fromEntries(
    Object.entries(form.fields).map(([label, field]) => [label, valueOf(label, field)]),
  );
}

/** `{label, message}` for the first field that lacks a value, if there is one. */
export function missingValue(form, typed) {
  for (const [label, { isOptional, ifEmpty }] of Object.entries(form.fields)) {
    if (!isOptional && isBlank(typed[label])) {
      return { label, message: ifEmpty ?? `${label} is empty. Type some text.` };
    }
  }
  return null;
}

/** `{label, message}` for a server's error, without a label if no field is to blame. */
export function faultOf(error, form, typed, facts) {
  const [, param, index] = error.param?.match(/^(\w+)(?:\[(\d+)\])?/) ?? [];
  // Of several fields that fill one parameter, the longest is the likeliest cause.
  const [label] = Object.keys(form.fields)
    .filter((label) => param && form.fields[label].param === param)
    .toSorted((a, b) => typed[b].length - typed[a].length);
  if (!label) return { message: error.message };

  const item = form.fields[label].isList && itemsOf(typed[label])[index];
  const name = item ? `Line ${item.number} of ${label}` : label;
  if (error.code === "context_length_exceeded") {
    const limit = [`${count(facts.context_window)} tokens`, form.limitNote].filter(Boolean);
    return { label, message: `${name} is too long. The model takes up to ${limit.join(" ")}.` };
  }
  const rest = error.message.slice(error.param.length);
  return { label, message: error.message.startsWith(error.param) ? name + rest : error.message };
}
