"""RWKV's World tokenizer, which always takes the longest token that fits."""

import ast
import re
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from tokenmill.loaders.files import damaged, read_text
from tokenmill.loaders.tokenizers import building
from tokenmill.loaders.tokenizers.building import TokenKind, TokenList

END = "<s>"
# The original file numbers its lines and ends them with a length; some copies do neither.
_LINE = re.compile(r"((?P<id>\d{1,6}) )?(?P<literal>b?['\"].*['\"])( \d+)?")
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
        listed.place(int(match["id"] or number), building.spelled(data), TokenKind.NORMAL)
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
