"""Everything in a Hugging Face model folder but the weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.loaders.files import read_json, read_text

_TOKEN_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token")
_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class Checkpoint:
    config: Mapping[str, Any]
    generation_config: Mapping[str, Any]
    tokenizer: Tokenizer
    named_tokens: Mapping[str, str]
    """The text of `bos_token`, `eos_token` and so on, as chat templates use them."""
    chat_templates: Mapping[str, str]
    """By name; most models have only "default"."""
    end_tokens: frozenset[int]


def read_checkpoint(folder: Path) -> Checkpoint:
    config = read_json(folder / "config.json")
    if config.get("quantization_config"):
        raise ModelLoadError(
            f"{folder} is already quantized, in a scheme that is not supported. "
            "Use the unquantized model with quantization q8 or q4."
        )
    generation_config = read_json(folder / "generation_config.json", optional=True)
    settings = read_json(folder / "special_tokens_map.json", optional=True)
    settings |= read_json(folder / "tokenizer_config.json", optional=True)
    try:
        named_tokens = {role: _text(settings[role]) for role in _TOKEN_ROLES if settings.get(role)}
        tokenizer = _read_tokenizer(folder / "tokenizer.json")
        _add_declared_tokens(tokenizer, settings, named_tokens)
        chat_templates = _read_chat_templates(folder, settings)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ModelLoadError(f"{folder}/tokenizer_config.json is malformed: {error!r}") from None

    # The files often disagree, and a model that meets any of these has ended its turn.
    end_tokens = _end_ids(config, "config.json")
    end_tokens |= _end_ids(generation_config, "generation_config.json")
    if (named_end := tokenizer.token_to_id(named_tokens.get("eos_token", ""))) is not None:
        end_tokens.add(named_end)
    return Checkpoint(
        config, generation_config, tokenizer, named_tokens, chat_templates, frozenset(end_tokens)
    )


def _text(token: str | Mapping[str, str]) -> str:
    return token if isinstance(token, str) else token["content"]


def _read_tokenizer(path: Path) -> Tokenizer:
    source = read_text(path)
    try:
        tokenizer: Tokenizer = Tokenizer.from_str(source)
    except Exception as error:  # The library raises nothing more specific.
        raise ModelLoadError(f"{path} is damaged ({error}). Download it again.") from None
    # Files saved after training often carry these, and would cut prompts without a word.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _add_declared_tokens(
    tokenizer: Tokenizer, settings: Mapping[str, Any], named_tokens: Mapping[str, str]
) -> None:
    """Fine-tunes often add tokens to tokenizer_config.json alone."""
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    declared = settings.get("added_tokens_decoder") or {}
    for token_id in sorted(declared, key=int):
        entry = declared[token_id]
        if entry["content"] not in known:
            options = {key: entry[key] for key in _TOKEN_OPTIONS if key in entry}
            tokenizer.add_tokens([AddedToken(entry["content"], **options)])
            known.add(entry["content"])
    extra = [_text(token) for token in settings.get("additional_special_tokens") or ()]
    special = dict.fromkeys([*named_tokens.values(), *extra])
    tokenizer.add_special_tokens([text for text in special if text not in known])


def _read_chat_templates(folder: Path, settings: Mapping[str, Any]) -> dict[str, str]:
    stored = settings.get("chat_template")
    stored = stored or read_json(folder / "chat_template.json", optional=True).get("chat_template")
    if isinstance(stored, str):
        templates = {"default": stored}
    else:
        templates = {entry["name"]: entry["template"] for entry in stored or ()}
    if (folder / "chat_template.jinja").exists():
        templates["default"] = read_text(folder / "chat_template.jinja")
    for path in sorted(folder.glob("additional_chat_templates/*.jinja")):
        templates[path.stem] = read_text(path)
    return templates


def _end_ids(config: Mapping[str, Any], file_name: str) -> set[int]:
    stored = config.get("eos_token_id")
    if stored is None:
        return set()
    ids = stored if isinstance(stored, list) else [stored]
    if not all(type(token) is int for token in ids):
        raise ModelLoadError(f"{file_name}: eos_token_id must be token ids, not {stored!r}")
    return set(ids)
