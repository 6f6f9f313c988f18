"""A tokenizer and its chat templates as GGUF metadata."""

import json
import logging
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.loaders.checkpoint import Vocabulary
from tokenmill.loaders.gguf import vocabulary as keys
from tokenmill.loaders.gguf.header import Metadata
from tokenmill.loaders.gguf.tokenizer_models import PREFIX, build_tokenizer
from tokenmill.loaders.tokenizers.building import SPACE, TokenKind
from tokenmill.loaders.tokenizers.pre_tokenizers import PRE_TOKENIZERS

logger = logging.getLogger(__name__)

_PROBE = (
    "Hello, World! I'LL say it's 1234567 or 3.14,\tthen   stop.\r\n\n  def getHTTPValue(a/b):/\n"
    "naïve cafe\u0301 Ελληνικά привет مرحبا नमस्ते 你好，世界。한국어 🙂 ½²  \n x=$5+<y> "
)
_UNMERGED_SCORE = -1e9


def write_vocabulary(vocabulary: Vocabulary, rows: int) -> dict[str, Any]:
    tokenizer = vocabulary.tokenizer
    source = tokenizer.to_str()
    own = _tokenizer_keys(tokenizer, json.loads(source)["model"], rows)
    own |= _role_keys(vocabulary, rows)
    metadata = {PREFIX + key: value for key, value in own.items()}
    rebuilt = build_tokenizer(Metadata(Path("The converted model"), metadata))
    if not _agree(tokenizer, rebuilt, [_PROBE]):
        logger.warning(
            "GGUF cannot describe this tokenizer exactly, so llama.cpp may cut some texts into "
            "other tokens. tokenmill reads the exact one, which is stored too."
        )
    added = [entry.content for entry in tokenizer.get_added_tokens_decoder().values()]
    probes = [_PROBE, *(f"a {text} b{text}c\n{text}\n" for text in added)]
    # SentencePiece's scores only stand in for the merges, so no probe can show that they agree.
    if own["model"] == "llama" or not _agree(tokenizer, rebuilt, probes):
        metadata[keys.WHOLE_KEY] = source

    for name, template in vocabulary.chat_templates.items():
        metadata[keys.TEMPLATE_KEY + ("" if name == "default" else f".{name}")] = template
    lists = {
        "tokenizer.chat_templates": [
            name for name in vocabulary.chat_templates if name != "default"
        ],
        keys.END_TOKENS_KEY: sorted(token for token in vocabulary.end_tokens if 0 <= token < rows),
        keys.END_STRINGS_KEY: list(vocabulary.end_strings),
        keys.CHAT_PREFIX_KEY: list(vocabulary.chat_prefix),
    }
    return metadata | {key: values for key, values in lists.items() if values}


def _agree(first: Tokenizer, second: Tokenizer, texts: list[str]) -> bool:
    def results(tokenizer: Tokenizer) -> list[tuple[list[int], str]]:
        encoded = (tokenizer.encode(text).ids for text in texts)
        return [(tokens, tokenizer.decode(tokens)) for tokens in encoded]

    return results(first) == results(second)


def _tokenizer_keys(tokenizer: Tokenizer, model: dict[str, Any], rows: int) -> dict[str, Any]:
    if model["type"] != "BPE":
        raise ModelLoadError(
            f"A {model['type']} tokenizer cannot be written as GGUF, only a BPE one."
        )
    merges = [merge.split(" ", 1) if isinstance(merge, str) else merge for merge in model["merges"]]
    has_bytes = bool(model.get("byte_fallback"))
    added = tokenizer.get_added_tokens_decoder()
    tokens, kinds = [], []
    for token in range(rows):
        text, kind = tokenizer.id_to_token(token), TokenKind.NORMAL
        if text is None:
            text, kind = f"[PAD{token}]", TokenKind.UNUSED
        elif has_bytes and text == model.get("unk_token"):
            kind = TokenKind.UNKNOWN
        elif token in added:
            kind = TokenKind.CONTROL if added[token].special else TokenKind.USER_DEFINED
        elif has_bytes and len(text) == len("<0x00>") and text.startswith("<0x"):
            kind = TokenKind.BYTE
        tokens.append(text)
        kinds.append(int(kind))

    listed: dict[str, Any] = {"tokens": tokens, "token_type": kinds}
    if not has_bytes:
        if not merges:
            raise ModelLoadError("A byte-level tokenizer without merges cannot be written as GGUF.")
        pre = _pre_tokenizer_name(tokenizer, bool(model.get("ignore_merges")))
        if _normalizes(tokenizer) != PRE_TOKENIZERS[pre].normalizes_nfc:
            listed["normalizer.nfc"] = _normalizes(tokenizer)
        return listed | {"model": "gpt2", "pre": pre, "merges": [" ".join(pair) for pair in merges]}
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    return listed | {
        "model": "llama",
        "scores": [-float(ranks[text]) if text in ranks else _UNMERGED_SCORE for text in tokens],
        "add_space_prefix": tokenizer.encode("a", add_special_tokens=False).tokens[0][0] == SPACE,
    }


def _normalizes(tokenizer: Tokenizer) -> bool:
    normalizer = tokenizer.normalizer
    return normalizer is not None and normalizer.normalize_str(_PROBE) != _PROBE


def _pre_tokenizer_name(tokenizer: Tokenizer, ignore_merges: bool) -> str:
    """The `tokenizer.ggml.pre` that is most like the tokenizer's own pre-tokenizer."""
    cutter, normalizes_nfc = tokenizer.pre_tokenizer, _normalizes(tokenizer)
    words = [word for word, _ in cutter.pre_tokenize_str(_PROBE)] if cutter else []

    def likeness(name: str) -> tuple[bool, ...]:
        spec = PRE_TOKENIZERS[name]
        return (
            words == [word for word, _ in spec.pre_tokenizer().pre_tokenize_str(_PROBE)],
            spec.ignore_merges == ignore_merges,
            spec.normalizes_nfc == normalizes_nfc,
        )

    return max(PRE_TOKENIZERS, key=likeness)


def _role_keys(vocabulary: Vocabulary, rows: int) -> dict[str, Any]:
    tokenizer, named = vocabulary.tokenizer, vocabulary.named_tokens
    ids = {
        key: tokenizer.token_to_id(named[role])
        for role, key in keys.ROLE_KEYS.items()
        if role in named
    }
    plain, framed = (tokenizer.encode("a", add_special_tokens=adds).ids for adds in (False, True))
    adds_bos, adds_eos = framed[:1] != plain[:1], framed[-1:] != plain[-1:]
    if adds_bos:
        ids["bos_token_id"] = framed[0]
    if adds_eos:
        ids["eos_token_id"] = framed[-1]
    other_ends = sorted(vocabulary.end_tokens - {ids.get("eos_token_id")})
    free_keys = [key for key in keys.END_KEYS if ids.get(key) is None]
    ids |= zip(free_keys, other_ends, strict=False)
    known = {key: token for key, token in ids.items() if token is not None and 0 <= token < rows}
    return known | {"add_bos_token": adds_bos, "add_eos_token": adds_eos}
