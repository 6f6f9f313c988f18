"""Reads the files that list each token's bytes by rank: tiktoken's, and Mistral's tekken.json."""

import base64
from dataclasses import replace
from functools import partial
from pathlib import Path

from tokenmill.loaders.files import damaged, read_json, read_text
from tokenmill.loaders.tokenizers import building
from tokenmill.loaders.tokenizers.building import TokenKind, TokenList
from tokenmill.loaders.tokenizers.pre_tokenizers import PRE_TOKENIZERS, PreTokenizerSpec

# The first versions of tekken.json do not list their control tokens.
_FIRST_TEKKEN_CONTROLS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)
_MOST_TEKKEN_CONTROLS = 2**16


def read_ranks(path: Path, spec: PreTokenizerSpec) -> TokenList:
    try:
        lines = [line.split() for line in read_text(path).splitlines() if line.strip()]
        by_rank = {int(rank): base64.b64decode(token, validate=True) for token, rank in lines}
        tokens = [building.to_byte_level(by_rank[rank]) for rank in range(len(by_rank))]
    except (KeyError, ValueError) as error:
        raise damaged(path, f"it is no list of ranked tokens: {error!r}") from None
    return _listed([], tokens, spec)


def read_tekken(path: Path) -> TokenList:
    """The control tokens come first, and the file ranks more tokens than the model has."""
    stored = read_json(path)
    try:
        config = stored["config"]
        count, size = config["default_num_special_tokens"], config["default_vocab_size"]
        if not 0 < count <= min(size, _MOST_TEKKEN_CONTROLS):
            raise ValueError(f"{count} of its {size} tokens are control tokens")
        listed = {own["rank"]: own["token_str"] for own in stored.get("special_tokens") or ()}
        named = listed or dict(enumerate(_FIRST_TEKKEN_CONTROLS))
        controls = [named.get(rank, f"<SPECIAL_{rank}>") for rank in range(count)]
        by_rank = {own["rank"]: own["token_bytes"] for own in stored["vocab"]}
        ranked = (base64.b64decode(by_rank[rank], validate=True) for rank in range(size - count))
        tokens = list(map(building.to_byte_level, ranked))
        spec = replace(PRE_TOKENIZERS["tekken"], patterns=(config["pattern"],))
        spec.pre_tokenizer()
    except Exception as error:  # The library raises no narrower type for a bad pattern.
        raise damaged(path, f"it is no list of ranked tokens: {error!r}") from None
    return _listed(controls, tokens, spec)


def _listed(controls: list[str], ranked: list[str], spec: PreTokenizerSpec) -> TokenList:
    kinds = [int(TokenKind.CONTROL)] * len(controls) + [int(TokenKind.NORMAL)] * len(ranked)
    build = partial(building.byte_level, merges=building.merges_by_rank(ranked), spec=spec)
    return TokenList(controls + ranked, kinds, build)
