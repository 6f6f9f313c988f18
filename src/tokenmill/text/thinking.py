"""How reasoning models set their thoughts apart."""

import re
from collections.abc import Iterable

from tokenizers import Tokenizer

from tokenmill.contracts.reply_form import CallFormat, ReasoningFormat, Thinking
from tokenmill.text.marker_patterns import marker_of

_USUAL_CLOSES = ("</think>", "[/THINK]", "◁/think▷")
_CLOSE = re.compile(r"[<\[◁]/([\w|]+[:|])?think(ing)?(:\w+)?[>\]▷]", re.IGNORECASE)
_THOUGHT_FIELD = re.compile(r"reasoning_content|enable_thinking|message\.thinking")


def thinking_after(prompt: str, format: ReasoningFormat) -> Thinking:
    """Whether the reply to a rendered prompt starts with reasoning.

    A template opens the thoughts for a model that must reason, and closes them to switch it off.
    """
    ending = prompt.rstrip()
    if ending.endswith(format.close) and not format.is_message:
        return "off"
    return "open" if ending.endswith(format.open) else "optional"


def unclosed_thoughts(content: str, format: ReasoningFormat) -> str | None:
    """What follows the opening delimiter, in a message that ends within its thoughts."""
    before, found, thoughts = content.partition(format.open)
    is_unclosed = found and not before.strip() and marker_of(format.close) not in thoughts
    return thoughts if is_unclosed else None


def within_thoughts(prompt: str, format: ReasoningFormat) -> str:
    """The prompt up to an opening delimiter, whether it left thoughts open, closed or optional."""
    ending = prompt.rstrip()
    if thinking_after(prompt, format) == "off":
        ending = ending.removesuffix(format.close)
        prompt, ending = ending, ending.rstrip()
    return ending if ending.endswith(format.open) else prompt + format.open


def starts_within_thoughts(calls: CallFormat, format: ReasoningFormat) -> list[str]:
    """The starts of calls that a model may write without having closed its thoughts."""
    close = marker_of(format.close)
    return [start for start in calls.starts_after_text if marker_of(start) != close]


def named_reasoning(tokenizer: Tokenizer, templates: Iterable[str]) -> ReasoningFormat | None:
    """The delimiters that a template's source or the vocabulary spells."""
    closes = [match[0] for source in templates if (match := _CLOSE.search(source))]
    closes += [close for close in _USUAL_CLOSES if tokenizer.token_to_id(close) is not None]
    return ReasoningFormat(closes[0].replace("/", ""), closes[0]) if closes else None


def mentions_thinking(template: str) -> bool:
    return bool(_CLOSE.search(template) or _THOUGHT_FIELD.search(template))


def knows_thinking(tokenizer: Tokenizer, templates: Iterable[str]) -> bool:
    """A guess that renders nothing, and so costs a model's start-up no time."""
    return named_reasoning(tokenizer, ()) is not None or any(map(mentions_thinking, templates))
