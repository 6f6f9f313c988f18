// For each use of a model: its fields, its request and the view of its result.
//
// A field's `param` is the request's field that it fills, so that an error can be shown at it.
// With `isList`, each line that is not blank is one item. `Control` replaces the text field.
import { ServerError, call, eventsOf, generate, send } from "./api.js";
import { AudioField } from "./audio-field.js";
import { ReplyBody, Speed } from "./reply.js";
import { Bars, Similarities, Transcript } from "./task-results.js";
import { html } from "./vendor.js";

/** A result for a text that the server has cut short would pass for that of the whole text. */
const pool = (path, fields, signal) => call(path, { body: { ...fields, truncate: false }, signal });

const streamed = (promptOf, sampling) => async (model, values, signal, show) => {
  const view = (isLive) => (reply) =>
    show(html`<${ReplyBody} reply=${reply} isLive=${isLive} isPlain /><${Speed} reply=${reply} />`);
  const request = { model, prompt: promptOf(values), ...sampling };
  const reply = await generate(request, signal, view(true));
  if (reply.errorCode === "context_length_exceeded") {
    throw new ServerError(reply.error, 400, { code: reply.errorCode, param: "prompt" });
  }
  view(false)(reply);
};

export const FORMS = {
  embed: {
    action: "Embed",
    fields: {
      Texts: {
        param: "input",
        isList: true,
        example: "The cat sat on the mat.\nA kitten rests on the rug.\nInterest rates rose again.",
      },
    },
    async run(model, { Texts }, signal, show) {
      const { data } = await pool("v1/embeddings", { model, input: Texts }, signal);
      show(html`<${Similarities} texts=${Texts} vectors=${data.map((item) => item.embedding)} />`);
    },
  },
  rerank: {
    action: "Rank",
    limitNote: "for the query and one document together",
    fields: {
      Query: { param: "query", tag: "input", example: "How many people live in Berlin?" },
      Documents: {
        param: "documents",
        isList: true,
        example:
          "Berlin is known for its museums.\nBerlin has 3.7 million inhabitants.\nParis lies on the Seine.",
      },
    },
    async run(model, { Query, Documents }, signal, show) {
      const fields = { model, query: Query, documents: Documents };
      const { results } = await pool("v1/rerank", fields, signal);
      show(
        html`<${Bars} rows=${results.map((one) => [one.document.text, one.relevance_score])} />`,
      );
    },
  },
  classify: {
    action: "Classify",
    fields: { Text: { param: "input", example: "What a delightful little film!" } },
    async run(model, { Text }, signal, show) {
      const { labels, data } = await pool("classify", { model, input: Text }, signal);
      const rows = labels.map((label, index) => [label, data[0].probs[index]]);
      show(html`<${Bars} rows=${rows.toSorted((a, b) => b[1] - a[1])} />`);
    },
  },
  tag: {
    action: "Label",
    fields: { Text: { param: "input", example: "Anna Berg works in Oslo." } },
    async run(model, { Text }, signal, show) {
      const { data } = await pool("pooling", { model, input: Text }, signal);
      // The server counts code points, and a string's indices count UTF-16 units.
      const characters = [...Text];
      const rows = data[0].tokens.flatMap(({ start, end, label }, index) => {
        const name = `${characters.slice(start, end).join("")}: ${label}`;
        return end === null ? [] : [[name, Math.max(...data[0].data[index])]];
      });
      show(html`<${Bars} rows=${rows} />`);
    },
  },
  translate: {
    action: "Run",
    fields: {
      Task: {
        param: "prompt",
        tag: "input",
        isOptional: true,
        hint: "T5 takes its task from these words. Leave them out for a model with one task.",
        example: "translate English to German:",
      },
      Source: { param: "prompt", example: "The house is wonderful." },
    },
    run: streamed(({ Task, Source }) => `${Task} ${Source}`.trim(), { temperature: 0 }),
  },
  transcribe: {
    action: "Transcribe",
    fields: {
      Recording: {
        param: "file",
        Control: AudioField,
        ifEmpty: "Choose a file, or make a recording and stop it.",
      },
      Language: {
        param: "language",
        tag: "input",
        isOptional: true,
        hint: "A code such as en or de. Without one, the language is detected.",
        example: "",
      },
    },
    async run(model, { Recording, Language }, signal, show) {
      const fields = { model, language: Language.trim(), stream: true, file: Recording };
      const body = new FormData();
      for (const [name, value] of Object.entries(fields)) body.append(name, value);
      const segments = [];
      const view = (state) => show(html`<${Transcript} segments=${segments} state=${state} />`);
      try {
        for await (const event of eventsOf(
          await send("v1/audio/transcriptions", { body, signal }),
        )) {
          if (event.type !== "transcript.text.delta") continue;
          segments.push(event);
          view("running");
        }
      } catch (error) {
        if (segments.length > 0) view("broken");
        throw error;
      }
      view("whole");
    },
  },
  answer: {
    action: "Answer",
    fields: {
      Context: { param: "prompt", example: "The mill was built in 1820 by Anna Berg." },
      Question: { param: "prompt", tag: "input", example: "Who built the mill?" },
    },
    run: streamed(({ Context, Question }) => `${Context}\n${Question}`),
  },
  complete: {
    action: "Continue",
    fields: { Beginning: { param: "prompt", example: "Once upon a time" } },
    run: streamed(({ Beginning }) => Beginning),
  },
};
