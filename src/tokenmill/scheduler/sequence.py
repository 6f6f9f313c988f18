"""One line of tokens on its way through the model."""

from dataclasses import dataclass, field


@dataclass(eq=False)
class Sequence:
    """A count of computed tokens chasing a count of known tokens."""

    tokens: list[int]
    root: bytes
    """Sequences share pages only under the same root."""
    wants_logits_from: int
    """The first position whose logits are still needed. The cache cannot stand in from there."""
    leader: "Sequence | None" = None
    """A sequence with the same prompt. This one waits for its pages instead of computing them."""

    computed: int = 0
    pages: list[int] = field(default_factory=list)
    page_keys: list[bytes] = field(default_factory=list)
    """The identity of each full, computed page."""
    cached_tokens: int | None = None
    """How many tokens the cache supplied when the sequence was first admitted."""
    caught_up_once: bool = False
    finished: bool = False

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def is_ready(self) -> bool:
        return self.leader is None or self.leader.caught_up_once or self.leader.finished
