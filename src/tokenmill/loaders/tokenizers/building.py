"""Builds tokenizers from lists of tokens."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors

from tokenmill.contracts.byte_symbols import SYMBOL_OF_BYTE
from tokenmill.loaders.tokenizers.splitting import Splitting

SPACE = "▁"
ADD_WHOLE_FILE = "Add the tokenizer.json that transformers saves."
"""The remedy for a tokenizer that cannot be built."""
_MOST_TOKENS = 1 << 21


# ChatGLM's control tokens, which must not match within other words.
_PLAIN_WORDS = ("sop", "eop")


class TokenKind(IntEnum):
    """SentencePiece's numbers, which GGUF uses too."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6
    DECLARED = 7
    """Our own: it holds the id of a token that is added later."""


@dataclass
class TokenList:
    """A vocabulary that may still be changed."""

    tokens: list[str]
    kinds: list[int]
    builder: Callable[[Sequence[str], Sequence[int]], Tokenizer]

    def place(self, token: int, text: str, kind: TokenKind) -> None:
        if not 0 <= token < _MOST_TOKENS:
            raise ValueError(f"{text!r} has the id {token}")
        while len(self.tokens) <= token:
            self.tokens.append(f"[UNUSED{len(self.tokens)}]")
            self.kinds.append(TokenKind.UNUSED)
        self.tokens[token], self.kinds[token] = text, kind

    def append_controls(self, *texts: str) -> None:
        for text in texts:
            self.place(len(self.tokens), text, TokenKind.CONTROL)

    def build(self) -> Tokenizer:
        return self.builder(self.tokens, self.kinds)


def byte_level(
    tokens: Sequence[str], kinds: Sequence[int], merges: Sequence[str], splitting: Splitting
) -> Tokenizer:
    """Each merge is its two halves with a space between."""
    pairs = []
    for merge in merges:
        if (cut := merge.find(" ", 1)) < 0:
            raise ValueError(f"the merge {merge!r} has no two halves")
        pairs.append((merge[:cut], merge[cut + 1 :]))
    model = _checked_model(
        token_ids(tokens, kinds), pairs, ignore_merges=splitting.prefers_whole_words
    )
    tokenizer = Tokenizer(model)
    if splitting.composes:
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = splitting.pre_tokenizer()
    tokenizer.decoder = decoders.ByteLevel()
    add_whole_tokens(tokenizer, tokens, kinds)
    return tokenizer


def sentence_piece(
    tokens: Sequence[str], kinds: Sequence[int], scores: Sequence[float], adds_space: bool
) -> Tokenizer:
    """SentencePiece's BPE, which always makes the piece with the best score next."""
    ids = token_ids(tokens, kinds)
    pieces = {text: token for text, token in ids.items() if kinds[token] == TokenKind.NORMAL}
    merges = all_merges({piece: -scores[token] for piece, token in pieces.items()}, pieces)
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
    add_whole_tokens(tokenizer, tokens, kinds)
    return tokenizer


def all_merges(
    ranks: Mapping[str, float], ids: Mapping[str, float] | None = None
) -> list[tuple[str, str]]:
    """Every way to make a token of two others, those of the lowest rank first."""
    merges, order = [], ids or ranks
    for token in sorted(ranks, key=ranks.__getitem__):
        halves = ((token[:cut], token[cut:]) for cut in range(1, len(token)))
        known = (pair for pair in halves if pair[0] in ranks and pair[1] in ranks)
        merges += sorted(known, key=lambda pair: order[pair[0]])
    return merges


def spelled(data: bytes) -> str:
    """As a byte-level tokenizer writes these bytes."""
    return "".join(map(SYMBOL_OF_BYTE.__getitem__, data))


def frame_texts(
    tokenizer: Tokenizer, first: Sequence[int | None], last: Sequence[int | None]
) -> None:
    """Have these tokens put around every plain text."""
    framing = {}
    for name, given in (("first", first), ("last", last)):
        if ids := [token for token in given if token is not None]:
            framing[name] = {
                "id": name,
                "ids": ids,
                "tokens": list(map(tokenizer.id_to_token, ids)),
            }
    single = [name for name in ("first", "$A", "last") if name in framing or name == "$A"]
    tokenizer.post_processor = processors.TemplateProcessing(
        single=single, special_tokens=list(framing.values())
    )


def token_ids(tokens: Sequence[str], kinds: Sequence[int]) -> dict[str, int]:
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


def add_whole_tokens(tokenizer: Tokenizer, tokens: Sequence[str], kinds: Sequence[int]) -> None:
    whole = (TokenKind.UNKNOWN, TokenKind.CONTROL, TokenKind.USER_DEFINED)
    tokenizer.add_tokens(
        [
            AddedToken(
                text,
                special=kind != TokenKind.USER_DEFINED,
                normalized=False,
                single_word=text in _PLAIN_WORDS,
            )
            for text, kind in zip(tokens, kinds, strict=True)
            if kind in whole and text
        ]
    )
