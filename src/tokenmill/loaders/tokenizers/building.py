"""Builds tokenizers from lists of tokens."""

from collections.abc import Mapping, Sequence
from enum import IntEnum

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors

from tokenmill.loaders.tokenizers.splitting import Splitting

SPACE = "▁"


class TokenKind(IntEnum):
    """SentencePiece's numbers, which GGUF uses too."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def byte_level(
    tokens: Sequence[str], kinds: Sequence[int], merges: Sequence[str], splitting: Splitting
) -> Tokenizer:
    """Each merge is its two halves with a space between."""
    pairs = [(merge[:cut], merge[cut + 1 :]) for merge in merges if (cut := merge.index(" ", 1))]
    model = _checked_model(_ids(tokens, kinds), pairs, ignore_merges=splitting.prefers_whole_words)
    tokenizer = Tokenizer(model)
    if splitting.composes:
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = splitting.pre_tokenizer()
    tokenizer.decoder = decoders.ByteLevel()
    _add_whole_tokens(tokenizer, tokens, kinds)
    return tokenizer


def sentence_piece(
    tokens: Sequence[str], kinds: Sequence[int], scores: Sequence[float], adds_space: bool
) -> Tokenizer:
    """SentencePiece's BPE, which always makes the piece with the best score next."""
    ids = _ids(tokens, kinds)
    pieces = {text: token for text, token in ids.items() if kinds[token] == TokenKind.NORMAL}
    merges = []
    for piece in sorted(pieces, key=lambda piece: -scores[pieces[piece]]):
        halves = ((piece[:cut], piece[cut:]) for cut in range(1, len(piece)))
        merges += sorted(
            (pair for pair in halves if pair[0] in pieces and pair[1] in pieces),
            key=lambda pair: pieces[pair[0]],
        )
    unknown = next(
        (t for t, kind in zip(tokens, kinds, strict=True) if kind == TokenKind.UNKNOWN), None
    )
    model = _checked_model(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    tokenizer = Tokenizer(model)
    reading: list[normalizers.Normalizer] = [normalizers.Replace(" ", SPACE)]
    writing = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if adds_space:
        reading.insert(0, normalizers.Prepend(SPACE))
        writing.append(decoders.Strip(" ", 1, 0))
    tokenizer.normalizer = normalizers.Sequence(reading)
    tokenizer.decoder = decoders.Sequence(writing)
    _add_whole_tokens(tokenizer, tokens, kinds)
    return tokenizer


def frame_texts(tokenizer: Tokenizer, first: int | None, last: int | None) -> None:
    """Have these tokens put around every plain text."""
    framing = {
        name: {"id": name, "ids": [token], "tokens": [tokenizer.id_to_token(token)]}
        for name, token in (("first", first), ("last", last))
        if token is not None
    }
    single = [name for name in ("first", "$A", "last") if name in framing or name == "$A"]
    tokenizer.post_processor = processors.TemplateProcessing(
        single=single, special_tokens=list(framing.values())
    )


def _ids(tokens: Sequence[str], kinds: Sequence[int]) -> dict[str, int]:
    """Rows that only pad the vocabulary get no token. Of two equal ones, the first is encoded."""
    count = len(tokens)
    while count and kinds[count - 1] == TokenKind.UNUSED:
        count -= 1
    ids: dict[str, int] = {}
    for token, text in enumerate(tokens[:count]):
        ids[text if text not in ids else f"{text}[DUPLICATE{token}]"] = token
    return ids


def _checked_model(
    ids: Mapping[str, int], merges: list[tuple[str, str]], **options: object
) -> models.BPE:
    for left, right in merges:
        if left not in ids or right not in ids or left + right not in ids:
            raise ValueError(f"the merge of {left!r} and {right!r} is not in the vocabulary")
    return models.BPE(dict(ids), merges, **{k: v for k, v in options.items() if v is not None})


def _add_whole_tokens(tokenizer: Tokenizer, tokens: Sequence[str], kinds: Sequence[int]) -> None:
    whole = (TokenKind.UNKNOWN, TokenKind.CONTROL, TokenKind.USER_DEFINED)
    tokenizer.add_tokens(
        [
            AddedToken(text, special=kind != TokenKind.USER_DEFINED, normalized=False)
            for text, kind in zip(tokens, kinds, strict=True)
            if kind in whole and text
        ]
    )
