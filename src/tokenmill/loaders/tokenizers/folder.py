"""The tokenizer and the chat templates in a model's folder."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from tokenmill.loaders.checkpoint import Vocabulary
from tokenmill.loaders.files import damaged, read_json, read_text
from tokenmill.loaders.tokenizers.building import frame_texts
from tokenmill.loaders.tokenizers.sentence_piece_file import read_sentence_piece

_TOKEN_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token")
_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_WHOLE_FILE, _PIECES_FILE, _ADDED_FILE = "tokenizer.json", "tokenizer.model", "added_tokens.json"


def tokenizer_names(names: Collection[str]) -> list[str]:
    """Which of a model's files hold its tokenizer."""
    if _WHOLE_FILE in names or _PIECES_FILE not in names:
        return [_WHOLE_FILE]
    return [name for name in (_PIECES_FILE, _ADDED_FILE) if name in names]


def read_vocabulary(folder: Path) -> Vocabulary:
    settings = read_json(folder / "special_tokens_map.json", optional=True)
    settings |= read_json(folder / "tokenizer_config.json", optional=True)
    try:
        named_tokens = {role: _text(settings[role]) for role in _TOKEN_ROLES if settings.get(role)}
        if tokenizer_names([path.name for path in folder.iterdir()]) == [_WHOLE_FILE]:
            tokenizer = parse_tokenizer(read_text(folder / _WHOLE_FILE), folder / _WHOLE_FILE)
            _add_declared_tokens(tokenizer, settings, named_tokens)
        else:
            named_tokens = {"bos_token": "<s>", "eos_token": "</s>"} | named_tokens
            tokenizer = _from_pieces(folder, settings, named_tokens)
        chat_templates = _read_chat_templates(folder, settings)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise damaged(folder / "tokenizer_config.json", f"it is malformed: {error!r}") from None
    end = tokenizer.token_to_id(named_tokens.get("eos_token", ""))
    return Vocabulary(
        tokenizer, named_tokens, chat_templates, frozenset(() if end is None else [end])
    )


def _text(token: str | Mapping[str, str]) -> str:
    return token if isinstance(token, str) else token["content"]


def _from_pieces(folder: Path, settings: Mapping[str, Any], named: Mapping[str, str]) -> Tokenizer:
    tokenizer = read_sentence_piece(folder / _PIECES_FILE)
    declared = {
        str(token): {"content": text, "normalized": False}
        for text, token in read_json(folder / _ADDED_FILE, optional=True).items()
    }
    declared |= settings.get("added_tokens_decoder") or {}
    _add_declared_tokens(tokenizer, {**settings, "added_tokens_decoder": declared}, named)
    first, last = (
        tokenizer.token_to_id(named[role]) if settings.get(f"add_{role}", default) else None
        for role, default in (("bos_token", True), ("eos_token", False))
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
    if not all(isinstance(source, str) for source in templates.values()):
        raise TypeError("a chat template is not text")
    return templates
