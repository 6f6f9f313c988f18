"""Each family's features matter to its test, and it works with all that the engine has."""

import math
import shutil

import numpy as np
import pytest
import torch
import transformers

from tests.parallel.test_sharding import run_tokens, sharded_logits
from tests.support.checkpoints import edit_json, quiet_engine
from tests.support.executors import load_executor, one_sequence, pooled_outputs, relative_error
from tests.support.families import FAMILIES
from tests.support.tokenizers import CORPUS
from tokenmill.ir.weights import unstacked
from tokenmill.loading.checkpoints import open_model
from tokenmill.models.family import plan_model

DECODERS = [name for name, own in FAMILIES.items() if own.kind == "CausalLM"]
ABLATIONS = [(name, feature) for name, own in FAMILIES.items() for feature in own.ablations]
TOKENS = list(range(5, 65))


def outputs(folder):
    with quiet_engine(folder) as engine:
        if engine._slot.get().plan.pooling is not None:
            return pooled_outputs(engine, CORPUS[:2])
    return load_executor(folder).forward(one_sequence(TOKENS)).copy()


@pytest.mark.parametrize(("name", "feature"), ABLATIONS)
def test_leaving_out_a_feature_would_be_noticed(family_folder, tmp_path, name, feature):
    without = shutil.copytree(family_folder(name), tmp_path / "model")
    edit_json(without / "config.json", **FAMILIES[name].ablations[feature])
    assert relative_error(outputs(without), outputs(family_folder(name))) > 0.02


@pytest.mark.slow
@pytest.mark.parametrize("name", [n for n, own in FAMILIES.items() if own.full_size])
def test_the_full_size_has_the_parameters_of_transformers(name):
    family = FAMILIES[name]
    config = transformers.AutoConfig.for_model(family.model_type)
    with torch.device("meta"):
        model = family.auto_class.from_config(config)
    specs = unstacked(plan_model(config.to_dict()).weights).values()
    tensors = {n: rows * (spec.columns or 1) for spec in specs for n, rows in spec.segments.items()}
    # A plan also counts small buffers, such as a router's correction bias.
    assert math.isclose(sum(tensors.values()), model.num_parameters(), rel_tol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", DECODERS)
def test_torch_ranks_and_quantizing_agree_with_the_cpu(family_folder, name):
    folder = family_folder(name)
    expected = run_tokens(load_executor(folder))
    assert relative_error(run_tokens(load_executor(folder, "torch-cpu"), [20, 21]), expected) < 5e-3
    model = open_model(str(folder))
    assert relative_error(sharded_logits(model.plan, model.weights, 2)[0], expected) < 5e-3
    errors = run_tokens(load_executor(folder, quantization="q8")) - expected
    assert np.median(abs(errors)) < 0.05 * np.median(abs(expected))


@pytest.mark.slow
@pytest.mark.parametrize("name", DECODERS)
def test_drafts_and_the_host_tier_change_no_bit(family_folder, name):
    request = {"prompt": TOKENS, "max_tokens": 30, "seed": 1, "logprobs": 2, "ignore_eos": True}
    request["logit_bias"] = dict.fromkeys(("40", "41"), 50)  # The reply then repeats itself.
    with quiet_engine(family_folder(name), speculative_mode="disable") as engine:
        expected = engine.completions.create(**request).choices
    # By default a model's own head would draft, and one with random weights is never right.
    options = {"speculative_mode": "ngram", "spec_draft_length": 3, "kv_cache_host_size": "64MB"}
    with quiet_engine(family_folder(name), **options) as engine:
        assert engine.completions.create(**request).choices == expected
        assert engine.metrics()["accepted_draft_tokens_sum"] > 0
        engine.reset()
        assert engine.completions.create(**request).choices == expected
        assert engine.metrics()["restored_pages_sum"] > 0
