"""How long drafts get, with made-up step times."""

import math
from collections import Counter
from random import Random
from unittest.mock import Mock

import pytest

from tests.support.checkpoints import quiet_engine
from tests.support.traffic import limits_of
from tokenmill import ConfigError
from tokenmill.contracts.batch import MOST_EXTRA_PAGES
from tokenmill.engine.speculation import catch_up
from tokenmill.engine.speculation import speculator as speculator_module
from tokenmill.engine.speculation.drafter import Drafter, Guess
from tokenmill.engine.speculation.estimates import StepCost
from tokenmill.engine.speculation.speculator import Speculator
from tokenmill.scheduler.draft_pages import settle_draft
from tokenmill.scheduler.scheduler import Scheduler
from tokenmill.scheduler.sequence import Sequence
from tokenmill.scheduler.step_plan import StepPlan, Work


def step_seconds(rows):
    return math.hypot(0.060, 0.012 * rows)


class Simulation(Drafter):
    """The model always says 1. It is its own drafter, and its own clock."""

    def __init__(self, monkeypatch, streams, round_seconds, length=0, width=1, lookup=None):
        self.now = 0.0
        self.honesty = 0.0
        self.right_ranks = [0]
        self.pace = None
        self.step_seconds = step_seconds
        self._round_seconds = round_seconds
        self._random = Random(0)
        self._speculator = Speculator(lookup, self, length, width)
        self._scheduler = Scheduler(limits_of(streams, 512, pages=10_000))
        for stream in range(streams):
            self._scheduler.add(Sequence([stream + 2] * 30, b"", 29))
        for module in (speculator_module, catch_up):
            monkeypatch.setattr(module, "time", self)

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
            plan = self._scheduler.plan(self.pace)
            drafts = self._speculator.draft(plan, self._scheduler, lambda w: 99 * (w.start >= 30))
            self.now += self.step_seconds(plan.rows)
            self._scheduler.commit(plan)
            for work in plan.work:
                right = sum(set(node.guessed_tokens()) == {1} for node in work.draft)
                work.sequence.tokens += [1] * (right + 1)
                settle_draft(self._scheduler.groups, work, right)
                self._scheduler.commit(
                    StepPlan([Work(work.sequence, work.end, work.end + right, range(0))])
                )
                tokens += right + 1
            self._speculator.observe(plan, drafts, self.step_seconds(plan.rows))
        self._scheduler.check()
        self.drafts = [work.draft for work in plan.work]
        return tokens / (self.now - start) * self.step_seconds(len(plan.work)) / len(plan.work)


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


def test_drafts_stop_where_each_row_reads_its_own_experts(monkeypatch):
    simulation = Simulation(monkeypatch, 1, 0)
    simulation.step_seconds = lambda rows: 0.06 * rows**0.7
    simulation.speedup(0.3, 150)
    assert simulation.speedup(0.3, 200) > 0.97
    simulation.speedup(0.97, 200)
    assert simulation.speedup(0.97, 200) > 1.3


class Matcher(Drafter):
    """It finds a long match at every node, which goes on with its `token`."""

    token = 1

    def guess(self, nodes, width):
        return [[Guess(self.token, 0.95)] for _ in nodes]


def test_a_long_match_spares_the_model_while_such_matches_are_right(monkeypatch):
    lookup = Matcher()
    simulation = Simulation(monkeypatch, 1, 0.008, lookup=lookup)
    simulation.guess = Mock(wraps=simulation.guess)
    assert simulation.speedup(0.8, 30) > 3
    simulation.guess.assert_not_called()
    lookup.token = 2
    simulation.speedup(0.8, 20)
    assert simulation.speedup(0.8, 100) > 1.5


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
    simulation.pace = lambda _: 8  # As on a slow machine.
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


@pytest.mark.parametrize(
    "seconds", [lambda rows: math.hypot(0.2, 0.005 * rows), lambda rows: 0.1 * rows**0.7]
)
def test_the_cost_of_a_step_is_learned(seconds):
    cost, random, sizes = StepCost(), Random(0), [1, 2, 5, 40]
    for rows in random.choices(sizes, k=400):
        cost.observe(rows, seconds(rows))
    assert list(map(cost.seconds, sizes)) == pytest.approx(list(map(seconds, sizes)), rel=0.05)


@pytest.mark.parametrize("name", ["spec_draft_length", "spec_tree_width"])
def test_the_shape_of_a_draft_without_speculation_is_reported(tiny, caplog, name):
    with quiet_engine(tiny, speculative_mode="disable", **{name: 2}):
        assert f"{name} has no effect without speculation: it is disabled" in caplog.text


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"speculative_mode": "small_draft"}, "needs a model"),
        ({"speculative_mode": "ngram", "additional_models": ["a/b"]}, "uses no draft model"),
        ({"speculative_mode": "mtp", "additional_models": ["a/b"]}, "uses no draft model"),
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
