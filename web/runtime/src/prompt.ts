// Renders a conversation with the model's own template, as text/chat_template.py does.
import { Template } from "@huggingface/jinja";
import { EngineError, messageOf } from "./errors.ts";
import type { ChatSettings } from "./manifest.ts";
import type { Tokenizer } from "./tokenizer.ts";
import { alternating, type Turn, withoutEmptyLastAnswer, withSystemFolded } from "./turns.ts";
import type { ChatCompletionRequest, ChatMessage } from "./types.ts";
import { checkFields, refuse } from "./validation.ts";

const ROLES = ["system", "developer", "user", "assistant"];
const MESSAGE_FIELDS = ["role", "content", "name", "reasoning_content"];
const PROBE = "A text that no template writes";
// Templates know the switch for reasoning by either name.
const SWITCHES = ["enable_thinking", "thinking"];

type Variables = Record<string, unknown>;

function textOf(content: ChatMessage["content"], where: string): string {
  if (content == null || typeof content === "string") return content ?? "";
  const isText = (part: { type: string; text: unknown }) =>
    part?.type === "text" && typeof part.text === "string";
  if (Array.isArray(content) && content.every(isText)) {
    return content.map(({ text }) => text).join("\n");
  }
  refuse(`${where}.content must be text. A packaged model takes no pictures or sound.`);
}

/** A request's own effort wins over the model's. So does its switch, unless the two agree. */
function withEffort(own: Variables, effort: string | null): Variables {
  if (!effort || own.reasoning_effort != null) return own;
  const thinks = effort !== "none";
  if (SWITCHES.some((name) => name in own && Boolean(own[name]) !== thinks)) return own;
  return { enable_thinking: thinks, ...own, reasoning_effort: effort };
}

/** Where a template fails on a value that stands for nothing, it may take its other spelling. */
function respelled(variables: Variables): Variables {
  const other: Variables = { tools: [], ...variables };
  if (other.reasoning_effort === "none") delete other.reasoning_effort;
  return other;
}

export class ChatTemplate {
  private compiled: Template | undefined;
  /** Some templates read a message only as a list of parts, and would drop a plain text. */
  private needsParts = false;

  constructor(
    private readonly settings: ChatSettings,
    private readonly tokenizer: Tokenizer,
  ) {
    this.needsParts = !this.shows("USER");
    this.needsParts &&= this.shows("USER");
  }

  /** The result has the tokenizer's placeholders. */
  render(request: ChatCompletionRequest): string {
    if (this.settings.templates.default === undefined) {
      const remedy = "Package an instruct model, or give --chat-template.";
      throw new EngineError("unsupported", `This model has no chat template. ${remedy}`);
    }
    const turns = this.withSystemShown(this.turnsOf(request.messages));
    const variables = this.variablesOf(request);
    const errors: unknown[] = [];
    for (const rewritten of [turns, alternating(turns)]) {
      for (const spelling of [variables, respelled(variables)]) {
        try {
          return this.renderTurns(rewritten, spelling);
        } catch (error) {
          errors.push(error);
        }
      }
    }
    refuse(`The model's chat template cannot render this conversation: ${messageOf(errors[0])}`);
  }

  /** Templates drop a system message that they do not expect, often without an error. */
  private withSystemShown(turns: Turn[]): Turn[] {
    const last = turns.findLastIndex(({ role }) => role === "system");
    if (last < 0) return turns;
    if (!this.shows("SYSTEM", "user")) return withSystemFolded(turns, false);
    if (turns.at(-1)!.role !== "user" && this.probe("SYSTEM", "user", "assistant") === "dropped") {
      return withSystemFolded(turns, false);
    }
    const isShown = last === 0 || this.shows("system", "user", "assistant", "SYSTEM", "user");
    return isShown ? turns : withSystemFolded(turns, true);
  }

  private renderTurns(turns: Turn[], variables: Variables): string {
    const messages = turns.map(({ content, reasoning_content: thoughts, ...rest }) => ({
      ...rest,
      content: this.needsParts ? [{ type: "text", text: content }] : content,
      // Templates know the thoughts by several names.
      ...(thoughts && { reasoning_content: thoughts, reasoning: thoughts, thinking: thoughts }),
    }));
    const usual = { add_generation_prompt: true, tools: null, documents: null };
    this.compiled ??= new Template(this.settings.templates.default!);
    return this.compiled.render({ ...this.settings.variables, ...usual, ...variables, messages });
  }

  /** What becomes of the turn whose role is in capitals, in a conversation of these roles. */
  private probe(...roles: string[]): "shown" | "dropped" | "refused" {
    const turns = roles.map((given) => {
      const role = given.toLowerCase();
      return { role, content: role === given ? "text" : PROBE };
    });
    for (const variables of [{}, respelled({})]) {
      try {
        return this.renderTurns(turns, variables).includes(PROBE) ? "shown" : "dropped";
      } catch {
        continue;
      }
    }
    return "refused";
  }

  private shows(...roles: string[]): boolean {
    return this.probe(...roles) === "shown";
  }

  private turnsOf(messages: ChatMessage[]): Turn[] {
    if (!Array.isArray(messages) || !messages.length) refuse("messages must list at least one.");
    const own = withoutEmptyLastAnswer(
      messages.map((message, index) => this.turnOf(message, `messages[${index}]`)),
    );
    const opening: Turn[] = [];
    while (own[0]?.role === "system") opening.push(own.shift()!);
    const { system, messages: examples } = this.settings;
    if (system && !opening.length) opening.push({ role: "system", content: system });
    return [...opening, ...examples.map((one) => this.turnOf(one, "An example")), ...own];
  }

  private turnOf(message: ChatMessage, where: string): Turn {
    checkFields(message, where, MESSAGE_FIELDS);
    const { role, content, name, reasoning_content: thoughts } = message;
    if (!ROLES.includes(role)) refuse(`${where}.role must be one of ${ROLES.join(", ")}.`);
    // The model wrote the markers in its own turns, and templates look for them there.
    const hidden = (text: ChatMessage["content"]) =>
      this.tokenizer.hide(textOf(text, where), role === "assistant");
    return {
      role: role === "developer" ? "system" : role,
      content: hidden(content),
      ...(name && { name: hidden(name) }),
      ...(thoughts && { reasoning_content: hidden(thoughts) }),
    };
  }

  private variablesOf(request: ChatCompletionRequest): Variables {
    checkFields(request.extra_body ?? {}, "extra_body", ["enable_thinking"]);
    const given = request.chat_template_kwargs ?? {};
    if (typeof given !== "object") refuse("chat_template_kwargs must be an object.");
    const thinks = request.extra_body?.enable_thinking;
    const own = { ...(thinks != null && { enable_thinking: thinks }), ...given };
    const hidden = JSON.parse(JSON.stringify(own), (_, value) =>
      typeof value === "string" ? this.tokenizer.hide(value) : value,
    );
    return withEffort(hidden, this.settings.reasoning_effort);
  }
}
