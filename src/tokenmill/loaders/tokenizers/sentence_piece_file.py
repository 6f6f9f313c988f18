"""Reads tokenizer.model, a protocol buffer of which few fields matter."""

import struct
from functools import partial
from pathlib import Path
from typing import Any

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.loaders.files import damaged, require_real_file
from tokenmill.loaders.tokenizers.building import (
    ADD_WHOLE_FILE,
    TokenKind,
    TokenList,
    sentence_piece,
)

_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _KIND = 1, 2, 3
_MODEL_TYPE, _BPE = 3, 2
_CHARACTER_MAP, _ADDS_SPACE, _TRIMS_SPACES = 2, 3, 4
_FIXED_SIZES = {1: 8, 5: 4}


def read_sentence_piece(path: Path) -> TokenList:
    require_real_file(path)
    try:
        fields = _fields(path.read_bytes())
        pieces = [dict(_fields(value)) for number, value in fields if number == _PIECE]
        trainer, normalizer = (dict(_fields(dict(fields)[key])) for key in (_TRAINER, _NORMALIZER))
        tokens = [piece[_TEXT].decode() for piece in pieces]
        scores = [struct.unpack("<f", piece.get(_SCORE, bytes(4)))[0] for piece in pieces]
        kinds = [piece.get(_KIND, TokenKind.NORMAL) for piece in pieces]
    except (AttributeError, LookupError, TypeError, ValueError, struct.error) as error:
        raise damaged(path, f"it is no SentencePiece model: {error!r}") from None
    changes_text = normalizer.get(_CHARACTER_MAP) or normalizer.get(_TRIMS_SPACES, True)
    if trainer.get(_MODEL_TYPE) != _BPE or changes_text:
        raise ModelLoadError(f"{path} is not a plain BPE model. {ADD_WHOLE_FILE}")
    adds_space = bool(normalizer.get(_ADDS_SPACE, True))
    return TokenList(tokens, kinds, partial(sentence_piece, scores=scores, adds_space=adds_space))


def _fields(data: bytes) -> list[tuple[int, Any]]:
    """Each field's number, with its integer or its bytes."""
    fields: list[tuple[int, Any]] = []
    position = 0

    def integer() -> int:
        nonlocal position
        value = 0
        for shift in range(0, 70, 7):
            byte = data[position]
            position += 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("a number does not end")

    while position < len(data):
        number, wire_type = divmod(integer(), 8)
        if wire_type == 0:
            fields.append((number, integer()))
            continue
        size = integer() if wire_type == 2 else _FIXED_SIZES[wire_type]
        if position + size > len(data):
            raise ValueError("a field runs past the end")
        fields.append((number, data[position : position + size]))
        position += size
    return fields
