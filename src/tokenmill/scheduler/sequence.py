"""One line of tokens on its way through the model."""

from dataclasses import dataclass, field

from tokenmill.contracts.batch import PAGE_TOKENS
from tokenmill.scheduler.prefix_index import Tokens, page_key


@dataclass
class Holding:
    """A sequence's pages in one state group."""

    pages: list[int] = field(default_factory=list)
    gone: range = range(0)
    """The places among them that were given back, and now hold page 0."""
    published: int = 0
    """How many whole pages are in the prefix index."""
    is_snapshot: bool = False
    """Whether a recurrent page is in the index, and so must not be written to."""

    def held(self) -> list[int]:
        return self.pages[: self.gone.start] + self.pages[self.gone.stop :]


@dataclass(eq=False)
class Sequence:
    """A count of computed tokens chasing a count of known tokens."""

    tokens: list[int]
    """A negative one stands for a row that an encoder gives, and is a digest of that."""
    root: bytes
    """Sequences share pages only under the same root."""
    wants_logits_from: int
    """The first position whose logits are still needed. The cache cannot stand in from there."""
    leader: "Sequence | None" = None
    """A sequence with the same prompt. This one waits for its pages instead of computing them."""
    stops: tuple[int, ...] = ()
    """Rising lengths at which a chunk must end. Recurrent state is saved there."""
    barrier: int | None = None
    """The tokens from here on wait for their inputs. Admission lowers it to what is cached."""
    transfer_id: str | None = None
    """Names the transfer that brought its pages from another worker, or that takes them to one."""

    computed: int = 0
    holdings: list[Holding] = field(default_factory=list)
    cached_tokens: int | None = None
    """How many tokens the cache supplied when the sequence was first admitted."""
    caught_up_once: bool = False
    finished: bool = False
    page_keys: list[bytes] = field(default_factory=list)
    """The root, and then the identity of each whole page so far as it has been needed."""

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def is_ready(self) -> bool:
        return self.leader is None or self.leader.caught_up_once or self.leader.finished

    def shares_pages(self, other: "Sequence", count: int) -> bool:
        """Whether so many whole pages begin both."""
        if count * PAGE_TOKENS > min(len(self.tokens), len(other.tokens)):
            return False
        return self.page_content(count, 0)[0] == other.page_content(count, 0)[0]

    def page_content(self, index: int, limit: int) -> tuple[bytes, Tokens]:
        """The identity of all before a page, and those of its tokens that lie within `limit`."""
        keys = self.page_keys
        while len(keys) <= index:
            start = (len(keys) - 1) * PAGE_TOKENS
            keys.append(
                page_key(keys[-1], self.tokens[start : start + PAGE_TOKENS]) if keys else self.root
            )
        start = index * PAGE_TOKENS
        return keys[index], tuple(self.tokens[start : min(start + PAGE_TOKENS, limit)])
