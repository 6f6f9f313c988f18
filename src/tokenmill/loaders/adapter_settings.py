"""The chat template, end tokens and generation settings that are saved with an adapter."""

from dataclasses import replace
from pathlib import Path

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.loaders.checkpoint import Checkpoint
from tokenmill.loaders.files import read_json, token_ids
from tokenmill.loaders.tokenizers.folder import read_chat_settings


def with_adapter_settings(base: Checkpoint, folder: Path) -> Checkpoint:
    """The tokenizer stays the base's, since an adapter cannot add rows to the embedding."""
    vocabulary, tokenizer = base.vocabulary, base.vocabulary.tokenizer
    named, templates = read_chat_settings(folder)
    end_tokens = vocabulary.end_tokens
    if (end := named.get("eos_token")) is not None:
        if (token := tokenizer.token_to_id(end)) is None:
            raise ModelLoadError(
                f"{folder}: the adapter's eos_token {end!r} is not a token of the base model. "
                "Check that the adapter is for this model, or merge it with PEFT."
            )
        end_tokens |= {token}
    if (path := folder / "generation_config.json").exists():
        base = replace(base, generation_config=read_json(path), generation_origin=str(path))
        end_tokens |= token_ids(base.generation_config, "eos_token_id", path)
    if templates:  # Such a template writes its own first tokens.
        vocabulary = replace(vocabulary, chat_templates=templates, chat_prefix=())
    named_tokens = {**vocabulary.named_tokens, **named}
    return replace(
        base, vocabulary=replace(vocabulary, named_tokens=named_tokens, end_tokens=end_tokens)
    )
