"""Drafts from the suffix index, within a request and across requests."""

import tracemalloc
from random import Random

import pytest

from tests.support.checkpoints import quiet_engine
from tokenmill.engine.speculation.lookup import LookupDrafter
from tokenmill.engine.speculation.suffix_index import SuffixIndex, index_bytes
from tokenmill.scheduler.draft_tree import DraftNode
from tokenmill.scheduler.sequence import Sequence
from tokenmill.scheduler.step_plan import Work


def follow(drafter, sequence):
    drafter.follow([Work(sequence, 0, 1, range(0))])
    return sequence


def paths(drafter, sequence, depth, width=1):
    """To the deepest nodes."""
    nodes = [DraftNode.root_of(sequence)]
    for _ in range(depth):
        children = [
            DraftNode(node.sequence, guess.token, node.position + 1, node, node.branch)
            for node, guesses in zip(nodes, drafter.guess(nodes, width), strict=True)
            for guess in guesses
        ]
        nodes = children or nodes
    return [node.guessed_tokens() for node in nodes]


def looked_up(*texts, depth, width=1):
    """What follows the last text, after all are indexed."""
    drafter = LookupDrafter(4096)
    sequences = [follow(drafter, Sequence(text, b"", 0)) for text in texts]
    return paths(drafter, sequences[-1], depth, width)


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        ([[1, 2, 3, 4, 5, 9, 1, 2]], [3, 4, 5, 9]),
        ([[7, 8, 1, 2, 3, 1, 2, 4, 7, 8, 1, 2]], [3, 1, 2, 4]),
        ([[1, 2, 1, 2]], [1, 2, 1, 2]),
        ([[1, 2, 3, -(2**60), 1, 2]], [3]),
        ([[1, 2, 3, 2]], []),
        ([[1, 2, 3, 4], [5, 6], [9, 1, 2]], [3, 4]),
        ([[5, 1, 2, 3], [6, 1, 2, 3], [7, 1, 2, 4], [9, 1, 2]], [3]),
    ],
)
def test_lookup_continues_the_longest_and_commonest_match(texts, expected):
    assert looked_up(*texts, depth=4) == [expected]


def test_lookup_offers_what_followed_each_match():
    tokens = [1, 2, 3, 4, 1, 2, 5, 6, 1, 2, 3, 7, 1, 2, 8, 8, 9, 1, 2]
    assert looked_up(tokens, depth=2, width=3) == [[3, 7], [3, 4], [8, 8], [5, 6]]
    assert looked_up(tokens, depth=1, width=2) == [[3], [8]]


def test_lookup_returns_to_its_source_one_token_after_a_changed_name():
    drafter = LookupDrafter(4096)
    follow(drafter, Sequence(list(range(20)), b"", 0))
    sequence = follow(drafter, Sequence(list(range(8)), b"", 0))
    assert paths(drafter, sequence, 2) == [[8, 9]]
    sequence.tokens += [70, 71, 72, 10]
    assert paths(drafter, follow(drafter, sequence), 3) == [[11, 12, 13]]


def test_a_long_prompt_is_indexed_in_pieces_and_only_once():
    drafter, text = LookupDrafter(2**16), [*range(16_000), 15_990, 15_991]
    sequence, steps = Sequence(text, b"", 0), 1
    while paths(drafter, follow(drafter, sequence), 1) == [[]]:
        steps += 1
    assert steps == 15
    assert drafter._index.add(Sequence([*text, 1, 2, 3], b"", 0), 1000) == 5


def test_matches_are_the_callers_own_while_the_index_wraps_around():
    """The callers take turns, and each has one token of its own, so links cross often."""
    index, random, found = SuffixIndex(64), Random(0), 0
    sequences = [Sequence([], bytes([caller]), 0) for caller in range(3)]
    for _ in range(1500):
        (caller,) = random.choices(range(3), [10, 10, 1])
        sequence, own_tokens = sequences[caller], [0, 1, 2 + caller]
        sequence.tokens += random.choices(own_tokens, k=random.randint(1, 5))
        index.add(sequence, 5)
        matches = index.search(sequence, sequence.tokens[-32:])
        matches += index.search_after(sequence, random.randint(1, 64), 4)
        matches += index.advance(matches, 0)
        assert {match.token for match in matches} <= set(own_tokens)
        found += len(matches)
    assert found > 1500


def test_the_index_stays_within_its_counted_memory():
    tracemalloc.start()
    index = SuffixIndex(2048)
    for first in range(0, 5000, 500):
        index.add(Sequence(list(range(first, first + 500)), b"", 0), 500)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 0.8 * index_bytes(2048) < held < index_bytes(2048)


@pytest.mark.parametrize("boundary", [None, "cache_salt", "reset", "no prefix cache"])
def test_an_earlier_reply_drafts_only_where_its_prompt_would_be_cached(tiny, boundary):
    mode = "disable" if boundary == "no prefix cache" else "radix"
    request = {"prompt": [5, 6, 7], "max_tokens": 40, "seed": 1, "ignore_eos": True}
    with quiet_engine(tiny, spec_draft_length=4, prefix_cache_mode=mode) as engine:

        def drafted_and_accepted(**options):
            names = ("draft_tokens_sum", "accepted_draft_tokens_sum")
            before = engine.metrics()
            engine.completions.create(**request, **options)
            return [engine.metrics()[name] - before[name] for name in names]

        first = drafted_and_accepted(cache_salt="ann")
        if boundary == "reset":
            engine.reset()
        second = drafted_and_accepted(cache_salt="bob" if boundary == "cache_salt" else "ann")
    assert first[1] < 5
    assert second == first if boundary else second[1] > 25
