"""A model's own head for multi-token prediction, against plain torch."""

import math
import shutil
import sys

import pytest

from benchmarks import llama_cpp
from tests.engine.test_heads import GREEDY, assert_drafts_agree, record_drafts
from tests.invariance.test_speculation import replies, varied_requests
from tests.support.checkpoints import VOCABULARY, edit_tensors, quiet_engine
from tests.support.families import FAMILIES
from tests.support.mtp import Mtp
from tests.support.peers import run
from tokenmill import ConfigError, EngineConfig, ModelLoadError
from tokenmill.loading.checkpoints import open_model
from tokenmill.loading.load import prepare_model
from tokenmill.loading.options import LoadOptions
from tokenmill.loading.sizing import MemoryQuota
from tokenmill.quant.formats import FLOATS
from tokenmill.workbench.conversion import convert

QWEN, GLM = "qwen3_5 as published", "glm4_moe"
# llama.cpp's converter drops the head of DeepSeek-V3.
IN_GGUF = [QWEN, GLM, "glm4_moe_lite", "qwen3_5_moe as published", "qwen3_next as published"]
ONLY_THE_HEAD = {"speculative_mode": "mtp", "spec_draft_length": 3}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def drafts_of(model, **options):
    """The first prompt takes the head several batches, and the second starts from its pages."""
    text = list(range(5, 125))
    with quiet_engine(model, **ONLY_THE_HEAD, **options) as engine:
        drafts = record_drafts(engine)
        engine.completions.create(prompt=text, max_tokens=6, **GREEDY)
        engine.completions.create(prompt=[*text[:37], 9], max_tokens=9, **GREEDY)
    return drafts


@pytest.mark.parametrize(
    ("family", "device"),
    [
        (QWEN, "cpu"),
        ("deepseek_v3", "cpu"),
        *(slow(family, "cpu") for family in IN_GGUF[1:]),
        *(slow(family, "torch-cpu") for family in (QWEN, "deepseek_v3")),
    ],
)
def test_the_head_drafts_what_plain_torch_does(family_folder, tmp_path, family, device):
    folder = family_folder(family)
    drafts = drafts_of(folder, device=device)
    assert_drafts_agree(drafts, Mtp(FAMILIES[family], folder, tmp_path / "copy").chances_after, 1)
    assert min(len(tokens) for tokens, _ in drafts if len(tokens) > 120) == 121


def assert_same_drafts(own, expected):
    assert own.keys() == expected.keys()
    confidences = [[drafts[key][0].confidence for key in own] for drafts in (own, expected)]
    assert confidences[0] == pytest.approx(confidences[1], rel=0.02)


@pytest.mark.slow
def test_the_head_is_read_from_the_files_of_llama_cpp(family_folder, tmp_path):
    copies = {name: shutil.copytree(family_folder(name), tmp_path / name) for name in IN_GGUF}
    for name, copy in copies.items():
        FAMILIES[name].prepare_for_gguf(copy)
    run(sys.executable, "-m", "tests.support.convert_many", llama_cpp.converter(), *copies.values())
    for name, copy in copies.items():
        assert_same_drafts(drafts_of(copy / "model.gguf"), drafts_of(family_folder(name)))


@pytest.mark.parametrize("family", [QWEN, slow("deepseek_v3")])
def test_convert_keeps_the_head(family_folder, tmp_path, family):
    folder, file = family_folder(family), tmp_path / "model.gguf"
    convert(open_model(str(folder)), None, FLOATS["f32"], file)
    assert_same_drafts(drafts_of(file), drafts_of(folder))
    quiet_engine(file, speculative_mode="disable").terminate()


@pytest.mark.parametrize(
    ("family", "options"),
    [
        (QWEN, {"prefill_chunk_size": 13, "max_total_sequence_length": 160}),
        slow(GLM, {"sliding_window_size": 20, "prefill_chunk_size": 16, "spec_tree_width": 2}),
        slow(GLM, {"tensor_parallel_shards": 2}),
        slow(QWEN, {"pipeline_parallel_stages": 2}),
    ],
)
def test_the_head_changes_no_reply(family_folder, family, options):
    folder, requests = family_folder(family), varied_requests(8)
    with quiet_engine(folder, speculative_mode="disable", **options) as engine:
        expected = replies(engine, requests)
    with quiet_engine(folder, spec_draft_length=3, **options) as engine:
        drafts = record_drafts(engine)
        assert replies(engine, requests) == expected
    assert len(drafts) > 20


def test_restored_pages_keep_no_hidden_states_of_another_caller(family_folder):
    def drafts_after(other_text):
        options = {"kv_cache_host_size": "8MB", **ONLY_THE_HEAD}
        with quiet_engine(family_folder(GLM), **options) as engine:
            request = {"prompt": list(range(5, 70)), "max_tokens": 1, **GREEDY}
            engine.completions.create(**request)
            engine.reset()
            engine.completions.create(**request | {"prompt": other_text, "cache_salt": "other"})
            engine.reset()
            drafts = record_drafts(engine)
            reply = engine.completions.create(**request | {"max_tokens": 5})
        assert reply.usage.prompt_tokens_details.cached_tokens == 64
        return drafts

    assert drafts_after([7] * 80) == drafts_after([8] * 80) != {}


def prepared(folder, memory=2**40, **config):
    options = LoadOptions(config=EngineConfig(model=str(folder), **config), device="cpu")
    return prepare_model(options, MemoryQuota(memory, memory))


def test_default_drafts_are_counted_and_give_way_to_the_window(family_folder):
    folder = family_folder(QWEN)
    whole, lookup = prepared(folder), prepared(folder, speculative_mode="ngram")
    assert whole.model.drafting.description == "mtp and ngram"
    # The embedding and the output head are the model's, and count once.
    stored = whole.model.checkpoint.tensors.arrays.all
    head = sum(array.size for array in stored if array.name.startswith("mtp."))
    added = whole.sizing.footprint.weights - lookup.sizing.footprint.weights
    assert head <= added < head + 4 * 96 * VOCABULARY
    states = [
        own.sizing.limits.capacity.pages[0]
        for own in (lookup, prepared(folder, speculative_mode="disable"))
    ]
    assert states[0] == states[1] + 8

    tight = whole
    for expected in ("ngram (the memory is too small", "off (the memory is too small"):
        memory = tight.total_bytes - 1
        tight = prepared(folder, memory)
        assert tight.model.drafting.description.startswith(expected)
        assert tight.sizing.context_window == whole.sizing.context_window
    with pytest.raises(ModelLoadError, match="The model needs"):
        prepared(folder, lookup.sizing.total_bytes, speculative_mode="mtp")


def test_a_model_without_drafts_is_charged_for_no_suffix_index(family_folder):
    """A server waits in vain for the room of a model that is charged more than its budget."""
    memory = prepared(family_folder(QWEN), speculative_mode="disable").total_bytes
    tight = prepared(family_folder(QWEN), memory)
    assert tight.model.drafting.description.startswith("off")
    assert tight.total_bytes <= memory


def test_the_head_gives_way_before_experts_are_paged(family_folder):
    folder = family_folder(GLM)
    tight = prepared(folder, prepared(folder).total_bytes - 1, max_total_sequence_length=256)
    assert tight.model.drafting.description.startswith("ngram (the memory is too small")
    assert tight.sizing.footprint.on_disk == 0


@pytest.mark.parametrize("dropped", ["mtp.", "mtp.norm."])
def test_a_model_loads_without_its_head_or_with_a_part(family_folder, tmp_path, caplog, dropped):
    def drop(tensors):
        for name in [name for name in tensors if name.startswith(dropped)]:
            del tensors[name]

    folder, is_partial = shutil.copytree(family_folder(QWEN), tmp_path / "copy"), dropped != "mtp."
    edit_tensors(folder, drop)
    assert prepared(folder).model.drafting.description == "ngram"
    assert ("MTP head is not used" in caplog.text) == is_partial
    error = (ModelLoadError, "lacks the tensor mtp.norm") if is_partial else (ConfigError, "no MTP")
    with pytest.raises(error[0], match=error[1]):
        prepared(folder, speculative_mode="mtp")


def test_a_head_with_damaged_values_stops_a_load_only_if_it_was_asked_for(
    family_folder, tmp_path, caplog
):
    folder = shutil.copytree(family_folder(QWEN), tmp_path / "copy")
    edit_tensors(folder, lambda tensors: tensors["mtp.fc.weight"].fill_(math.nan))
    with quiet_engine(folder, quantization="q8") as engine:
        reply = engine.completions.create(prompt=[5, 6, 7], max_tokens=4, **GREEDY)
    assert reply.usage.completion_tokens == 4
    assert "MTP head is not used" in caplog.text
    with pytest.raises(ModelLoadError, match="mtp.fc.weight"):
        quiet_engine(folder, quantization="q8", speculative_mode="mtp")
