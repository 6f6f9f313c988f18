"""A draft is a tree of guessed tokens, whose root is the last known token of a sequence.

The tree is cut into branches, each a line of tokens that the batch treats as a sequence. A node's
first child continues its branch, and any other child starts a new one.
"""

from collections.abc import Iterator
from collections.abc import Sequence as Items
from dataclasses import dataclass

from tokenmill.scheduler.sequence import BlockTable, Sequence


@dataclass(eq=False)
class Branch:
    start: int
    """The position of its first node."""
    tables: list[BlockTable]
    """Its block table in each state group.

    The root's branch uses the sequence's own tables. Any other shares the pages before the one
    that holds `start` with the branch that it leaves, and has private pages from there on.
    """


@dataclass(eq=False)
class DraftNode:
    sequence: Sequence
    token: int
    position: int
    parent: "DraftNode | None"
    branch: Branch

    @staticmethod
    def root_of(sequence: Sequence) -> "DraftNode":
        position = len(sequence.tokens) - 1
        branch = Branch(position, sequence.block_tables)
        return DraftNode(sequence, sequence.tokens[position], position, None, branch)

    @property
    def is_fork(self) -> bool:
        """Whether it starts a branch that is not the root's."""
        return self.parent is not None and self.parent.branch is not self.branch

    def ancestors(self) -> Iterator["DraftNode"]:
        """From its parent up to the root."""
        node = self.parent
        while node is not None:
            yield node
            node = node.parent

    def guessed_tokens(self) -> list[int]:
        """The tokens on the way from the root down to this node, without the root's."""
        return [] if self.parent is None else [*self.parent.guessed_tokens(), self.token]


def confirmed_nodes(draft: Items[DraftNode]) -> Iterator[DraftNode]:
    """The path from the root that agrees with the sequence's tokens. Parents must come first.

    Each node is compared only when it is asked for, so the sequence may grow meanwhile.
    """
    last = draft[0].parent if draft else None
    for node in draft:
        known = node.sequence.tokens[node.position : node.position + 1]
        if node.parent is last and known == [node.token]:
            last = node
            yield node
