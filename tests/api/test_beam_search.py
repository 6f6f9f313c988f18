"""Beam search gives transformers' replies, whatever room the batch and the cache have."""

import shutil
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import transformers

from tests.engine.test_steps_in_flight import ChainingExecutor
from tests.support.checkpoints import edit_json, quiet_engine
from tests.support.faults import Gate, core_of, wait_until
from tokenmill import BadRequestError
from tokenmill.backends.cpu.backend import CpuBackend

PROMPT, COUNT = [*range(5, 25), 5, 6], 24
# A tiny model's end token is too unlikely to end any beam, so a tenth of all tokens are ends.
ENDS = list(range(30, 60))
RULES = {"no_repeat_ngram_size": 2, "min_length": 7, "forced_eos_token_id": 2}
SETTINGS = {
    "plain": {"num_beams": 3},
    "bart-large-cnn's": RULES | {"num_beams": 4, "length_penalty": 2.0, "early_stopping": True},
    "short replies": {"num_beams": 4, "length_penalty": -0.5, "repetition_penalty": 1.3},
    "thorough": RULES | {"num_beams": 2, "length_penalty": 1.2, "early_stopping": "never"},
}


def reference(folder, has_source, **options):
    """The tokens of the two best replies."""
    kind = transformers.AutoModelForSeq2SeqLM if has_source else transformers.AutoModelForCausalLM
    output = kind.from_pretrained(folder).generate(
        torch.tensor([PROMPT]),
        num_return_sequences=2,
        return_dict_in_generate=True,
        output_scores=True,
        **options,
    )
    lengths = (output.beam_indices >= 0).sum(dim=1).tolist()
    start = 1 if has_source else len(PROMPT)
    rows = zip(output.sequences.tolist(), lengths, strict=True)
    return [tokens[start : start + length] for tokens, length in rows]


def token_ids(engine, **options):
    """Each choice's tokens, as the engine delivers them with their log probabilities."""
    tokens = defaultdict(list)
    loop = engine._slot.get().loop

    def submit(request, deliver, real=loop.submit):
        def record(updates):
            for delta in (delta for update in updates for delta in update.deltas):
                tokens[delta.index] += [one.token for one in delta.logprobs]
            return deliver(updates)

        return real(request, record)

    with mock.patch.object(loop, "submit", submit):
        engine.completions.create(prompt=PROMPT, logprobs=0, **options)
    return [tokens[index] for index in sorted(tokens)]


@pytest.fixture
def configured(family_folder, tmp_path):
    def make(family, **settings):
        folder = shutil.copytree(family_folder(family), tmp_path / family)
        edit_json(folder / "generation_config.json", **settings)
        return folder

    return make


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("family", ["bart", "t5"])
def test_an_encoder_decoder_searches_as_its_config_says(configured, family, name):
    forced = {"forced_bos_token_id": 4} if family == "bart" else {}
    folder = configured(family, **SETTINGS[name], **forced, eos_token_id=[2, *ENDS])
    expected = reference(folder, True, max_new_tokens=COUNT + len(forced))
    expected = [tokens[len(forced) :] for tokens in expected]
    with quiet_engine(folder) as engine:
        assert token_ids(engine, max_tokens=COUNT, n=2) == expected


@pytest.mark.parametrize("family", ["mistral", "qwen3_next"])
def test_a_decoder_searches_when_a_request_asks(configured, family):
    folder = configured(family)
    expected = reference(folder, False, max_new_tokens=COUNT, num_beams=3, do_sample=False)
    with quiet_engine(folder) as engine:
        assert token_ids(engine, max_tokens=COUNT, n=2, num_beams=3) == expected
        assert token_ids(engine, max_tokens=COUNT, temperature=0) != expected[:1]


@pytest.mark.parametrize(
    ("room", "chains"),
    [
        ({"max_num_sequence": 1}, False),
        ({"max_num_sequence": 3}, True),
        ({"max_total_sequence_length": 96, "prefill_chunk_size": 13}, False),
        ({"max_total_sequence_length": 160, "kv_cache_host_size": "16MB"}, True),
        ({"prefix_cache_mode": "disable", "speculative_mode": "ngram"}, False),
    ],
)
def test_any_room_and_load_give_the_same_bits(family_folder, monkeypatch, room, chains):
    def reply(number):
        prompt, beams = PROMPT[number:], 1 + number % 5
        options = {"max_tokens": COUNT, "logprobs": 2, "ignore_eos": True, "temperature": 0}
        return engine.completions.create(prompt=prompt, num_beams=beams, **options).choices

    with quiet_engine(family_folder("t5")) as engine:
        expected = list(map(reply, range(7)))
    if chains:
        load = CpuBackend.load
        monkeypatch.setattr(CpuBackend, "load", lambda *given: ChainingExecutor(load(*given)))
    room = {"speculative_mode": "disable", **room}
    with quiet_engine(family_folder("t5"), **room) as engine, ThreadPoolExecutor(7) as pool:
        assert list(pool.map(reply, range(7))) == expected
        scheduler = core_of(engine).scheduler
        assert not scheduler.running
        scheduler.check()


def test_each_beam_takes_one_row_a_step_and_an_abort_frees_all(family_folder):
    options = {"prompt": PROMPT, "num_beams": 4, "max_tokens": COUNT, "ignore_eos": True}
    with quiet_engine(family_folder("t5")) as engine:
        core, rows = core_of(engine), []
        step = core._executor.step
        core._executor.step = lambda batch, how: rows.append(len(batch.tokens)) or step(batch, how)
        engine.completions.create(**options)
        assert len(rows) <= COUNT + 2
        assert sum(rows) <= 4 * COUNT + 4

        gate = Gate(engine)
        with ThreadPoolExecutor() as pool:
            future = pool.submit(engine.completions.create, **options, request_id="r")
            gate.allow(5)
            wait_until(lambda: gate.is_spent)
            engine.abort("r")
            gate.open()
            assert future.result().choices[0].finish_reason == "abort"
        assert not any([core.scheduler.running, core.scheduler.waiting, core.has_work])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"temperature": 0.7}, "a temperature"),
        ({"n": 4}, "more choices"),
        ({"logit_bias": {5: 1}}, "logit_bias"),
        ({"presence_penalty": -1}, "favours"),
        ({"response_format": {"type": "regex", "regex": "a+"}}, "a format"),
    ],
)
def test_the_models_search_gives_way_to_an_option_and_a_requests_is_refused(
    configured, options, cause
):
    options = {"prompt": PROMPT, "max_tokens": 6, "seed": 1, **options}
    with quiet_engine(configured("bart", num_beams=3)) as engine:
        plain = engine.completions.create(**options, num_beams=1)
        assert engine.completions.create(**options).choices == plain.choices
        with pytest.raises(BadRequestError, match=f"num_beams cannot be used with .*{cause}"):
            engine.completions.create(**options, num_beams=3)
        with pytest.raises(BadRequestError, match="length_penalty needs a beam search"):
            engine.completions.create(**options, length_penalty=2)


def test_several_prompts_search_apart_and_their_beams_are_bounded(family_folder):
    prompts, options = [PROMPT, PROMPT[3:], PROMPT], {"num_beams": 3, "n": 2, "max_tokens": 8}
    with quiet_engine(family_folder("t5"), max_num_sequence=4) as engine:
        create = engine.completions.create
        alone = [one.text for prompt in prompts for one in create(prompt=prompt, **options).choices]
        assert [one.text for one in create(prompt=prompts, **options).choices] == alone
        for penalty in (-10, 10):
            assert create(prompt=PROMPT, length_penalty=penalty, **options).choices
        with pytest.raises(BadRequestError, match="num_beams times the number of prompts"):
            create(prompt=[PROMPT] * 65, num_beams=16)
