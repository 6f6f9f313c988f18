"""The tokenizer and the chat templates in a model's folder."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.loaders.checkpoint import Vocabulary
from tokenmill.loaders.files import damaged, read_json, read_text, require_flags
from tokenmill.loaders.tokenizers.building import ADD_WHOLE_FILE, TokenKind, TokenList, frame_texts
from tokenmill.loaders.tokenizers.older_files import (
    BYTE_PAIR_CLASSES,
    ClassDefaults,
    class_of,
    find_reader,
)

_TOKEN_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "pad", "sep", "cls", "mask"))
_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_UNIGRAM_FILES = ("spiece.model", "source.spm", "sentencepiece.bpe.model")
_BERT_OPTIONS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_FLAGS = (*_BERT_OPTIONS, "add_bos_token", "add_eos_token", "add_prefix_space")
_WHOLE_FILE, _ADDED_FILE = "tokenizer.json", "added_tokens.json"
_SETTINGS_FILE = "tokenizer_config.json"


def tokenizer_names(names: Collection[str]) -> list[str]:
    """Which of a model's files hold its tokenizer."""
    if _WHOLE_FILE in names:
        return [_WHOLE_FILE]
    if (older := find_reader(names)) is None:
        return [name for name in _UNIGRAM_FILES if name in names] or [_WHOLE_FILE]
    return [name for name in (*older[0], _ADDED_FILE) if name in names]


def read_chat_settings(folder: Path) -> tuple[dict[str, str], dict[str, str]]:
    """The named tokens and the chat templates, for a folder that may have no tokenizer."""
    settings = _read_settings(folder)
    try:
        return _named_tokens(settings), _read_chat_templates(folder, settings)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise damaged(folder / _SETTINGS_FILE, f"it is malformed: {error!r}") from None


def read_vocabulary(folder: Path) -> Vocabulary:
    settings, settings_path = _read_settings(folder), folder / _SETTINGS_FILE
    names = [path.name for path in folder.iterdir()]
    unigrams = [name for name in _UNIGRAM_FILES if name in names]
    if unigrams and _WHOLE_FILE not in names:
        raise ModelLoadError(f"{folder / unigrams[0]} cannot be read here. {ADD_WHOLE_FILE}")
    try:
        named = _named_tokens(settings)
        if _WHOLE_FILE in names or (older := find_reader(names)) is None:
            tokenizer = parse_tokenizer(read_text(folder / _WHOLE_FILE), folder / _WHOLE_FILE)
            defaults = ClassDefaults()
            _apply_text_settings(tokenizer, settings)
            _add_declared_tokens(tokenizer, settings, named)
        else:
            family = read_json(folder / "config.json", optional=True).get("model_type")
            settings.setdefault("tokenizer_class", family)
            listed, defaults = older[1](folder, settings)
            named = {**defaults.named_tokens, **named}
            tokenizer = _from_list(folder, listed, defaults, settings, named)
        templates = _read_chat_templates(folder, settings)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise damaged(settings_path, f"it is malformed: {error!r}") from None
    if not templates and defaults.chat_template is not None:
        templates["default"] = defaults.chat_template
    ends = map(tokenizer.token_to_id, (named.get("eos_token", ""), *defaults.end_tokens))
    return Vocabulary(
        tokenizer,
        named,
        templates,
        frozenset(end for end in ends if end is not None),
        defaults.end_strings,
    )


def _read_settings(folder: Path) -> dict[str, Any]:
    settings = read_json(folder / "special_tokens_map.json", optional=True)
    settings |= read_json(folder / _SETTINGS_FILE, optional=True)
    require_flags(settings, _FLAGS, folder / _SETTINGS_FILE)
    return settings


def _named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    return {role: _text(settings[role]) for role in _TOKEN_ROLES if settings.get(role)}


def _text(token: str | Mapping[str, str]) -> str:
    return token if isinstance(token, str) else token["content"]


def _from_list(
    folder: Path,
    listed: TokenList,
    defaults: ClassDefaults,
    settings: Mapping[str, Any],
    named: Mapping[str, str],
) -> Tokenizer:
    added = read_json(folder / _ADDED_FILE, optional=True)
    declared: dict[int, Any] = {
        token: {"content": text, "normalized": False} for text, token in added.items()
    }
    declared |= {
        int(token): entry for token, entry in (settings.get("added_tokens_decoder") or {}).items()
    }
    # A declared token may leave a gap, or take the place of an unused piece.
    for token, entry in declared.items():
        if listed.tokens[token : token + 1] != [entry["content"]]:
            listed.place(token, entry["content"], TokenKind.DECLARED)
    tokenizer = listed.build()
    _add_declared_tokens(tokenizer, {**settings, "added_tokens_decoder": declared}, named)
    if defaults.opening:
        frame_texts(tokenizer, list(map(tokenizer.token_to_id, defaults.opening)), [])
    elif tokenizer.post_processor is None:
        first, last = (
            [tokenizer.token_to_id(named[role])] if settings.get(f"add_{role}", default) else []
            for role, default in (("bos_token", defaults.adds_bos), ("eos_token", False))
        )
        frame_texts(tokenizer, first, last)
    return tokenizer


def parse_tokenizer(source: str, path: Path) -> Tokenizer:
    try:
        tokenizer: Tokenizer = Tokenizer.from_str(source)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # The library raises plain exceptions, and its panics are none.
        raise damaged(path, str(error)) from None
    # Files saved after training often carry these, and would cut prompts without a word.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _apply_text_settings(tokenizer: Tokenizer, settings: Mapping[str, Any]) -> None:
    """Where the files disagree, transformers' classes for BERT and GPT-2 follow the settings."""
    if isinstance(normalizer := tokenizer.normalizer, normalizers.BertNormalizer):
        for key, option in _BERT_OPTIONS.items():
            if isinstance(settings.get(key), bool):
                setattr(normalizer, option, settings[key])
    is_plain = (
        isinstance(tokenizer.pre_tokenizer, pre_tokenizers.ByteLevel)
        and class_of(settings) in BYTE_PAIR_CLASSES
    )
    if is_plain and isinstance(adds_space := settings.get("add_prefix_space"), bool):
        tokenizer.pre_tokenizer.add_prefix_space = adds_space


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
    # A processor's template knows of images, where its tokenizer's may not.
    stored = read_json(folder / "chat_template.json", optional=True).get("chat_template")
    stored = stored or settings.get("chat_template") or ()
    if isinstance(stored, str):
        templates = {"default": stored}
    else:
        templates = {entry["name"]: entry["template"] for entry in stored}
    if os.path.lexists(path := folder / "chat_template.jinja"):
        templates["default"] = _read_template(path)
    for path in sorted(folder.glob("additional_chat_templates/*.jinja")):
        templates[path.stem] = _read_template(path)
    if not all(isinstance(source, str) for source in templates.values()):
        raise TypeError("a chat template is not text")
    return templates


def _read_template(path: Path) -> str:
    if not (source := read_text(path)).strip():
        raise damaged(path, "it is empty")
    return source
