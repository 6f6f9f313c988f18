"""How reasoning models set their thoughts apart."""

from collections.abc import Iterable

from tokenizers import Tokenizer

from tokenmill.contracts.reply_form import Thinking

THINK_OPEN = "<think>"
THINK_CLOSE = "</think>"
AFTER_THINKING = "\n\n"


def thinking_after(prompt: str) -> Thinking:
    """Templates start the thoughts for a model that must think, and end them to switch it off."""
    ending = prompt.rstrip()
    if ending.endswith(THINK_OPEN):
        return "open"
    return "off" if ending.endswith(THINK_CLOSE) else "optional"


def knows_thinking(tokenizer: Tokenizer, templates: Iterable[str]) -> bool:
    has_token = tokenizer.token_to_id(THINK_CLOSE) is not None
    return has_token or any(THINK_CLOSE in source for source in templates)
