"""Reads tiktoken's files, in which each line is a token's bytes and its rank."""

import base64
from functools import partial
from pathlib import Path

from tokenmill.loaders.files import damaged, read_text
from tokenmill.loaders.tokenizers import building
from tokenmill.loaders.tokenizers.building import TokenKind, TokenList
from tokenmill.loaders.tokenizers.splitting import Splitting


def read_ranks(path: Path, splitting: Splitting) -> TokenList:
    try:
        lines = [line.split() for line in read_text(path).splitlines() if line.strip()]
        by_rank = {int(rank): base64.b64decode(token, validate=True) for token, rank in lines}
        tokens = [building.spelled(by_rank[rank]) for rank in range(len(by_rank))]
    except (KeyError, ValueError) as error:
        raise damaged(path, f"it is no list of ranked tokens: {error!r}") from None
    merges = [
        " ".join(pair)
        for pair in building.all_merges({token: rank for rank, token in enumerate(tokens)})
    ]
    kinds = [int(TokenKind.NORMAL)] * len(tokens)
    return TokenList(
        tokens, kinds, partial(building.byte_level, merges=merges, splitting=splitting)
    )
