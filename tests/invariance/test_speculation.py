"""No draft, however good or bad, changes a reply."""

import functools
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from random import Random
from unittest.mock import Mock

import pytest
import transformers

from tests.api.test_lora import make_adapter
from tests.invariance.test_replies import random_requests
from tests.support.checkpoints import VOCABULARY, make_checkpoint, quiet_engine
from tests.support.faults import core_of
from tests.support.heads import KINDS
from tokenmill import Engine, EngineConfig
from tokenmill.engine.speculation.drafter import Drafter, Guess
from tokenmill.scheduler.draft_pages import settle_draft
from tokenmill.scheduler.draft_tree import confirmed_nodes

LARGER_SMOL = "HuggingFaceTB/SmolLM2-360M-Instruct"
TIGHT = {"max_total_sequence_length": 160, "prefill_chunk_size": 13, "max_num_sequence": 4}
OTHER_RECURRENT_FAMILIES = ["granitemoehybrid", "nemotron_h_moe", "lfm2", "lfm3", "rwkv5", "rwkv7"]
OTHER_RECURRENT_FAMILIES += ["deepseek_v4", "qwen4_exp"]
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 9},
        "sizes": {"items": {"enum": [1, 22]}, "type": "array"},
    },
    "required": ["name", "sizes"],
}
FORMATS = [None, None, {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}]


def varied_requests(count):
    random = Random(0)
    requests = random_requests(random, count)
    for request in requests:
        request["logprobs"] = random.choice([None, 2])
        if format := random.choice(FORMATS):
            request |= {"response_format": format, "stop": None}
        elif random.random() < 0.4:
            request["min_tokens"] = random.randint(0, request["max_tokens"])
            request["logit_bias"] = {"2": 6}
        elif random.random() < 0.7:  # The reply then repeats itself.
            request["logit_bias"] = dict.fromkeys(("40", "41", "42"), 12)
    return requests


def replies(engine, requests, callers=8):
    def reply(request):
        response = engine.completions.create(**request)
        return response.choices, response.usage.completion_tokens

    with ThreadPoolExecutor(callers) as pool:
        answers = list(pool.map(reply, requests))
    core_of(engine).scheduler.check()
    assert engine.metrics()["kv_cache_used_tokens"] == 0
    return answers


def record_texts(engine):
    """Fills a mapping from each choice's seed and prompt to all its tokens."""
    core, texts = core_of(engine), {}
    real_retire = core._retire

    def retire(generation, choice):
        texts[choice._seed, tuple(choice.prompt.tokens)] = choice.sequence.tokens
        real_retire(generation, choice)

    core._retire = retire
    return texts


def plain_replies(engine, requests):
    texts = record_texts(engine)
    with engine:
        return replies(engine, requests, 1), texts


class Oracle(Drafter):
    """A drafter that knows the replies, and tells the truth as often as it is told to."""

    def __init__(self, engine, texts, honesty):
        self._core, self._texts, self._honesty = core_of(engine), texts, honesty
        self._random = Random(0)
        self._core._speculator._lookup.drafter = self

    def guess(self, nodes, width):
        return [self._guesses(node, width) for node in nodes]

    def _guesses(self, node, width):
        """The truth may have any rank."""
        choice = self._core._choices[node.sequence]
        text = self._texts[choice._seed, tuple(choice.prompt.tokens)]
        truth = [*text, *[2] * 40][node.position + 1]
        tokens = [(truth + step) % VOCABULARY for step in self._random.sample(range(1, 99), width)]
        if self._random.random() < self._honesty:
            tokens[self._random.randrange(width)] = truth
        return [Guess(token, 0.9) for token in tokens]


@pytest.fixture
def accepted_forks(monkeypatch):
    """Has, for each accepted draft, the number of times that its path leaves a branch."""
    counts = []

    def settle(groups, work, confirmed):
        if path := list(islice(confirmed_nodes(work.draft), confirmed)):
            counts.append(sum(node.is_fork for node in path))
        settle_draft(groups, work, confirmed)

    monkeypatch.setattr("tokenmill.engine.core.settle_draft", settle)
    return counts


@pytest.fixture(scope="module")
def plain():
    @functools.cache
    def run(folder):
        requests = varied_requests(24)
        if "t5" in (folder / "config.json").read_text():
            requests = [request | {"echo": False} for request in requests]
        engine = quiet_engine(folder, quantization="q8", speculative_mode="disable")
        return requests, *plain_replies(engine, requests)

    return run


@pytest.mark.parametrize(
    ("family", "honesty"),
    [
        ("llama", 0),
        ("llama", 1),
        *((family, 0.7) for family in ("llama", "mistral", "gemma3", "t5", "qwen3_next", "rwkv6")),
    ],
)
def test_right_and_wrong_drafts_under_pressure(family_folder, plain, family, honesty):
    folder = family_folder(family)
    requests, expected, texts = plain(folder)
    with quiet_engine(folder, quantization="q8", spec_draft_length=5, **TIGHT) as engine:
        Oracle(engine, texts, honesty)
        assert replies(engine, requests) == expected
        metrics = engine.metrics()
    accepted, drafted = metrics["accepted_draft_tokens_sum"], metrics["draft_tokens_sum"]
    assert drafted > 100
    if honesty == 0.7:
        assert 0.2 * drafted < accepted < 0.8 * drafted
    else:
        assert accepted / drafted == pytest.approx(honesty, abs=0.15)
    assert metrics["preemptions_sum"] > 0 or family in ("mistral", "rwkv6")


@pytest.mark.parametrize(
    ("family", "length", "width"),
    [("llama", 4, 2), ("llama", 0, 3), ("mistral", 3, 3), ("gemma3", 4, 2), ("t5", 3, 2)],
)
def test_trees_under_pressure(family_folder, plain, accepted_forks, family, length, width):
    folder = family_folder(family)
    requests, expected, texts = plain(folder)
    # A tree takes its rows from the chunk, so the usual tight one would leave it few branches.
    options = TIGHT | {"prefill_chunk_size": 40, "max_total_sequence_length": 208}
    options |= {"spec_draft_length": length, "spec_tree_width": width}
    with quiet_engine(folder, quantization="q8", **options) as engine:
        Oracle(engine, texts, 0.9)
        if not length:  # Which nodes pay must not depend on this machine's speed.
            core_of(engine)._speculator._cost.seconds = lambda rows: 1 + rows / 100
        assert replies(engine, requests) == expected
        assert engine.metrics()["preemptions_sum"] > 0 or family == "mistral"
    assert sum(count > 0 for count in accepted_forks) > 20


@pytest.mark.parametrize("source", ["device", "tier"])
@pytest.mark.parametrize("cache", ["f16", "q8"])
def test_the_cache_holds_only_the_accepted_branches(tiny, accepted_forks, cache, source):
    """A second prompt is the first with its reply, so it reads the pages that trees have filled."""
    scored = {"temperature": 0, "ignore_eos": True, "logprobs": 2}
    first = {"prompt": list(range(5, 26)), "max_tokens": 90, "seed": 1, **scored}
    (expected,), texts = plain_replies(
        quiet_engine(tiny, speculative_mode="disable", kv_cache_dtype=cache), [first]
    )
    second = {"prompt": next(iter(texts.values())), "max_tokens": 1, **scored}
    with quiet_engine(tiny, speculative_mode="disable", kv_cache_dtype=cache) as engine:
        uncached = engine.completions.create(**second)
    options = {"spec_draft_length": 4, "spec_tree_width": 2, "kv_cache_host_size": "8MB"}
    with quiet_engine(tiny, kv_cache_dtype=cache, **options) as engine:
        Oracle(engine, texts, 0.9)
        assert replies(engine, [first]) == [expected]
        if source == "tier":
            engine.reset()
        cached = engine.completions.create(**second)
    assert cached.choices == uncached.choices
    assert cached.usage.prompt_tokens_details.cached_tokens == (96 if source == "tier" else 110)
    assert sum(accepted_forks) > 10
    assert max(accepted_forks) > 1


@pytest.fixture(scope="module")
def four_layers(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("four"), num_hidden_layers=4)


@pytest.mark.parametrize(
    ("window", "width"),
    [
        (None, 1),
        (20, 2),
        pytest.param(20, 1, marks=pytest.mark.slow),
        pytest.param(None, 3, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("source", ["ngram", "small", "itself", *KINDS])
def test_every_mode(four_layers, tiny, tmp_path, source, window, width):
    options = {
        "quantization": "q4",
        "sliding_window_size": window,
        "attention_sink_size": window and 3,
    }
    requests = varied_requests(14)
    expected, _ = plain_replies(
        quiet_engine(four_layers, speculative_mode="disable", **options), requests
    )
    models = {"ngram": [], "small": [tiny], "itself": [four_layers]}.get(source)
    if models is None:
        models = [
            KINDS[source](transformers.AutoModelForCausalLM.from_pretrained(four_layers)).save(
                tmp_path
            )
        ]
    options |= {"additional_models": models, "spec_draft_length": 4, "spec_tree_width": width}
    with quiet_engine(four_layers, **options, **TIGHT) as engine:
        assert replies(engine, requests) == expected
        assert engine.metrics()["draft_tokens_sum"] > 0


def test_a_hybrid_model_takes_a_draft_model_and_cuts_its_trees_to_chains(
    family_folder, plain, tiny, caplog
):
    folder = family_folder("qwen3_next")
    requests, expected, _ = plain(folder)
    options = {"additional_models": [tiny], "spec_draft_length": 3, "spec_tree_width": 2}
    with quiet_engine(folder, quantization="q8", **options, **TIGHT) as engine:
        assert replies(engine, requests[:8]) == expected[:8]
        assert engine.metrics()["draft_tokens_sum"] > 50
    assert "spec_tree_width has no effect" in caplog.text


@pytest.mark.parametrize(
    "family",
    [
        "qwen3_5",
        *(pytest.param(name, marks=pytest.mark.slow) for name in OTHER_RECURRENT_FAMILIES),
    ],
)
def test_recurrent_models_draft_by_default_within_their_pages(family_folder, family):
    folder, requests = family_folder(family), varied_requests(6)
    expected, texts = plain_replies(quiet_engine(folder, speculative_mode="disable"), requests)
    with quiet_engine(folder) as engine:
        Oracle(engine, texts, 0.9)
        core = core_of(engine)
        # Which nodes pay must not depend on this machine's speed.
        core._speculator._cost.seconds = lambda rows: 1 + rows / 100
        core._speculator.observe = Mock(wraps=core._speculator.observe)
        assert replies(engine, requests) == expected
        plans = [call.args[0] for call in core._speculator.observe.call_args_list]
        assert engine.metrics()["accepted_draft_tokens_sum"] > 20
    assert 4 <= max(sum(len(work.draft) for work in plan.work) for plan in plans) <= 8


@pytest.mark.parametrize("width", [1, 2])
def test_with_adapters(tiny, tmp_path, width):
    make_adapter(tiny, tmp_path)
    requests = [
        r | {"model": "tuned" if n % 2 else None} for n, r in enumerate(varied_requests(10))
    ]

    def engine_with(**config):
        config = EngineConfig(verbose=False, **config)
        return Engine(tiny, engine_config=config, lora={"tuned": tmp_path})

    expected, texts = plain_replies(engine_with(speculative_mode="disable"), requests)
    with engine_with(spec_draft_length=3, spec_tree_width=width) as engine:
        Oracle(engine, texts, 0.8)
        assert replies(engine, requests) == expected
        assert engine.metrics()["accepted_draft_tokens_sum"] > 20


def test_a_real_model_quotes_with_few_steps(smol_folder):
    text = "The committee met on Tuesday to weigh the harbour plan, and put off its vote. " * 3
    request = {"prompt": text, "max_tokens": 40, "temperature": 0, "logprobs": 1}
    with quiet_engine(smol_folder, speculative_mode="disable") as engine:
        expected = engine.completions.create(**request).choices
    with quiet_engine(smol_folder, spec_draft_length=4) as engine:
        assert engine.completions.create(**request).choices == expected
        assert engine.metrics()["accepted_draft_tokens_sum"] > 20


@pytest.mark.slow
def test_a_real_model_samples_the_same_from_a_tree(smol_folder, smol, accepted_forks):
    """The model drafts for itself. A sample is often its second guess, which a line lacks."""
    request = {"prompt": "Once upon a time", "max_tokens": 24, "seed": 3, "logprobs": 2}
    request |= {"temperature": 0.7, "frequency_penalty": 0.3}
    options = {"additional_models": [smol_folder], "spec_draft_length": 2, "spec_tree_width": 2}
    with quiet_engine(smol_folder, **options) as engine:
        ((choices, _),) = replies(engine, [request])
    assert any(accepted_forks)
    assert choices == smol.completions.create(**request).choices


@pytest.mark.slow
def test_a_tree_from_a_real_draft_model_saves_steps(smol_folder):
    prompts = ["The sky is blue because", "Once upon a time", "def is_prime(number):"]
    requests = [
        {"prompt": prompt, "max_tokens": 32, "temperature": temperature, "seed": 1, "logprobs": 2}
        for prompt in prompts
        for temperature in (0, 0.7)
    ]
    with quiet_engine(LARGER_SMOL, quantization="q8", speculative_mode="disable") as engine:
        expected = replies(engine, requests)
    accepted = []
    for width in (1, 3):
        options = {"additional_models": [smol_folder], "spec_draft_length": 2, "quantization": "q8"}
        with quiet_engine(LARGER_SMOL, spec_tree_width=width, **options) as engine:
            assert replies(engine, requests, 1) == expected
            accepted.append(engine.metrics()["accepted_draft_tokens_sum"])
    assert accepted[1] > accepted[0]
