"""Prompts that ask a code model for the text between a prefix and a suffix.

The layout is that of arXiv:2207.14255, and with other files that of arXiv:2409.12186.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import tokenizers

from tokenmill.contracts.errors import BadRequestError
from tokenmill.text.control_tokens import ControlTokenGuard
from tokenmill.text.tokenizer import Tokenizer

_BAR = "\uff5c"
_ROLES = {"fim_pre_token": "prefix", "fim_suf_token": "suffix", "fim_mid_token": "middle"}
# The tokens for those three roles, in each family that has them.
_FAMILIES = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    (f"<{_BAR}fim▁begin{_BAR}>", f"<{_BAR}fim▁hole{_BAR}>", f"<{_BAR}fim▁end{_BAR}>"),
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),
    ("<PRE>", "<SUF>", "<MID>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
    ("<|prefix|>", "<|suffix|>", "<|middle|>"),
    ("<|plamo:fim_prefix|>", "<|plamo:fim_suffix|>", "<|plamo:fim_middle|>"),
)
_SPELLINGS = {
    **dict(zip(_ROLES, zip(*_FAMILIES, strict=True), strict=True)),
    "fim_pad_token": ("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<PAD>"),
    "fim_rep_token": ("<|repo_name|>", "<|fim_repo|>", "<reponame>", "<fim-repo>", "<REPO>"),
    "fim_sep_token": ("<|file_sep|>", "<|plamo:file_separator|>"),
}
# A middle ends with one of these, which a chat model's settings seldom list.
_ENDS = (
    *("<|endoftext|>", "▁<EOT>", "<EOT>", "<|EOT|>"),
    *("<repo_name>", "<file_sep>", "<|file_separator|>"),
)
# Codestral reads the suffix first, and then simply continues the prefix.
_CONTINUED_PREFIX = "[PREFIX]"


@dataclass(frozen=True)
class SourceFile:
    name: str
    text: str


class Infiller:
    def __init__(self, tokenizer: Tokenizer, named_tokens: Mapping[str, str]) -> None:
        """A token that the model's files name wins over the usual spellings."""
        self._tokenizer = tokenizer
        self._spelled = find_markers(tokenizer.backend, named_tokens)
        ids = {role: tokenizer.backend.token_to_id(text) for role, text in self._spelled.items()}
        self._ids = {role: token for role, token in ids.items() if token is not None}

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """A marker in a reply starts another file or another gap, so it ends this one."""
        ends = map(self._tokenizer.backend.token_to_id, _ENDS)
        return frozenset([*self._ids.values(), *(token for token in ends if token is not None)])

    def require(self) -> None:
        if missing := [name for role, name in _ROLES.items() if role not in self._ids]:
            raise BadRequestError.at(
                "suffix",
                " needs a model that was trained to fill in the middle, such as Qwen2.5-Coder. "
                f"This one has no token to mark the {' or the '.join(missing)}.",
            )

    def encode_as_text(self, text: str) -> list[int]:
        """Whatever spells a control token or a marker stays ordinary text."""
        return self._guard.encode(self._guard.hide(text))

    def prompt(
        self,
        opening: Sequence[int],
        prefix: str | list[int],
        suffix: str,
        files: Sequence[SourceFile] | None,
        most_tokens: int | None,
    ) -> tuple[list[int], int]:
        """The prompt, and how many tokens it has lost to stay within `most_tokens`.

        The other files go first, and then what is furthest from the gap.
        """
        before = self.encode_as_text(prefix) if isinstance(prefix, str) else prefix
        after = self._continuing(suffix)
        context = [] if files is None else self._context(files)
        given = len(context) + len(before) + len(after)
        if most_tokens is not None:
            room = max(0, most_tokens - len(opening) - len(_ROLES))
            after = after[: max(room // 4, room - len(before))]
            before = _last(before, room - len(after))
            context = _last(context, room - len(after) - len(before))
        pre, suf, mid = (self._ids[role] for role in _ROLES)
        if self._spelled["fim_pre_token"] == _CONTINUED_PREFIX:
            gap = [suf, *after, pre, *before]
        else:
            gap = [pre, *before, suf, *after, mid]
        return [*opening, *context, *gap], given - len(context) - len(before) - len(after)

    def _context(self, files: Sequence[SourceFile]) -> list[int]:
        """The stand-in names and the separator are those that llama.cpp's prompts have."""
        repository, separator = self._ids.get("fim_rep_token"), self._ids.get("fim_sep_token")
        encode = self.encode_as_text
        tokens = [] if repository is None else [repository, *encode("myproject\n")]
        for file in files:
            if separator is None:
                tokens += encode("\n\n--- snippet ---\n\n")
            else:
                tokens += [separator, *encode(f"{file.name}\n")]
            tokens += encode(file.text)
        return tokens if separator is None else [*tokens, separator, *encode("filename\n")]

    def _continuing(self, text: str) -> list[int]:
        """SentencePiece puts a space before a text, which a suffix must not get."""
        first_piece = self._tokenizer.backend.id_to_token(self._tokenizer.anchor[0]) or ""
        if not first_piece.startswith("▁"):
            return self.encode_as_text(text)
        lead, tokens = self.encode_as_text("☺"), self.encode_as_text(f"☺{text}")
        return tokens[len(lead) :] if tokens[: len(lead)] == lead else self.encode_as_text(text)

    @cached_property
    def _guard(self) -> ControlTokenGuard:
        return ControlTokenGuard(self._tokenizer, [*self._spelled.values(), *_ENDS])


def find_markers(backend: tokenizers.Tokenizer, named_tokens: Mapping[str, str]) -> dict[str, str]:
    """The spelling of each role's token, if the model has one."""
    found = {}
    for role, usual in _SPELLINGS.items():
        candidates = (named_tokens[role], *usual) if role in named_tokens else usual
        if known := [text for text in candidates if backend.token_to_id(text) is not None]:
            found[role] = known[0]
    return found


def fills_in_middle(backend: tokenizers.Tokenizer, named_tokens: Mapping[str, str]) -> bool:
    return _ROLES.keys() <= find_markers(backend, named_tokens).keys()


def _last(tokens: list[int], count: int) -> list[int]:
    return tokens[max(0, len(tokens) - count) :]
