"""A model's generation settings give the tokens that transformers generates."""

import shutil

import pytest
import torch
import transformers

from tests.support.checkpoints import edit_json, quiet_engine
from tests.support.recorder import Recorder
from tokenmill import BadRequestError, ModelLoadError

PROMPT, COUNT = [5, 6, 7, 5, 6, 8, 9], 12


def reference(folder, kind=transformers.AutoModelForCausalLM, **options):
    model = kind.from_pretrained(folder)
    output = model.generate(torch.tensor([PROMPT]), do_sample=False, **options)[0].tolist()
    return output[1 if model.config.is_encoder_decoder else len(PROMPT) :]


def generated(folder, **options):
    with quiet_engine(folder) as engine:
        recorder = Recorder(engine)
        engine.completions.create(prompt=PROMPT, temperature=0, seed=0, **options)
        return recorder.tokens(0)


@pytest.fixture(scope="module")
def plain(tiny):
    return reference(tiny, max_new_tokens=COUNT)


LOOP = {"sequence_bias": [[[5], 6.0], [[5, 6], 12.0], [[6, 7], 12.0]]}
ENDING = {"sequence_bias": [[[2], 50.0]]}
SETTINGS = {
    "suppress": lambda plain: {"suppress_tokens": plain[1:4]},
    "begin": lambda plain: {"begin_suppress_tokens": plain[:3]},
    "bad words": lambda plain: {"bad_words_ids": [plain[2:4], [plain[0], plain[2]], [2]]},
    "bias and penalty": lambda _: LOOP | {"repetition_penalty": 1.5},
    "n-grams": lambda _: LOOP | {"no_repeat_ngram_size": 2},
    "n-grams of the prompt": lambda _: LOOP | {"encoder_no_repeat_ngram_size": 3},
    "favoured prompt": lambda _: {"encoder_repetition_penalty": 5.0},
    "min_new_tokens": lambda _: ENDING | {"min_new_tokens": 4, "min_length": 15},
    "min_length": lambda _: ENDING | {"min_length": 10},
    "forced end": lambda _: {"forced_eos_token_id": 2, "min_length": 19},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_tokens_equal_those_of_transformers(tiny_copy, plain, name):
    edit_json(tiny_copy / "generation_config.json", **SETTINGS[name](plain))
    expected = reference(tiny_copy, max_new_tokens=COUNT)
    assert generated(tiny_copy, max_tokens=COUNT) == expected != plain


@pytest.mark.parametrize("has_own_file", [False, True])
def test_settings_in_config_json(tiny_copy, plain, has_own_file):
    edit_json(tiny_copy / "config.json", suppress_tokens=plain[:2])
    if not has_own_file:
        (tiny_copy / "generation_config.json").unlink()
    expected = reference(tiny_copy, max_new_tokens=COUNT)
    assert generated(tiny_copy, max_tokens=COUNT) == expected
    assert (expected == plain) == has_own_file


def test_an_encoder_decoders_lengths(family_folder, tmp_path):
    folder = shutil.copytree(family_folder("t5"), tmp_path / "model")
    settings = {"max_length": 9, "min_length": 9, "forced_eos_token_id": 2}
    settings |= {"no_repeat_ngram_size": 1, "encoder_no_repeat_ngram_size": 2}
    edit_json(folder / "generation_config.json", **settings, **LOOP)
    assert generated(folder) == reference(folder, transformers.AutoModelForSeq2SeqLM)


def test_drafts_keep_to_the_rules(tiny, tiny_copy):
    edit_json(tiny_copy / "generation_config.json", no_repeat_ngram_size=2, forced_eos_token_id=2)
    options = {"prompt": PROMPT, "temperature": 0, "max_tokens": 40, "repeat_last_n": 3}
    options |= {"presence_penalty": 1, "logit_bias": {5: 4, 6: 4, 7: 4}}
    drafting = {"speculative_mode": "small_draft", "additional_models": [str(tiny)]}
    replies = []
    for config in ({"speculative_mode": "disable"}, drafting | {"spec_draft_length": 3}):
        with quiet_engine(tiny_copy, **config) as engine:
            replies.append(engine.completions.create(**options).choices)
    assert replies[0] == replies[1]
    assert replies[0][0].finish_reason == "length"


def test_repeat_last_n_penalizes_only_that_many_tokens(tiny_copy):
    def windowed(last):
        return generated(tiny_copy, max_tokens=COUNT, repetition_penalty=50, repeat_last_n=last)

    penalty = transformers.RepetitionPenaltyLogitsProcessor(50.0)

    def last_three(tokens, scores):
        return penalty(tokens[:, -3:], scores)

    edit_json(tiny_copy / "generation_config.json", sequence_bias=[[[5], 20.0]])
    expected = reference(tiny_copy, max_new_tokens=COUNT, logits_processor=[last_three])
    assert expected.count(5) == 3
    assert windowed(3) == expected
    assert windowed(0) == [5] * COUNT
    assert 5 not in windowed(-1)


def test_the_models_window_leaves_a_callers_penalty_alone(tiny_copy):
    edit_json(tiny_copy / "generation_config.json", sequence_bias=[[[5], 20.0]], repeat_last_n=0)
    assert 5 not in generated(tiny_copy, max_tokens=COUNT, repetition_penalty=50)


def test_what_cannot_be_applied_is_refused(tiny_copy, caplog):
    settings = {"do_sample": True, "eta_cutoff": 0.5, "penalty_alpha": 0.6}
    edit_json(tiny_copy / "generation_config.json", **settings)
    with quiet_engine(tiny_copy) as engine:
        assert "sets eta_cutoff, which is not supported" in caplog.text
        with pytest.raises(BadRequestError, match="sets eta_cutoff.*Give a temperature"):
            engine.completions.create(prompt=PROMPT, max_tokens=1)
        assert engine.completions.create(prompt=PROMPT, max_tokens=1, temperature=1).choices
    edit_json(tiny_copy / "generation_config.json", bad_words_ids=["word"])
    with pytest.raises(ModelLoadError, match="generation_config.json: bad_words_ids"):
        quiet_engine(tiny_copy)
