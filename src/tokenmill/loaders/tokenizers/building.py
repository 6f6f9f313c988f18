"""Builds tokenizers from lists of tokens."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from tokenmill.loaders.tokenizers.pre_tokenizers import PreTokenizerSpec
from tokenmill.text.byte_level import SYMBOL_OF_BYTE

SPACE = "▁"
ADD_WHOLE_FILE = "Add the tokenizer.json that transformers saves."
"""The remedy for a tokenizer that cannot be built."""
_MOST_TOKENS = 1 << 21


# ChatGLM's control tokens, which must not match within other words.
_PLAIN_WORDS = ("sop", "eop")


class TokenKind(IntEnum):
    """The token types, numbered as in SentencePiece and GGUF."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6
    DECLARED = 7
    """A type of our own, which reserves the id of a token that is added later."""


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
    tokens: Sequence[str], kinds: Sequence[int], merges: Sequence[str], spec: PreTokenizerSpec
) -> Tokenizer:
    """A byte-level BPE tokenizer. Each merge is its two halves with a space between."""
    pairs = merge_pairs(merges)
    model = _checked_model(token_ids(tokens, kinds), pairs, ignore_merges=spec.ignore_merges)
    tokenizer = Tokenizer(model)
    if spec.normalizes_nfc:
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = spec.pre_tokenizer()
    tokenizer.decoder = decoders.ByteLevel()
    add_whole_tokens(tokenizer, tokens, kinds)
    return tokenizer


def merge_pairs(merges: Sequence[str]) -> list[tuple[str, str]]:
    pairs = []
    for merge in merges:
        if (cut := merge.find(" ", 1)) < 0:
            raise ValueError(f"the merge {merge!r} has no two halves")
        pairs.append((merge[:cut], merge[cut + 1 :]))
    return pairs


def merges_by_rank(tokens: Sequence[str]) -> list[str]:
    """The merges of a tiktoken vocabulary, in which a token's id is its rank."""
    return [" ".join(pair) for pair in all_merges({text: n for n, text in enumerate(tokens)})]


def sentence_piece(
    tokens: Sequence[str], kinds: Sequence[int], scores: Sequence[float], adds_space: bool
) -> Tokenizer:
    """SentencePiece's BPE, which always makes the piece with the best score next."""
    ids = token_ids(tokens, kinds)
    pieces = {text: token for text, token in ids.items() if kinds[token] == TokenKind.NORMAL}
    merges = all_merges({piece: -scores[token] for piece, token in pieces.items()}, pieces)
    return byte_fallback(tokens, kinds, merges, adds_space)


def byte_fallback(
    tokens: Sequence[str], kinds: Sequence[int], merges: list[tuple[str, str]], adds_space: bool
) -> Tokenizer:
    """BPE over characters, with ▁ for a space and bytes for a character that it lacks."""
    ids = token_ids(tokens, kinds)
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


def word_piece(
    tokens: Sequence[str],
    kinds: Sequence[int],
    normalizer: normalizers.BertNormalizer,
    unknown: str = "[UNK]",
) -> Tokenizer:
    """BERT's tokenizer, in which ## marks a piece that continues a word."""
    tokenizer = Tokenizer(models.WordPiece(token_ids(tokens, kinds), unk_token=unknown))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    add_whole_tokens(tokenizer, tokens, kinds)
    return tokenizer


def unigram(
    tokens: Sequence[str], kinds: Sequence[int], scores: Sequence[float], unknown: int
) -> Tokenizer:
    """SentencePiece's Unigram model (arXiv:1804.10959), without its handling of spaces."""
    pieces = [(text, scores[token]) for text, token in token_ids(tokens, kinds).items()]
    if unknown >= len(pieces):
        raise ValueError("its unknown token is marked as unused")
    tokenizer = Tokenizer(models.Unigram(pieces, unknown, byte_fallback=False))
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


def to_byte_level(data: bytes) -> str:
    """The characters that stand for these bytes in a byte-level BPE vocabulary."""
    return "".join(map(SYMBOL_OF_BYTE.__getitem__, data))


def frame_texts(
    tokenizer: Tokenizer,
    first: Sequence[int | None],
    last: Sequence[int | None],
    pair: str | None = None,
) -> None:
    """Makes the tokenizer put these tokens, such as BOS and EOS, around every text.

    `pair` is the template for two texts, such as "first $A last $B:1 last:1".
    """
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
        single=single, pair=pair, special_tokens=list(framing.values())
    )


def token_ids(tokens: Sequence[str], kinds: Sequence[int]) -> dict[str, int]:
    """The id of each token, without padding. Of two equal tokens, the first is encoded."""
    count = len(tokens)
    while count and kinds[count - 1] == TokenKind.UNUSED:
        count -= 1
    ids: dict[str, int] = {}
    for token, text in enumerate(tokens[:count]):
        ids[text if text not in ids else f"{text}[DUPLICATE{token}]"] = token
    return ids


def _checked_model(
    ids: dict[str, int], merges: list[tuple[str, str]], **options: object
) -> models.BPE:
    # The library checks the merges far faster, but panics at one that is longer than every token.
    if _most_bytes(map("".join, merges)) > _most_bytes(ids):
        _check_merges(ids, merges)
    try:
        return models.BPE(ids, merges, **{k: v for k, v in options.items() if v is not None})
    except Exception:  # The library raises no narrower type.
        _check_merges(ids, merges)
        raise


def _most_bytes(texts: Iterable[str]) -> int:
    return max(map(len, map(str.encode, texts)), default=0)


def _check_merges(ids: Mapping[str, int], merges: list[tuple[str, str]]) -> None:
    for left, right in merges:
        if left not in ids or right not in ids or left + right not in ids:
            raise ValueError(f"the merge of {left!r} and {right!r} is not in the vocabulary")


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
