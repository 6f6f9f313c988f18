"""A chat template of the user's, in place of the model's own."""

import os
import re
from dataclasses import replace

from tokenmill.contracts.errors import ConfigError
from tokenmill.loaders.checkpoint import Checkpoint
from tokenmill.system.files import read_start
from tokenmill.text.sandbox import SandboxedTemplate

_MOST_BYTES = 2**20
_MESSAGES_IN_EXPRESSION = re.compile(r"\{\{[^{}]*\bmessages\b")


def is_template_text(given: str | os.PathLike[str]) -> bool:
    """Whether the option holds the template itself, and no path."""
    return isinstance(given, str) and "{{" in given


def is_jinja_template(source: str) -> bool:
    """Whether it is Jinja over a chat. Go's templates have no `{%`, and spell `.Messages`."""
    is_jinja = "{%" in source or _MESSAGES_IN_EXPRESSION.search(source) is not None
    return is_jinja and "{{" in source and "messages" in source


def read_template(given: str | os.PathLike[str]) -> str:
    """The checked text of the option `chat_template`."""
    is_text = is_template_text(given)

    def refusal(problem: str) -> ConfigError:
        return ConfigError(f"chat_template{'' if is_text else f' {given}'} {problem}.")

    try:
        if is_text:
            content = str(given).encode(errors="replace")
        else:
            content = read_start(os.path.expanduser(given), _MOST_BYTES + 1)
    except OSError as error:
        raise refusal(f"cannot be read: {error.strerror}") from None
    if len(content) > _MOST_BYTES:
        raise refusal(f"has more than {_MOST_BYTES} bytes")
    # Clients are shown the template, so no other kind of file may pass for one.
    if not is_jinja_template(content.decode(errors="replace")):
        raise refusal("is not a Jinja template over `messages`. Ollama's templates are in Go")
    try:
        source = content.decode("utf-8-sig")
        SandboxedTemplate(source)
    except Exception as error:  # Jinja's compiler fails in many ways.
        raise refusal(f"is not a valid Jinja template: {error}") from None
    return source


def with_template(checkpoint: Checkpoint, source: str) -> Checkpoint:
    """The template also replaces that for tools. If it writes BOS, no second BOS is added."""
    vocabulary = checkpoint.vocabulary
    kept = {name: own for name, own in vocabulary.chat_templates.items() if name != "tool_use"}
    prefix, bos = vocabulary.chat_prefix, vocabulary.named_tokens.get("bos_token")
    starts_with_bos = bos and prefix[:1] == (vocabulary.tokenizer.token_to_id(bos),)
    if bos and starts_with_bos and ("bos_token" in source or bos in source):
        prefix = prefix[1:]
    templates = kept | {"default": source}
    return replace(
        checkpoint, vocabulary=replace(vocabulary, chat_templates=templates, chat_prefix=prefix)
    )
