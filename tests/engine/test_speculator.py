"""How long drafts get, with made-up step times."""

import math
from collections import Counter
from random import Random

import pytest

from tests.support.checkpoints import quiet_engine
from tests.support.traffic import limits_of
from tokenmill import ConfigError
from tokenmill.contracts.batch import MOST_EXTRA_PAGES
from tokenmill.engine.speculation import speculator as speculator_module
from tokenmill.engine.speculation.drafter import Guess
from tokenmill.engine.speculation.estimates import StepCost
from tokenmill.engine.speculation.lookup import LookupDrafter
from tokenmill.engine.speculation.speculator import Speculator
from tokenmill.scheduler.draft_pages import settle_draft
from tokenmill.scheduler.draft_tree import DraftNode
from tokenmill.scheduler.scheduler import Scheduler
from tokenmill.scheduler.sequence import Sequence
from tokenmill.scheduler.step_plan import StepPlan, Work


def step_seconds(rows):
    return math.hypot(0.060, 0.012 * rows)


class Simulation:
    """The model always says 1. It is its own drafter, and its own clock."""

    def __init__(self, monkeypatch, streams, round_seconds, length=0, width=1):
        self.now = 0.0
        self.honesty = 0.0
        self.right_ranks = [0]
        self.paced_chunk = None
        self._round_seconds = round_seconds
        self._random = Random(0)
        self._speculator = Speculator(self, length, width)
        self._scheduler = Scheduler(limits_of(streams, 512, pages=10_000))
        for stream in range(streams):
            self._scheduler.add(Sequence([stream + 2] * 30, b"", 29))
        monkeypatch.setattr(speculator_module, "time", self)

    def perf_counter(self):
        return self.now

    def guess(self, nodes, width):
        self.now += self._round_seconds
        return [self._guesses(width) for _ in nodes]

    def _guesses(self, width):
        tokens = list(range(2, 2 + width))
        rank = self._random.choice(self.right_ranks)
        if self._random.random() < self.honesty and rank < width:
            tokens[rank] = 1
        return [Guess(token, 0.8) for token in tokens]

    def speedup(self, honesty, steps=300):
        self.honesty, start, tokens = honesty, self.now, 0
        for _ in range(steps):
            plan = self._scheduler.plan(self.paced_chunk)
            drafts = self._speculator.draft(plan, self._scheduler, lambda w: 99 * (w.start >= 30))
            self.now += step_seconds(plan.rows)
            self._scheduler.commit(plan)
            for work in plan.work:
                right = sum(set(node.guessed_tokens()) == {1} for node in work.draft)
                work.sequence.tokens += [1] * (right + 1)
                settle_draft(self._scheduler.groups, work, right)
                self._scheduler.commit(
                    StepPlan([Work(work.sequence, work.end, work.end + right, range(0))])
                )
                tokens += right + 1
            self._speculator.observe(drafts, plan.rows, step_seconds(plan.rows))
        self._scheduler.check()
        self.drafts = [work.draft for work in plan.work]
        return tokens / (self.now - start) * step_seconds(len(plan.work)) / len(plan.work)


def best_speedup(honesty, round_seconds):
    return max(
        sum(honesty**n for n in range(length + 1))
        * step_seconds(1)
        / (step_seconds(length + 1) + length * round_seconds)
        for length in range(17)
    )


@pytest.mark.parametrize("round_seconds", [0, 0.008, 0.05])
def test_the_length_follows_acceptance_down_and_up_again(monkeypatch, round_seconds):
    simulation = Simulation(monkeypatch, 1, round_seconds)
    for honesty in (0.95, 0.0, 0.7):
        simulation.speedup(honesty, 600)
        speedup = simulation.speedup(honesty, 500)
        assert speedup > max(0.97, 0.88 * best_speedup(honesty, round_seconds)), honesty


def test_nothing_is_drafted_under_heavy_load(monkeypatch):
    simulation = Simulation(monkeypatch, 24, 0.008)
    simulation.speedup(0.6, 20)
    assert simulation.speedup(0.6, 50) == pytest.approx(1)


def nodes_by_depth(draft):
    return list(Counter(sorted(node.position for node in draft)).values())


@pytest.mark.parametrize(
    ("streams", "length", "width", "levels"),
    [
        (1, 4, 2, [2, 4, 8, 16]),
        (1, 4, 3, [3, 9, 10, 10]),
        (1, 2, 16, [16, 16]),
        (1, 32, 16, [1] * 32),
        (8, 4, 4, [1, 1, 1, 1]),
    ],
)
def test_a_fixed_tree_fills_its_rows_and_reaches_its_depth(
    monkeypatch, streams, length, width, levels
):
    simulation = Simulation(monkeypatch, streams, 0, length, width)
    simulation.speedup(0.5, 3)
    simulation.paced_chunk = 8  # As on a slow machine.
    simulation.speedup(0.5, 1)
    assert list(map(nodes_by_depth, simulation.drafts)) == [levels] * streams


def test_a_batch_has_room_for_the_extra_pages_of_the_largest_tree():
    limits = limits_of(1, 512, pages=100)
    assert limits.capacity.out_rows - limits.sequences <= MOST_EXTRA_PAGES


def test_an_adaptive_tree_takes_the_alternatives_that_pay(monkeypatch):
    def settled(width, right_ranks):
        simulation = Simulation(monkeypatch, 1, 0.002, width=width)
        simulation.right_ranks = right_ranks
        simulation.speedup(0.95, 300)
        return simulation.speedup(0.95, 300), nodes_by_depth(simulation.drafts[0])

    (line, _), (tree, levels) = settled(1, [0, 1]), settled(4, [0, 1])
    assert tree > 1.15 * line
    assert levels[0] == 2
    (line, _), (tree, levels) = settled(1, [0]), settled(4, [0])
    assert tree > 0.95 * line
    assert set(levels) == {1}


def test_the_cost_of_a_step_is_learned():
    cost, random = StepCost(), Random(0)
    for rows in random.choices([1, 2, 5, 40], k=200):
        cost.observe(rows, math.hypot(0.2, 0.005 * rows))
    assert cost.seconds(80) == pytest.approx(math.hypot(0.2, 0.4), rel=0.05)
    assert cost.seconds(3) == pytest.approx(0.2, rel=0.05)


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1, 2, 3, 4, 5, 9, 1, 2], [3, 4, 5, 9]),
        ([7, 8, 1, 2, 3, 1, 2, 4, 7, 8, 1, 2], [3, 1, 2, 4]),
        ([1, 2, 1, 2], [1, 2, 1, 2]),
        ([1, 2, 3, -5, 1, 2], [3]),
        ([1, 2, 3, 2], []),
    ],
)
def test_lookup_continues_the_longest_match(tokens, expected):
    assert looked_up(tokens, depth=4, width=1) == [expected]


def test_lookup_offers_what_followed_each_match():
    tokens = [1, 2, 3, 4, 1, 2, 5, 6, 1, 2, 3, 7, 1, 2, 8, 8, 9, 1, 2]
    assert looked_up(tokens, depth=2, width=3) == [[8, 8], [3, 7], [3, 4], [5, 6]]
    assert looked_up(tokens, depth=1, width=2) == [[8], [3]]


def looked_up(tokens, depth, width):
    """The paths to the deepest nodes."""
    drafter, nodes = LookupDrafter(), [DraftNode.root_of(Sequence(tokens, b"", 0))]
    for _ in range(depth):
        children = [
            DraftNode(node.sequence, guess.token, node.position + 1, node, node.branch)
            for node, guesses in zip(nodes, drafter.guess(nodes, width), strict=True)
            for guess in guesses
        ]
        nodes = children or nodes
    return [node.guessed_tokens() for node in nodes]


def test_a_recurrent_model_says_that_it_does_not_speculate(family_folder, caplog):
    with quiet_engine(family_folder("rwkv6"), speculative_mode="ngram") as engine:
        engine.completions.create(prompt=[5, 6] * 9, max_tokens=9, temperature=0)
        assert engine.metrics()["draft_tokens_sum"] == 0
    assert "Speculation is off: recurrent state" in caplog.text


@pytest.mark.parametrize("name", ["spec_draft_length", "spec_tree_width"])
def test_the_shape_of_a_draft_without_speculation_is_reported(tiny, caplog, name):
    with quiet_engine(tiny, speculative_mode="disable", **{name: 2}):
        assert f"{name} has no effect without speculation: it is disabled" in caplog.text


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"speculative_mode": "small_draft"}, "needs a model"),
        ({"speculative_mode": "ngram", "additional_models": ["a/b"]}, "uses no draft model"),
        ({"additional_models": ["a/b", "c/d"]}, "at most one"),
        ({"additional_models": "a/b"}, "should be a valid list"),
        ({"additional_models": [7]}, "name or path"),
        ({"spec_draft_length": 33}, "less than or equal to 32"),
        ({"spec_tree_width": 0}, "spec_tree_width should be greater"),
        ({"spec_tree_width": 17}, "spec_tree_width should be less"),
        ({"spec_tree_width": 2.5}, "spec_tree_width should be a valid integer"),
    ],
)
def test_settings_that_do_not_fit_are_refused(tiny, config, message):
    with pytest.raises(ConfigError, match=message):
        quiet_engine(tiny, **config)
