"""DeepSeek V4 in the form in which it is published, and the size of its cache."""

import shutil

import numpy as np
import pytest
import transformers

from tests.support.checkpoints import edit_json, edit_tensors
from tests.support.executors import load_executor, logits_in_chunks, relative_error
from tests.support.families import FAMILIES
from tests.support.family_entries.frontier import FP4_LEVELS, nearest_fp4
from tokenmill import ModelLoadError
from tokenmill.backends.cpu.state import page_bytes
from tokenmill.ir.state import PAGE_TOKENS
from tokenmill.models.family import plan_model

TOKENS = list(range(5, 65))
FLASH = {
    "model_type": "deepseek_v4",
    "vocab_size": 129280,
    "hidden_size": 4096,
    "num_hidden_layers": 43,
    "num_attention_heads": 64,
    "q_lora_rank": 1024,
    "qk_rope_head_dim": 64,
    "n_routed_experts": 256,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 2048,
    "topk_method": "noaux_tc",
    "max_position_embeddings": 2**20,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
}


def test_the_published_names_keys_and_experts(family_folder, tmp_path):
    def round_experts(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            tensors[name] = FP4_LEVELS[nearest_fp4(tensors[name])]

    def add_next_token_layer(tensors):
        tensors["mtp.0.norm.weight"] = tensors["norm.weight"].clone()

    family = FAMILIES["deepseek_v4"]
    folder = shutil.copytree(family_folder("deepseek_v4"), tmp_path / "model")
    edit_tensors(folder, round_experts)
    expected = family.oracle(folder)(TOKENS).detach().numpy()
    family.prepare_for_gguf(folder)
    edit_tensors(folder, add_next_token_layer)
    actual = logits_in_chunks(load_executor(folder, "reference"), TOKENS, [7, 25])
    assert relative_error(actual, expected) < 5e-3
    # Activations in 8 bits flip a near tie in the router for the odd token.
    errors = abs(logits_in_chunks(load_executor(folder), TOKENS) - expected).max(axis=1)
    assert np.quantile(errors, 0.9) < 0.1


def test_the_cache_grows_by_blocks_and_not_by_tokens():
    (growing,) = (group for group in plan_model(FLASH).state if group.kind == "full")
    # Each sparse layer has 640 values for 4 tokens. A dense one has room for 512 in each page.
    wanted = 2 * (21 * 640 / 4 + 20 * 512 / PAGE_TOKENS)
    assert page_bytes(growing) / PAGE_TOKENS == pytest.approx(wanted, rel=0.02)


def test_transformers_spelling_of_the_published_config_gives_the_same_plan():
    small = FLASH | {"num_hidden_layers": 5, "n_routed_experts": 8}
    respelled = transformers.AutoConfig.for_model(**small).to_dict()
    assert plan_model(respelled).programs == plan_model(small).programs


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scoring_func": "softmax"}, "scoring_func 'softmax' is not supported"),
        ({"layer_types": None, "compress_ratios": [4]}, "compress_ratios must be a list of 3"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "mscale_x": 2}}, "mscale_x 2 is not"),
        ({"o_groups": 3}, "do not fit each other"),
    ],
)
def test_refusals(family_folder, tmp_path, change, message):
    folder = shutil.copytree(family_folder("deepseek_v4"), tmp_path / "model")
    edit_json(folder / "config.json", **change)
    with pytest.raises(ModelLoadError, match=message):
        load_executor(folder)
