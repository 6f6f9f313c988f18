// Rewrites a conversation for templates that refuse or drop some of its turns, as the engine does
// in text/messages.py and text/alternation.py.
export interface Turn {
  role: string;
  content: string;
  name?: string;
  reasoning_content?: string;
}

const PARAGRAPH = "\n\n";
// Mistral's templates refuse an assistant's turn without text.
const ASSISTANT_BRIDGE = "OK.";

/** Moves system text into user turns. With `keepsFirst`, the opening ones stay, as one. */
export function withSystemFolded(turns: Turn[], keepsFirst: boolean): Turn[] {
  const folded: Turn[] = [];
  let [isOpening, followsSystem] = [keepsFirst, false];
  for (const turn of turns) {
    const isSystem = turn.role === "system";
    isOpening &&= isSystem;
    const role = isSystem && !isOpening ? "user" : turn.role;
    const last = folded.at(-1);
    const joins = last?.role === role && (isSystem || followsSystem);
    if (joins) last.content += PARAGRAPH + turn.content;
    else folded.push({ ...turn, role });
    followsSystem = isSystem;
  }
  return folded;
}

function withNeighboursMerged(turns: Turn[]): Turn[] {
  const merged: Turn[] = [];
  for (const turn of turns) {
    const last = merged.at(-1);
    if (last?.role !== turn.role) {
      merged.push({ ...turn });
      continue;
    }
    for (const field of ["content", "reasoning_content"] as const) {
      if (turn[field]) last[field] = [last[field], turn[field]].filter(Boolean).join(PARAGRAPH);
    }
  }
  return merged;
}

/** The same texts, starting with a user's turn and with users and answers in turn. */
export function alternating(turns: Turn[]): Turn[] {
  const ordered: Turn[] = [];
  let awaitsAnswer = false;
  for (const turn of withNeighboursMerged(turns)) {
    if (turn.role === "user") {
      if (awaitsAnswer) ordered.push({ role: "assistant", content: ASSISTANT_BRIDGE });
      awaitsAnswer = true;
    } else if (turn.role === "assistant") {
      if (!awaitsAnswer) ordered.push({ role: "user", content: "" });
      awaitsAnswer = false;
      turn.content ||= ASSISTANT_BRIDGE;
    }
    ordered.push(turn);
  }
  const hasUser = ordered.some(({ role }) => role === "user");
  return hasUser ? ordered : [...ordered, { role: "user", content: "" }];
}

/** Chat apps send the turn that the reply is to fill. The template opens that one itself. */
export function withoutEmptyLastAnswer(turns: Turn[]): Turn[] {
  const last = turns.at(-1)!;
  const isEmptyAnswer = last.role === "assistant" && !last.content && !last.reasoning_content;
  return isEmptyAnswer && turns.length > 1 ? turns.slice(0, -1) : turns;
}
