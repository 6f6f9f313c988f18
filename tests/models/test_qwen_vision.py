"""Qwen2.5-VL, Qwen3-VL and Qwen3.5 with pictures."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from tests.api.test_fine_tunes import fine_tune
from tests.api.test_lora import adapted
from tests.support.checkpoints import edit_json, edit_tensors, quiet_engine
from tests.support.commands import tokenmill
from tests.support.families import FAMILIES
from tests.support.faults import core_of
from tests.support.images import noise
from tests.support.seeing import CONVERSATIONS, ask, assert_agrees, scores
from tests.support.tiny_models import IMAGE
from tests.support.tokenizers import CORPUS
from tokenmill import BadRequestError, EngineConfig, ModelLoadError
from tokenmill.engine.speculation.drafter import Guess
from tokenmill.loading.load import prepare_model
from tokenmill.loading.options import LoadOptions
from tokenmill.loading.sizing import MemoryQuota
from tokenmill.models.config import Overrides
from tokenmill.models.family import plan_model

DENSE = ["qwen2_5_vl", "qwen3_vl", "qwen3_5 with pictures"]
EXPERTS = ["qwen3_vl_moe", "qwen3_5_moe with pictures"]
ONE_QUICKLY = [
    name if name == "qwen3_vl" else pytest.param(name, marks=pytest.mark.slow) for name in DENSE
]
_PAD = "<|image_pad|>"


def processor_of(family, folder):
    """transformers' own wrapper needs torchvision for videos, so this repeats the placeholders."""
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))

    def inputs_of(text, pictures):
        inputs = family.image_processor(pictures, return_tensors="pt")
        first, *others = text.split(_PAD)
        for grid, other in zip(inputs["image_grid_thw"], others, strict=True):
            first += _PAD * (int(grid.prod()) // 4) + other
        tokens = torch.tensor([tokenizer.encode(first)])
        return {**inputs, "input_ids": tokens, "mm_token_type_ids": (tokens == IMAGE).int()}

    return inputs_of


@pytest.mark.parametrize(
    ("name", "device"),
    [
        *((name, "cpu") for name in DENSE),
        *(pytest.param(name, "cpu", marks=pytest.mark.slow) for name in EXPERTS),
        *(
            pytest.param(name, device, marks=pytest.mark.slow)
            for name in DENSE[:2]
            for device in ("reference", "torch-cpu")
        ),
    ],
)
def test_pictures_agree_with_transformers(family_folder, name, device):
    family, folder = FAMILIES[name], family_folder(name)
    assert_agrees(family, folder, processor_of(family, folder), [device])


def replies(engine, **options):
    return [
        scores(ask(engine, parts, max_tokens=12, **options)) for parts in CONVERSATIONS.values()
    ]


@pytest.fixture(scope="module")
def alone(family_folder):
    def of(name):
        options = {"speculative_mode": "disable", "prefix_cache_mode": "disable"}
        with quiet_engine(family_folder(name), **options) as engine:
            return replies(engine)

    return of


@pytest.mark.parametrize("name", ONE_QUICKLY)
def test_the_same_bits_in_a_crowd_and_from_the_cache_and_a_tier(family_folder, alone, name):
    expected, conversations = alone(name), [*CONVERSATIONS.values(), ["Only text"]]
    options = {"prefill_chunk_size": 7, "max_total_sequence_length": 128}
    with quiet_engine(family_folder(name), kv_cache_host_size="8MB", **options) as engine:
        with ThreadPoolExecutor(8) as pool:
            crowd = list(pool.map(lambda own: ask(engine, own, max_tokens=12), 2 * conversations))
        assert list(map(scores, crowd[:3])) == list(map(scores, crowd[4:7])) == expected
        assert scores(crowd[3]) == scores(ask(engine, ["Only text"], max_tokens=12))
        assert replies(engine) == replies(engine, n=2) == expected
        engine.reset()
        again = ask(engine, CONVERSATIONS["two"], max_tokens=12)
        assert scores(again) == expected[2]
        assert again.usage.prompt_tokens_details.cached_tokens > 48


def test_the_same_bits_after_preemption(family_folder):
    def reply(parts):
        return scores(ask(engine, parts, max_tokens=70))

    with quiet_engine(family_folder("qwen3_vl"), max_total_sequence_length=176) as engine:
        expected = list(map(reply, CONVERSATIONS.values()))
        with ThreadPoolExecutor() as pool:
            assert list(pool.map(reply, 2 * [*CONVERSATIONS.values()])) == 2 * expected
        assert engine.metrics()["preemptions_sum"] > 0


def test_the_same_bits_with_trees_of_drafts(family_folder):
    """Only two tokens are allowed, and each is a branch, so one branch is always right."""
    folder, bias = family_folder("qwen3_vl"), {7: 100, 8: 100}
    sampling = {"logit_bias": bias, "temperature": 1, "seed": 0}
    with quiet_engine(folder, speculative_mode="disable") as engine:
        expected = replies(engine, **sampling)
    options = {"additional_models": [folder], "spec_draft_length": 2, "spec_tree_width": 2}
    with quiet_engine(folder, speculative_mode="small_draft", **options) as engine:
        (drafter,) = core_of(engine)._speculator.drafters
        drafter.guess = lambda nodes, width: [[Guess(token, 0.5) for token in bias] for _ in nodes]
        assert replies(engine, **sampling) == expected
        assert engine.metrics()["accepted_draft_tokens_sum"] >= 12


@pytest.mark.slow
def test_the_same_bits_with_the_models_own_head(tmp_path):
    folder = replace(FAMILIES["qwen3_5 with pictures"], has_mtp=True).make(tmp_path)
    with quiet_engine(folder, speculative_mode="disable") as engine:
        expected = replies(engine)
    with quiet_engine(folder, speculative_mode="mtp", spec_draft_length=2) as engine:
        assert replies(engine) == expected
        assert engine.metrics()["draft_tokens_sum"] > 0


@pytest.mark.slow
def test_a_calibrated_file_keeps_its_tower(family_folder, alone, tmp_path):
    name, text, path = "qwen3_5 with pictures", tmp_path / "text", tmp_path / "model.gguf"
    text.write_text(" ".join(CORPUS), "utf-8")
    tokenmill("convert", family_folder(name), "-q", "q8", "--calibration", text, "-o", path)
    with quiet_engine(path) as engine:
        for own, wanted in zip(replies(engine), alone(name), strict=True):
            assert own[0][1] == pytest.approx(wanted[0][1], abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("option", ["tensor_parallel_shards", "pipeline_parallel_stages"])
def test_ranks(family_folder, option):
    family, folder = FAMILIES["qwen3_vl"], family_folder("qwen3_vl")
    assert_agrees(family, folder, processor_of(family, folder), **{option: 2})


def test_pictures_of_one_colour_and_area_differ_by_their_shape(family_folder):
    wide, tall = (noise(0, 1, 1).resize(size) for size in ((64, 32), (32, 64)))
    with quiet_engine(family_folder("qwen3_vl")) as engine:
        expected = scores(ask(engine, [tall]))
        engine.reset()
        assert scores(ask(engine, [wide])) != expected
        assert scores(ask(engine, [tall])) == expected


def cut_of(settings, **overrides):
    config = FAMILIES["qwen3_vl"].settings | {"model_type": "qwen3_vl"}
    return plan_model(config, overrides=Overrides(image_settings=settings, **overrides)).images


@pytest.mark.parametrize(("fewest", "most"), [(4, 40), (30, 30), (1, 3)])
def test_sizes_equal_those_of_transformers_and_fit_the_buffers(fewest, most):
    settings = {"patch_size": 4, "min_pixels": 64 * fewest, "max_pixels": 64 * most}
    images, processor = cut_of(settings), transformers.Qwen2VLImageProcessorPil(**settings)
    sizes = [
        (1, 1),
        (1, 200),
        (2000, 10),
        (12, 20),
        *np.random.default_rng(0).integers(2, 300, (30, 2)),
    ]
    for picture in (noise(0, *size) for size in sizes):
        (tile,) = images.cut(picture, False)
        expected = processor(picture, return_tensors="np")
        assert tile.grid == tuple(expected["image_grid_thw"][0, 1:] // 2)
        assert len(tile.encoder_input.tokens) <= images.rows
        np.testing.assert_allclose(
            tile.encoder_input.features(), expected["pixel_values"], atol=1e-5
        )


@pytest.mark.parametrize("limit", [1, 7, 300])
def test_max_image_tokens_and_low_detail_bound_any_shape(limit):
    images = cut_of(
        {"size": {"shortest_edge": 2**16, "longest_edge": 2**24}}, max_image_tokens=limit
    )
    assert images.rows == 4 * limit
    for size in [(1, 1), (3, 600), (600, 3), (500, 400)]:
        for is_coarse, most in ((False, limit), (True, min(limit, 256))):
            (tile,) = images.cut(noise(0, *size), is_coarse)
            assert most // 2 <= len(tile.encoder_input.out_rows) <= most


@pytest.mark.parametrize("name", ONE_QUICKLY)
def test_text_has_the_same_bits_without_the_tower(family_folder, name):
    with quiet_engine(family_folder(name)) as engine:
        expected = scores(ask(engine, ["Only text"]))
    with quiet_engine(family_folder(name), max_image_tokens=0) as engine:
        assert scores(ask(engine, ["Only text"])) == expected
        with pytest.raises(BadRequestError, match="since max_image_tokens is 0"):
            ask(engine, [noise(0)])


def test_pictures_give_way_where_memory_is_short(family_folder, tmp_path, caplog):
    folder = shutil.copytree(family_folder("qwen3_vl"), tmp_path / "model")
    edit_json(folder / "preprocessor_config.json", size={"longest_edge": 2**24})

    def prepared(memory=None, **options):
        config = EngineConfig(model=str(folder), speculative_mode="disable", **options)
        return prepare_model(
            LoadOptions(config=config, device="cpu"), memory and MemoryQuota(memory, memory)
        )

    needs = {limit: prepared(max_image_tokens=limit).total_bytes for limit in (4096, 1024, 0)}
    assert prepared(needs[4096]).model.plan.images.rows == 4 * 4096
    assert not caplog.text
    assert prepared((needs[4096] + needs[1024]) // 2).model.plan.images.rows == 4 * 1024
    assert "max_image_tokens is 1024" in caplog.text
    assert prepared((needs[1024] + needs[0]) // 2).model.plan.images is None
    with pytest.raises(ModelLoadError):
        prepared(needs[1024], max_image_tokens=4096)


@pytest.mark.slow
def test_an_adapter_of_the_embedding_leaves_a_pictures_rows_alone(family_folder, tmp_path):
    base, layers = family_folder("qwen3_vl"), ["embed_tokens", "q_proj"]
    model, _ = fine_tune(base, tmp_path, "qwen3_vl", target_modules=layers)
    model.merge_and_unload().save_pretrained(merged := shutil.copytree(base, tmp_path / "merged"))
    with quiet_engine(merged) as engine, adapted(base, tuned=tmp_path) as beside:
        expected, actual = replies(engine), replies(beside, model="tuned")
        assert actual != replies(beside)
    for own, wanted in zip(actual, expected, strict=True):
        assert [score for _, score in own] == pytest.approx(
            [score for _, score in wanted], abs=5e-3
        )


def test_experts_transposed_as_qwen_publishes_them(family_folder, alone, tmp_path):
    def transpose(tensors):
        stacks = [
            name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))
        ]
        assert stacks
        tensors.update({name: tensors[name].transpose(1, 2).contiguous() for name in stacks})

    edit_tensors(shutil.copytree(family_folder("qwen3_vl_moe"), tmp_path / "model"), transpose)
    with quiet_engine(tmp_path / "model") as engine:
        assert replies(engine) == alone("qwen3_vl_moe")


def test_the_flat_config_that_qwen_publishes(family_folder, alone, tmp_path):
    folder = shutil.copytree(family_folder("qwen2_5_vl"), tmp_path / "model")
    text = json.loads((folder / "config.json").read_text())["text_config"]
    rope = text.pop("rope_parameters")
    text |= {"model_type": "qwen2_5_vl", "text_config": None, "rope_theta": rope["rope_theta"]}
    text |= {"rope_scaling": {"type": "mrope", "mrope_section": rope["mrope_section"]}}
    edit_json(folder / "config.json", **text)
    with quiet_engine(folder) as engine:
        assert replies(engine) == alone("qwen2_5_vl")
