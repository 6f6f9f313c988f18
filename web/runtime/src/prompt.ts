// Renders a conversation with the model's own template.
import { Template } from "@huggingface/jinja";
import { EngineError, messageOf } from "./errors.ts";
import type { ChatSettings } from "./manifest.ts";
import type { Tokenizer } from "./tokenizer.ts";
import type { ChatCompletionRequest, ChatMessage } from "./types.ts";
import { checkFields, refuse } from "./validation.ts";

const ROLES = ["system", "developer", "user", "assistant"];
const MESSAGE_FIELDS = ["role", "content", "name", "reasoning_content"];
const PROBE = "A text that no template writes";

interface Turn {
  role: string;
  content: string;
  reasoning_content?: string;
}

function textOf(content: ChatMessage["content"], where: string): string {
  if (content == null || typeof content === "string") return content ?? "";
  const isText = (part: { type: string; text: unknown }) =>
    part?.type === "text" && typeof part.text === "string";
  if (Array.isArray(content) && content.every(isText)) {
    return content.map(({ text }) => text).join("\n");
  }
  refuse(`${where}.content must be text. A packaged model takes no pictures or sound.`);
}

/** Puts the text of each system message before that of the next user's turn. */
function withSystemFolded(turns: Turn[]): Turn[] {
  const folded: Turn[] = [];
  let waiting: string[] = [];
  for (const turn of turns) {
    if (turn.role === "assistant") folded.push(turn);
    else waiting.push(turn.content);
    if (turn.role !== "user") continue;
    folded.push({ ...turn, content: waiting.join("\n\n") });
    waiting = [];
  }
  return waiting.length ? [...folded, { role: "user", content: waiting.join("\n\n") }] : folded;
}

export class ChatTemplate {
  private compiled: Template | undefined;
  /** Some templates read a message only as a list of parts, and would drop a plain text. */
  private needsParts = false;
  private readonly takesSystem: boolean;

  constructor(
    private readonly settings: ChatSettings,
    private readonly tokenizer: Tokenizer,
  ) {
    const question = { role: "user", content: "Hello" };
    this.needsParts = !this.showsProbe([{ ...question, content: PROBE }]);
    this.needsParts &&= this.showsProbe([{ ...question, content: PROBE }]);
    this.takesSystem = this.showsProbe([{ role: "system", content: PROBE }, question]);
  }

  /** The result has the tokenizer's placeholders. */
  render(request: ChatCompletionRequest): string {
    if (this.settings.templates.default === undefined) {
      const remedy = "Package an instruct model, or give --chat-template.";
      throw new EngineError("unsupported", `This model has no chat template. ${remedy}`);
    }
    const [turns, variables] = [this.turnsOf(request.messages), this.variablesOf(request)];
    try {
      return this.renderTurns(this.takesSystem ? turns : withSystemFolded(turns), variables);
    } catch (error) {
      refuse(`The model's chat template cannot render this conversation: ${messageOf(error)}`);
    }
  }

  private renderTurns(turns: Turn[], variables: Record<string, unknown>): string {
    const inParts = (turn: Turn) => ({ ...turn, content: [{ type: "text", text: turn.content }] });
    const messages = this.needsParts ? turns.map(inParts) : turns;
    this.compiled ??= new Template(this.settings.templates.default!);
    return this.compiled.render({ ...variables, messages });
  }

  private showsProbe(turns: Turn[]): boolean {
    try {
      return this.renderTurns(turns, this.variablesOf({})).includes(PROBE);
    } catch {
      return false;
    }
  }

  private turnsOf(messages: ChatMessage[]): Turn[] {
    if (!Array.isArray(messages) || !messages.length) refuse("messages must list at least one.");
    const own = messages.map((message, index) => this.turnOf(message, `messages[${index}]`));
    const opening: Turn[] = [];
    while (own[0]?.role === "system") opening.push(own.shift()!);
    const { system, messages: examples } = this.settings;
    if (system && !opening.length) opening.push({ role: "system", content: system });
    return [...opening, ...examples.map((one) => this.turnOf(one, "An example")), ...own];
  }

  private turnOf(message: ChatMessage, where: string): Turn {
    checkFields(message, where, MESSAGE_FIELDS);
    const { role, content, reasoning_content: thoughts } = message;
    if (!ROLES.includes(role)) refuse(`${where}.role must be one of ${ROLES.join(", ")}.`);
    // The model wrote the markers in its own turns, and templates look for them there.
    const hidden = (text: ChatMessage["content"]) =>
      this.tokenizer.hide(textOf(text, where), role === "assistant");
    return {
      role: role === "developer" ? "system" : role,
      content: hidden(content),
      ...(thoughts && { reasoning_content: hidden(thoughts) }),
    };
  }

  private variablesOf(request: Partial<ChatCompletionRequest>): Record<string, unknown> {
    checkFields(request.extra_body ?? {}, "extra_body", ["enable_thinking"]);
    const effort = this.settings.reasoning_effort;
    return {
      ...this.settings.variables,
      add_generation_prompt: true,
      tools: null,
      documents: null,
      ...(effort && { enable_thinking: effort !== "none", reasoning_effort: effort }),
      ...request.extra_body,
      ...request.chat_template_kwargs,
    };
  }
}
