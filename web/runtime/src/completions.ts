// Puts a reply's events into OpenAI's shapes. A whole reply is made of the same ones as a stream.
import type { Connection } from "./connection.ts";
import type { ChatEvent } from "./protocol.ts";
import type {
  ChatCompletion,
  ChatCompletionChunk,
  ChatCompletionRequest,
  RequestOptions,
} from "./types.ts";

type Head = Pick<ChatCompletion, "id" | "created" | "model">;

async function* chunksOf(
  head: Head,
  first: ChatEvent,
  rest: AsyncGenerator<ChatEvent>,
  includesUsage: boolean,
): AsyncGenerator<ChatCompletionChunk> {
  const common = { ...head, object: "chat.completion.chunk" } as const;
  try {
    for (let event: ChatEvent | undefined = first; event; event = (await rest.next()).value) {
      if ("finish" in event) {
        yield { ...common, choices: [{ index: 0, delta: {}, finish_reason: event.finish }] };
        if (includesUsage) yield { ...common, choices: [], usage: event.usage };
      } else if (Object.keys(event.delta).length) {
        yield { ...common, choices: [{ index: 0, delta: event.delta, finish_reason: null }] };
      }
    }
  } finally {
    await rest.return(undefined);
  }
}

async function completionOf(head: Head, events: AsyncIterable<ChatEvent>): Promise<ChatCompletion> {
  let [content, thoughts] = ["", ""];
  for await (const event of events) {
    if ("delta" in event) {
      content += event.delta.content ?? "";
      thoughts += event.delta.reasoning_content ?? "";
      continue;
    }
    const reasoning = thoughts && { reasoning_content: thoughts };
    const message = { role: "assistant", content, ...reasoning } as const;
    const choice = { index: 0, message, finish_reason: event.finish } as const;
    return { ...head, object: "chat.completion", choices: [choice], usage: event.usage };
  }
  throw new Error("A reply has ended without its last event.");
}

export class Completions {
  constructor(
    private readonly connection: Connection,
    private readonly model: string,
  ) {}

  create(
    request: ChatCompletionRequest & { stream: true },
    options?: RequestOptions,
  ): Promise<AsyncIterable<ChatCompletionChunk>>;
  create(
    request: ChatCompletionRequest & { stream?: false | null },
    options?: RequestOptions,
  ): Promise<ChatCompletion>;
  async create(
    request: ChatCompletionRequest,
    { signal }: RequestOptions = {},
  ): Promise<AsyncIterable<ChatCompletionChunk> | ChatCompletion> {
    const events = this.connection.run<ChatEvent>({ kind: "chat", request }, signal);
    const created = Math.floor(Date.now() / 1000);
    const head = { id: `chatcmpl-${crypto.randomUUID()}`, created, model: this.model };
    if (!request?.stream) return completionOf(head, events);
    // A bad request fails here, before there is a stream.
    const { value: first } = await events.next();
    return chunksOf(head, first, events, Boolean(request.stream_options?.include_usage));
  }
}
