"""Latent and sparse attention, and the forms in which those models are published."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

from tests.api.test_lora import adapted, make_adapter
from tests.parallel.test_sharding import sharded_logits, whole_logits
from tests.support.checkpoints import edit_json, edit_tensors
from tests.support.executors import load_executor, logits_in_chunks, one_sequence, relative_error
from tests.support.families import FAMILIES
from tests.support.quantized import to_fp8
from tests.workbench.test_conversion import convert
from tokenmill import ModelLoadError
from tokenmill.backends.cpu import state as cpu_state
from tokenmill.backends.reference import attention as reference_attention
from tokenmill.backends.reference import sparse as reference_sparse
from tokenmill.backends.torch import state as torch_state
from tokenmill.contracts.layouts import GgufHeader
from tokenmill.ir.ops.attention import Attention
from tokenmill.ir.ops.grouped_linear import GroupedLinear
from tokenmill.ir.ops.indexer import Indexer
from tokenmill.ir.ops.rotation import Rotation
from tokenmill.ir.ops.router import Router
from tokenmill.ir.state import PAGE_TOKENS
from tokenmill.loading.checkpoints import open_model
from tokenmill.models.config import Overrides
from tokenmill.models.family import plan_model
from tokenmill.models.latent_attention import latent_from_gguf
from tokenmill.parallel.sharding import shard_of

TOKENS = list(range(5, 45))


def config_of(model_type, **changes):
    return transformers.AutoConfig.for_model(model_type).to_dict() | changes


def operations(plan, kind):
    return [op for op in plan.programs["main"].ops if isinstance(op, kind)]


@pytest.mark.parametrize("state", [cpu_state, torch_state], ids=["cpu", "torch"])
@pytest.mark.parametrize(("model_type", "values"), [("deepseek_v3", 576), ("deepseek_v32", 704)])
def test_the_cache_holds_one_latent_and_one_rotary_key(state, model_type, values):
    """V3.2 adds its indexer's key of 128. The CPU pads a whole page by less than 2 KB."""
    (group,) = plan_model(config_of(model_type)).state
    assert 0 <= state.page_bytes(group) - 61 * PAGE_TOKENS * values * 2 < 2048


def test_the_published_form_of_a_config_is_read_whole(caplog):
    """DeepSeek-V2-Lite has its older keys, and the parameters that its page on the hub counts."""
    yarn = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
    yarn |= {"beta_fast": 32, "beta_slow": 1, "mscale": 0.707, "mscale_all_dim": 0.707}
    config = {
        "model_type": "deepseek_v2",
        "vocab_size": 102400,
        "max_position_embeddings": 163840,
        "hidden_size": 2048,
        "intermediate_size": 10944,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "q_lora_rank": None,
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1408,
        "moe_layer_freq": 1,
        "first_k_dense_replace": 1,
        "scoring_func": "softmax",
        "topk_method": "greedy",
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": False,
        "routed_scaling_factor": 1.0,
        "hidden_act": "silu",
        "aux_loss_alpha": 0.001,
        "seq_aux": True,
        "rope_theta": 10000,
        "rope_scaling": yarn,
    }
    plan = plan_model(config)
    specs = plan.weights.values()
    assert sum(s.rows * (s.columns or 1) * (s.members or 1) for s in specs) == 15_706_484_224
    assert operations(plan, Attention)[0].style.scale == pytest.approx(0.114721, rel=1e-5)
    assert operations(plan, Rotation)[0].scale == 1
    assert not caplog.records


def test_a_model_without_experts_may_keep_the_routers_keys(caplog):
    assert not operations(plan_model(config_of("deepseek_v3", num_hidden_layers=3)), Router)
    assert not caplog.records


def test_experts_may_be_in_every_other_layer():
    """DeepSeek's own code reads this key, and transformers does not."""
    plan = plan_model(config_of("deepseek_v3", num_hidden_layers=7, moe_layer_freq=2))
    assert [op.bias.split(".")[2] for op in operations(plan, Router)] == ["4", "6"]


@pytest.mark.parametrize(
    "schedule",
    [{"index_topk_freq": 4, "index_skip_topk_offset": 3}, {"index_topk_pattern": "FSSF" * 3}],
)
def test_indexers_lie_in_the_layers_that_transformers_gives_them(schedule):
    given = {"num_hidden_layers": 12} | schedule
    theirs = transformers.AutoConfig.for_model("glm_moe_dsa", **given)
    plan = plan_model(theirs.to_dict() | {"indexer_types": None} | schedule)
    makers = {op.out: number for number, op in enumerate(operations(plan, Indexer))}
    expected = np.cumsum([kind == "full" for kind in theirs.indexer_types]) - 1
    assert [makers[op.mask_input] for op in operations(plan, Attention)] == expected.tolist()


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("deepseek_v3", {"scoring_func": "tanh"}, "scoring_func 'tanh' is not supported"),
        ("deepseek_v3", {"topk_method": "best"}, "topk_method 'best' is not supported"),
        ("deepseek_v3", {"n_group": 7}, "7 groups do not divide 256 experts"),
        ("deepseek_v3", {"first_k_dense_replace": -1}, "first_k_dense_replace must be"),
        ("deepseek_v3", {"kv_lora_rank": 2**30}, "size of heads must be up to 8192"),
        ("glm4_moe_lite", {"mlp_layer_types": ["dense"]}, "has 1 entries for 47 layers"),
        ("glm_moe_dsa", {"indexer_types": ["shared"] * 78}, "first layer needs an indexer"),
        ("minimax_m2", {"qk_norm_type": "per_head"}, "qk_norm_type 'per_head' is not supported"),
        ("minimax_m2", {"attn_type_list": [0] * 62}, "attn_type_list .* is not supported"),
    ],
)
def test_a_config_that_would_run_wrongly_is_refused(model_type, changes, message):
    with pytest.raises(ModelLoadError, match=message):
        plan_model(config_of(model_type, **changes))


def test_sparse_attention_refuses_a_window():
    with pytest.raises(ModelLoadError, match="takes no sliding window"):
        plan_model(config_of("deepseek_v32"), overrides=Overrides(sliding_window=64))


@pytest.mark.parametrize(
    ("layers", "experts", "stated", "groups"),
    [
        (61, 256, None, (8, 4)),
        (60, 160, None, (8, 3)),
        (61, 384, None, (1, 1)),
        (61, 256, 1, (1, 1)),
    ],
)
def test_early_gguf_files_get_their_models_groups(layers, experts, stated, groups):
    sizes = {"attention.key_length": 192, "attention.value_length": 128, "rope.dimension_count": 64}
    header = GgufHeader(sizes | ({"expert_group_count": stated} if stated else {}), {}, None)
    config = {"num_hidden_layers": layers, "num_experts": experts, "rope_scaling": None}
    found = latent_from_gguf(header, config)
    assert (found["n_group"], found["topk_group"]) == groups


@pytest.mark.parametrize("name", ["deepseek_v32", "glm_moe_dsa"])
def test_every_choice_is_that_of_transformers_if_the_cache_rounds_nothing(
    family_folder, monkeypatch, name
):
    """Half floats may swap two nearly equal scores, and a token then sees another place."""
    for module in (reference_attention, reference_sparse):
        monkeypatch.setattr(module, "as_cached", lambda values, *format: values)
    folder, tokens = family_folder(name), np.random.default_rng(1).integers(3, 390, 120).tolist()
    with torch.no_grad():
        expected = FAMILIES[name].oracle(folder)(tokens).numpy()
    logits = logits_in_chunks(load_executor(folder, "reference"), tokens, [19, 50, 51])
    assert relative_error(logits, expected) < 2e-5


def test_a_converted_file_holds_the_absorbed_matrices(family_folder, tmp_path):
    paths = convert(family_folder("glm_moe_dsa"), tmp_path, "f32"), family_folder("glm_moe_dsa")
    np.testing.assert_array_equal(*(logits_in_chunks(load_executor(p), TOKENS) for p in paths))


@pytest.mark.parametrize("name", ["deepseek_v2 lite", "deepseek_v32"])
def test_ranks_share_the_heads(family_folder, name):
    model = open_model(str(family_folder(name)))
    shard = shard_of(model.plan, model.weights, 0, 4).plan
    assert [op.groups for op in operations(shard, GroupedLinear)] == [1] * 4
    logits, _ = sharded_logits(model.plan, model.weights, 4)
    assert relative_error(logits, whole_logits(model.plan, model.weights)) < 2e-3


def test_fp8_blocks_that_straddle_heads(family_folder, tmp_path):
    """Kimi K2.5 keeps its quantization settings in its text config."""
    folder = shutil.copytree(family_folder("kimi_k25"), tmp_path / "model")

    def drop_the_tower(tensors):
        for name in [name for name in tensors if not name.startswith("language_model.")]:
            del tensors[name]

    edit_tensors(folder, drop_the_tower)
    stored = to_fp8(folder, torch.float8_e4m3fn, (64, 32))
    config = json.loads((folder / "config.json").read_text())
    text = config["text_config"] | {"quantization_config": config["quantization_config"]}
    edit_json(folder / "config.json", text_config=text, quantization_config=None)

    weights = open_model(str(folder)).weights
    (keys,), (values,) = (
        weights.parts(f"model.layers.0.self_attn.{half}_b_proj.weight") for half in "kv"
    )
    whole = next(stored[name] for name in stored if ".0.self_attn.kv_b_proj" in name)
    by_head = whole.reshape(4, 32 + 48, 64)
    assert values.format.codes == "e4m3"
    np.testing.assert_array_equal(next(values.slabs()).dequantize(), np.vstack(by_head[:, 32:]))
    # Tensor parallelism reads such sections, which need not be whole heads.
    section = next(keys.section(40, 150)).dequantize()
    expected = np.vstack(by_head[:, :32].transpose(0, 2, 1))[40:150]
    np.testing.assert_allclose(section, expected, rtol=1e-3, atol=1e-7)


def test_calibration_sees_the_inputs_of_every_head(family_folder):
    seen = {}
    load_executor(family_folder("deepseek_v3")).watch(one_sequence(TOKENS), seen.setdefault)
    shapes = [seen[f"model.layers.0.self_attn.{half}_b_proj.weight"].shape for half in "kv"]
    assert shapes == [(4 * len(TOKENS), 32), (4 * len(TOKENS), 64)]


def test_a_q8_cache_of_latents(family_folder):
    folder = family_folder("deepseek_v2 lite")
    exact, rounded = (
        logits_in_chunks(load_executor(folder, cache=cache), TOKENS, [20])
        for cache in ("f16", "q8")
    )
    assert 0 < np.median(abs(rounded - exact)) < 0.02 * np.median(abs(exact))


def test_an_adapter_of_the_absorbed_matrix_is_refused(family_folder, tmp_path):
    name = "deepseek_v2 lite"
    make_adapter(family_folder(name), tmp_path, name, target_modules=["q_proj", "kv_b_proj"])
    with pytest.raises(ModelLoadError, match=r"kv_b_proj.* adapts no layer"):
        adapted(family_folder(name), tuned=tmp_path)
