"""Gemma 4, Mistral 3, Olmo 3, Cohere, Muse Glimmer and Laguna, in the forms that are published."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
import transformers

from tests.support.checkpoints import edit_json, edit_tensors
from tests.support.executors import load_executor, logits_in_chunks, relative_error
from tests.support.families import FAMILIES
from tokenmill.contracts.errors import ModelLoadError
from tokenmill.ir.weights import unstacked
from tokenmill.models.family import plan_model

TOKENS = list(range(5, 65))
SLIDES, FULL = "sliding_attention", "full_attention"


def sizes(hidden, inner, layers, heads, kv_heads):
    keys = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    values = hidden, inner, layers, heads
    return dict(zip(keys, values, strict=True), num_key_value_heads=kv_heads)


def with_text(model_type, text):
    return {"model_type": model_type, "text_config": text}


GEMMA = {"model_type": "gemma4_text", "global_head_dim": 512, "final_logit_softcapping": 30.0}
GEMMA_E2B = GEMMA | sizes(1536, 6144, 35, 8, 1)
GEMMA_E2B |= {"layer_types": ([SLIDES] * 4 + [FULL]) * 7, "num_kv_shared_layers": 20}
GEMMA_E2B |= {"use_double_wide_mlp": True}
GEMMA_LARGE = GEMMA | {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0}
GEMMA_LARGE |= {"use_bidirectional_attention": "vision", "vocab_size_per_layer_input": 262144}
GEMMA_31B = GEMMA_LARGE | sizes(5376, 21504, 60, 32, 16) | {"num_global_key_value_heads": 4}
GEMMA_26B = GEMMA_LARGE | sizes(2816, 2112, 30, 16, 8) | {"num_global_key_value_heads": 2}
GEMMA_26B |= {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8}
GEMMA_26B |= {"moe_intermediate_size": 704}
COMMAND_R7B = sizes(4096, 14336, 32, 32, 8) | {
    "model_type": "cohere2",
    "vocab_size": 256000,
    "cache_implementation": "hybrid",
    "layer_switch": 4,
    "logit_scale": 0.25,
    "order_of_interleaved_layers": "local_attn_first",
    "position_embedding_type": "rope_gptj",
    "rope_theta": 50000,
    "rotary_pct": 1.0,
    "sliding_window": 4096,
    "sliding_window_pattern": 4,
    "use_embedding_sharing": True,
    "use_gated_activation": True,
    "use_parallel_block": True,
    "use_parallel_embedding": True,
}
LAGUNA_YARN = {"rope_type": "yarn", "rope_theta": 5e5, "factor": 32.0, "beta_fast": 64.0}
LAGUNA_YARN |= {"original_max_position_embeddings": 8192, "partial_rotary_factor": 0.5}
LAGUNA_XS = sizes(2048, 8192, 40, 48, 8) | {
    "model_type": "laguna",
    "vocab_size": 100352,
    "max_position_embeddings": 262144,
    "layer_types": [FULL, SLIDES, SLIDES, SLIDES] * 10,
    "num_attention_heads_per_layer": [48, 64, 64, 64] * 10,
    "gating": "per-head",
    "gating_types": ["per_head"] * 40,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "norm_topk_prob": True,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [0],
    "moe_routed_scaling_factor": 2.5,
    "rope_parameters": {
        FULL: LAGUNA_YARN,
        SLIDES: {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0},
    },
}
MUSE = sizes(6656, 19968, 52, 32, 2) | {"model_type": "muse_glimmer_text", "vocab_size": 202048}
MISTRAL_SMALL = sizes(5120, 32768, 40, 32, 8) | {"model_type": "mistral", "head_dim": 128}
MISTRAL_SMALL |= {"vocab_size": 131072, "rope_theta": 1e9, "sliding_window": None}
PUBLISHED = {
    "Gemma 4 E2B": with_text("gemma4", GEMMA_E2B),
    "Gemma 4 26B-A4B": with_text("gemma4", GEMMA_26B),
    "Gemma 4 31B": with_text("gemma4", GEMMA_31B),
    "Mistral Small 3.1": with_text("mistral3", MISTRAL_SMALL),
    "Muse Glimmer": with_text("muse_glimmer", MUSE),
    "Command R7B": COMMAND_R7B,
    "Laguna XS": LAGUNA_XS,
}


def logits(folder):
    return logits_in_chunks(load_executor(folder), TOKENS, [23, 24])


@pytest.fixture
def copy_of(family_folder, tmp_path):
    return lambda name: shutil.copytree(family_folder(name), tmp_path / "model")


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_has_the_parameters_of_transformers(name, caplog):
    values = PUBLISHED[name]
    specs = unstacked(plan_model(values).weights).values()
    assert not caplog.records
    planned = sum(
        rows * (spec.columns or 1)
        for spec in specs
        for tensor, rows in spec.segments.items()
        if not tensor.startswith("lm_head")
    )
    text = json.loads(json.dumps(values.get("text_config", values)))
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**text))
    assert math.isclose(planned, model.num_parameters(), rel_tol=1e-7)


def test_layers_that_share_a_cache_have_none_and_skip_the_prompt():
    plan = plan_model(PUBLISHED["Gemma 4 E2B"])
    caches = {group.kind: [layer.head_size for layer in group.layers] for group in plan.state}
    assert caches == {"window": [256] * 12, "full": [512] * 3}
    work = {"tokens": 0, "outputs": 0}
    for op in plan.programs["main"].ops:
        for spec in (plan.weights[name] for name, _ in op.products() if "layers" in name):
            work[op.out.rows] += spec.rows * spec.columns
    assert work["tokens"] < 0.3 * sum(work.values())


@pytest.mark.parametrize(
    ("name", "ending", "neutral"),
    [
        ("gemma4", "embed_tokens_per_layer.weight", 0),
        ("gemma4", "per_layer_model_projection.weight", 0),
        ("gemma4", "layer_scalar", 1),
        ("gemma4", "layers.3.self_attn.o_proj.weight", 0),
        ("gemma4 moe", "router.scale", 1),
        ("gemma4 moe", "per_expert_scale", 1),
        ("muse_glimmer", "self_attn.gate_proj.weight", 0),
        ("laguna", "g_proj.weight", 0),
        ("laguna", "e_score_correction_bias", 0),
        ("cohere", "q_norm.weight", 1),
    ],
)
def test_leaving_out_a_tensor_would_be_noticed(family_folder, copy_of, name, ending, neutral):
    folder = copy_of(name)
    edit_tensors(
        folder, lambda own: [t.fill_(neutral) for n, t in own.items() if n.endswith(ending)]
    )
    assert relative_error(logits(folder), logits(family_folder(name))) > 0.02


@pytest.mark.parametrize(
    "change",
    [
        {"qk_scale_factor": 1.0},
        {"output_multiplier": 1.0},
        {"final_logit_softcapping": 100.0},
        {"post_norm_eps": 0.1},
        {"sliding_window": 256},
        {"layer_rope_theta": [1e4] * 4},
    ],
    ids=str,
)
def test_leaving_out_a_feature_of_muse_glimmer_would_be_noticed(family_folder, copy_of, change):
    folder = copy_of("muse_glimmer")
    text = json.loads((folder / "config.json").read_text())["text_config"]
    edit_json(folder / "config.json", text_config=text | change)
    assert relative_error(logits(folder), logits(family_folder("muse_glimmer"))) > 0.02


def test_gemma4_passes_over_the_keys_and_values_of_sharing_layers_only(family_folder, copy_of):
    def add(layer, *modules):
        names = [f"model.layers.{layer}.self_attn.{module}.weight" for module in modules]
        edit_tensors(folder, lambda own: own.update({name: torch.ones(24) for name in names}))

    folder = copy_of("gemma4")
    add(2, "k_proj", "v_proj", "k_norm")
    np.testing.assert_array_equal(logits(folder), logits(family_folder("gemma4")))
    add(1, "v_norm")
    with pytest.raises(ModelLoadError, match=r"unexpected tensor model\.layers\.1\."):
        logits(folder)


def test_olmo3s_one_rope_scaling_is_for_its_full_layers(family_folder, copy_of):
    folder, scaling = copy_of("olmo3"), dict(FAMILIES["olmo3"].settings["rope_parameters"][FULL])
    base = scaling.pop("rope_theta")
    edit_json(folder / "config.json", rope_parameters=None, rope_scaling=scaling, rope_theta=base)
    np.testing.assert_array_equal(logits(folder), logits(family_folder("olmo3")))


def test_mistral3_uses_a_stored_head_whatever_its_config_says(family_folder, copy_of, caplog):
    folder = copy_of("mistral3")
    text = json.loads((folder / "config.json").read_text())["text_config"]
    del text["tie_word_embeddings"]
    edit_json(folder / "config.json", text_config=text, tie_word_embeddings=None)
    np.testing.assert_array_equal(logits(folder), logits(family_folder("mistral3")))
    assert not caplog.records


@pytest.mark.parametrize(
    ("values", "change"),
    [
        (GEMMA_E2B, {"use_bidirectional_attention": "all"}),
        (GEMMA_E2B, {"num_kv_shared_layers": 31}),
        (GEMMA_E2B, {"layer_types": [SLIDES, FULL]}),
        (GEMMA_E2B, {"vocab_size_per_layer_input": 1000}),
        (GEMMA_E2B, {"per_layer_config": {"0": {"head_dim": 128}}}),
        (GEMMA_E2B, {"per_layer_config": {"0": {"sliding_window": 128}}}),
        (COMMAND_R7B, {"order_of_interleaved_layers": "global_attn_first"}),
        (COMMAND_R7B, {"sliding_window": None}),
        (MUSE, {"layer_rope_theta": [123.0] * 52}),
        (LAGUNA_XS, {"gating": False}),
        (LAGUNA_XS, {"moe_apply_router_weight_on_input": True}),
        (LAGUNA_XS, {"num_attention_heads_per_layer": [48]}),
    ],
    ids=lambda value: value.get("model_type") or next(iter(value)),
)
def test_what_would_run_wrongly_is_refused_by_name(values, change):
    with pytest.raises(ModelLoadError, match=next(iter(change))):
        plan_model(values | change)
