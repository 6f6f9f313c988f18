"""A chat template from a file of the user's, in place of the model's own."""

from dataclasses import replace
from pathlib import Path

from tokenmill.contracts.errors import ConfigError
from tokenmill.loaders.checkpoint import Checkpoint
from tokenmill.text.sandbox import SandboxedTemplate

_MOST_BYTES = 2**20


def read_template(path: Path) -> str:
    def refusal(problem: str) -> ConfigError:
        return ConfigError(f"chat_template {path} {problem}.")

    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise refusal(f"cannot be read: {error.strerror}") from None
    if len(content) > _MOST_BYTES:
        raise refusal(f"has more than {_MOST_BYTES} bytes")
    # Clients are shown the template, so no other kind of file may pass for one.
    if b"messages" not in content or b"{{" not in content:
        raise refusal("is not a Jinja template over `messages`. Ollama's templates are in Go")
    try:
        source = content.decode("utf-8-sig")
        SandboxedTemplate(source)
    except Exception as error:  # Jinja's compiler fails in many ways.
        raise refusal(f"is not a valid Jinja template: {error}") from None
    return source


def with_template(checkpoint: Checkpoint, source: str) -> Checkpoint:
    """It serves chats with tools too. A template that writes BOS gets no second one."""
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
