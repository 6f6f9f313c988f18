"""RWKV's World tokenizer, which always takes the longest token that fits."""

import ast
import io
import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from tokenmill.loaders.files import damaged, read_blocks, read_text
from tokenmill.loaders.tokenizers import building
from tokenmill.loaders.tokenizers.building import TokenKind, TokenList

END = "<s>"
# A blank line ends a turn, so none may stand within one.
CHAT = (
    "{% for m in messages %}{{ m.role | capitalize }}: "
    "{{ m.content.strip().split('\\n') | select | join('\\n') }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
# The original file numbers its lines and ends them with a length; some copies do neither.
_LINE = re.compile(r"((?P<id>\d{1,6}) )?(?P<literal>b?['\"].*['\"])( \d+)?")
_ESCAPE = re.compile(rb"\\(x[0-9a-fA-F]{2}|.)")
_LONGEST_TOKEN = 256


def read_world(path: Path) -> TokenList:
    listed = TokenList([], [], _build)
    for number, line in enumerate(filter(None, read_text(path).split("\n"))):
        try:
            match = _LINE.fullmatch(line.strip())
            token = ast.literal_eval(match["literal"]) if match else None
            data = token.encode() if isinstance(token, str) else token
        except (SyntaxError, ValueError):
            data = None
        if match is None or not isinstance(data, bytes) or not 0 < len(data) <= _LONGEST_TOKEN:
            raise damaged(path, f"line {number + 1} is no token")
        listed.place(int(match["id"] or number), building.to_byte_level(data), TokenKind.NORMAL)
    listed.place(0, END, TokenKind.CONTROL)
    return listed


def world_from_gguf(tokens: Sequence[str], kinds: Sequence[int]) -> Tokenizer:
    """GGUF spells a token as the inside of a Python literal of bytes."""

    def unescaped(text: str) -> str:
        data = _ESCAPE.sub(lambda match: _byte_of(match[1]), text.encode())
        if not 0 < len(data) <= _LONGEST_TOKEN:
            raise ValueError(f"a token has {len(data)} bytes")
        return building.to_byte_level(data)

    listed = zip(tokens, kinds, strict=True)
    texts = [unescaped(text) if kind == TokenKind.NORMAL else text for text, kind in listed]
    return _build(texts, kinds)


def _byte_of(escape: bytes) -> bytes:
    if len(escape) > 1:
        return bytes.fromhex(escape[1:].decode())
    return {b"t": b"\t", b"n": b"\n", b"r": b"\r"}.get(escape, escape)


def read_packed_world(path: Path) -> TokenList:
    """MLC LLM's form of the list: a MessagePack map from each id to its bytes."""
    listed, data = TokenList([], [], _build), io.BytesIO(b"".join(read_blocks(path)))

    def number(sizes: Mapping[bytes, int], inline: range = range(0)) -> int:
        """A type's byte gives the size of the number that follows, or holds a small one itself."""
        kind = data.read(1)
        if kind and kind[0] in inline:
            return kind[0] - inline.start
        if kind not in sizes:
            raise damaged(path, "it is no map from ids to tokens")
        return int.from_bytes(data.read(sizes[kind]), "big")

    for _ in range(number({b"\xde": 2, b"\xdf": 4}, range(0x80, 0x90))):
        token, length = number({b"\xcc": 1, b"\xcd": 2}, range(0x80)), number({b"\xc4": 1})
        if not 0 < len(text := data.read(length)) == length:
            raise damaged(path, f"its token {token} is cut short")
        listed.place(token, building.to_byte_level(text), TokenKind.NORMAL)
    listed.place(0, END, TokenKind.CONTROL)
    return listed


def _build(tokens: Sequence[str], kinds: Sequence[int]) -> Tokenizer:
    ids = building.token_ids(tokens, kinds)
    tokenizer = Tokenizer(models.WordLevel(ids, unk_token=tokens[0]))
    words = sorted(text for text, token in ids.items() if kinds[token] == TokenKind.NORMAL)
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    cut = pre_tokenizers.Split(Regex(_longest_of(words)), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([to_bytes, cut])
    tokenizer.decoder = decoders.ByteLevel()
    building.add_whole_tokens(tokenizer, tokens, kinds)
    return tokenizer


def _longest_of(words: Sequence[str]) -> str:
    """A pattern in the shape of a trie, so that a match costs only its own length."""
    branches: list[str] = [
        re.escape(first) + _longest_of([word[1:] for word in group])
        for first, group in groupby(filter(None, words), lambda word: word[0])
    ]
    if not branches:
        return ""
    may_end = words[0] == ""
    if len(branches) == 1 and not may_end:
        return branches[0]
    return f"(?:{'|'.join(branches)}){'?' * may_end}"
