"""Rewrites a conversation for chat templates that insist on the order of its roles."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from tokenmill.contracts.errors import BadRequestError
from tokenmill.text.messages import PARAGRAPH, Message, Turn

# Mistral's templates refuse an assistant's turn without text. docs/http-api.md quotes this wording.
_ASSISTANT_BRIDGE = "OK."
_SIGN = "tokenmill-sign"
_TEXT_FIELDS = ("content", "reasoning_content", "reasoning")


def without_empty_last_answer(messages: list[Message]) -> list[Message]:
    """Chat apps send the turn that the reply is to fill. The template opens that one itself."""
    if len(messages) < 2 or (last := messages[-1]).role != "assistant":
        return messages
    return messages if any(last.content) or last.calls or last.reasoning else messages[:-1]


def render_accepted(turns: list[Turn], render: Callable[[list[Turn]], str]) -> str:
    """Render the turns as they are, or else the first rewriting that the template accepts."""
    opening = next((turn for turn in turns if turn["role"] != "system"), {})
    if "tool_calls" in opening:  # Llama 3's template would take it for the user's, and drop it.
        turns = alternating(turns)
    if (placed := _without_stray_results(turns)) != turns and _drops_stray_results(render):
        turns = placed
    try:
        return render(turns)
    except BadRequestError:
        for rewrite in (alternating, _with_empty_reasoning):
            if (rewritten := rewrite(turns)) != turns:
                with suppress(BadRequestError):
                    return render(rewritten)
        raise


def _drops_stray_results(render: Callable[[list[Turn]], str]) -> bool:
    """Gemma 4's template shows a result only under its call, and raises no error without one."""
    result = {"role": "tool", "name": "probe", "tool_call_id": "call00000", "content": _SIGN}
    try:
        return _SIGN not in render([{"role": "user", "content": "text"}, result])
    except BadRequestError:
        return False


def _with_empty_reasoning(turns: Sequence[Turn]) -> list[Turn]:
    """K2's template wants the field in every assistant's turn, and most clients drop it."""
    empty = {"reasoning_content": ""}
    return [empty | turn if turn["role"] == "assistant" else turn for turn in turns]


def alternating(turns: Sequence[Turn]) -> list[Turn]:
    """The same texts, starting with a user's turn and with users and answers in turn.

    Calls and their results stand between a user's turn and its answer. Neighbours of one role are
    merged, and elsewhere a turn is put in.
    """
    ordered: list[Turn] = []
    awaits_answer = False
    for turn in _merged(_without_stray_results(turns)):
        if turn["role"] == "user":
            if awaits_answer:
                ordered.append({"role": "assistant", "content": _ASSISTANT_BRIDGE})
            awaits_answer = True
        elif turn["role"] == "assistant":
            if not awaits_answer:
                ordered.append({"role": "user", "content": ""})
            awaits_answer = "tool_calls" in turn
            if not awaits_answer and not turn["content"]:
                turn = turn | {"content": _ASSISTANT_BRIDGE}
        ordered.append(turn)
    if not any(turn["role"] == "user" for turn in ordered):
        ordered.append({"role": "user", "content": ""})
    return ordered


def _without_stray_results(turns: Sequence[Turn]) -> list[Turn]:
    """A result whose call a client has trimmed from the history becomes a user's turn."""
    kept: list[Turn] = []
    for turn in turns:
        follows_call = bool(kept) and (kept[-1]["role"] == "tool" or "tool_calls" in kept[-1])
        is_stray = turn["role"] == "tool" and not follows_call
        kept.append({"role": "user", "content": turn["content"]} if is_stray else turn)
    return kept


def _merged(turns: Sequence[Turn]) -> list[Turn]:
    runs: list[list[Turn]] = []
    for turn in turns:
        if runs and _can_merge(runs[-1][-1], turn):
            runs[-1].append(turn)
        else:
            runs.append([turn])
    return [run[0] | _joined_texts(run) for run in runs]


def _can_merge(first: Turn, second: Turn) -> bool:
    """Some templates drop the text of a turn with calls, so such a turn stays by itself."""
    has_calls = "tool_calls" in first or "tool_calls" in second
    return first["role"] == second["role"] != "tool" and not has_calls


def _joined_texts(run: Sequence[Turn]) -> dict[str, str]:
    texts = {name: [turn[name] for turn in run if turn.get(name)] for name in _TEXT_FIELDS}
    return {name: PARAGRAPH.join(own) for name, own in texts.items() if own}
