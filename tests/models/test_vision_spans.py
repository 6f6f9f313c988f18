"""Gemma 3, Gemma 4 and Mistral 3 against transformers' processors and models."""

import json
import shutil
import sys
from importlib import import_module

import pytest
import transformers
from tokenizers import Tokenizer, processors

from tests.support.checkpoints import edit_json, quiet_engine
from tests.support.families import FAMILIES
from tests.support.seeing import ask, assert_agrees, scores
from tokenmill import EngineConfig
from tokenmill.loading.load import prepare_model
from tokenmill.loading.options import LoadOptions
from tokenmill.loading.sizing import MemoryQuota

_GEMMA_TOKENS = {
    "image_token": "<image_soft_token>",
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
}
_PAN_AND_SCAN = {
    "do_pan_and_scan": True,
    "pan_and_scan_min_crop_size": 36,
    "pan_and_scan_max_num_crops": 3,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}
_ON_EACH_DEVICE = pytest.mark.parametrize(
    "device",
    ["cpu", *(pytest.param(own, marks=pytest.mark.slow) for own in ("reference", "torch-cpu"))],
)


def tokenizer_of(folder, **named_tokens):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"), extra_special_tokens=named_tokens
    )


def calling(processor, **settings):
    return lambda text, images: processor(text=text, images=images, return_tensors="pt", **settings)


@pytest.mark.parametrize("settings", [{}, _PAN_AND_SCAN], ids=["whole", "pan and scan"])
@_ON_EACH_DEVICE
def test_gemma3(family_folder, tmp_path, settings, device):
    family = FAMILIES["gemma3 vision"]
    folder = shutil.copytree(family_folder("gemma3 vision"), tmp_path / "model")
    edit_json(folder / "preprocessor_config.json", **settings)
    # With a token for them, the processor's newlines merge with the text before them.
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["added_tokens"].append(
        tokenizer["added_tokens"][-1] | {"id": 403, "content": "e\n\n", "special": False}
    )
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    processor = transformers.Gemma3Processor(
        family.image_processor, tokenizer_of(folder, **_GEMMA_TOKENS), image_seq_length=16
    )
    assert_agrees(family, folder, calling(processor, **settings), [device])


@pytest.mark.parametrize(
    "size", ["large", *(pytest.param(own, marks=pytest.mark.slow) for own in ("small", "unified"))]
)
@_ON_EACH_DEVICE
def test_gemma4(family_folder, size, device):
    family, folder = FAMILIES[f"gemma4 vision {size}"], family_folder(f"gemma4 vision {size}")
    tokenizer = tokenizer_of(folder, **_GEMMA_TOKENS)
    # Its constructor wants a processor for videos too, which needs torchvision.
    processor = object.__new__(transformers.Gemma4Processor)
    vars(processor).update(_GEMMA_TOKENS)

    def inputs_of(text, pictures):
        patches = family.image_processor(pictures, return_tensors="pt")
        text, *following = text.split(family.placeholder)
        for index, own in enumerate(following):
            text += processor.replace_image_token(patches, index) + own
        del patches["num_soft_tokens_per_image"]
        tokens = tokenizer(text, return_tensors="pt")["input_ids"]
        is_image = tokens == tokenizer.image_token_id
        return {"input_ids": tokens, "mm_token_type_ids": is_image.long(), **patches}

    assert_agrees(family, folder, inputs_of, [device])


@_ON_EACH_DEVICE
def test_mistral3(family_folder, monkeypatch, device):
    family, folder = FAMILIES["mistral3 vision"], family_folder("mistral3 vision")
    # The processor imports one function from the module for torchvision, which Pillow's has too.
    package = "transformers.models.pixtral"
    for_pillow = import_module(f"{package}.image_processing_pil_pixtral")
    monkeypatch.setitem(sys.modules, f"{package}.image_processing_pixtral", for_pillow)
    processor = import_module(f"{package}.processing_pixtral").PixtralProcessor(
        family.image_processor, tokenizer_of(folder), patch_size=7, spatial_merge_size=2
    )
    assert_agrees(family, folder, calling(processor), [device])


@pytest.mark.parametrize("name", ["gemma3 vision", "mistral3 vision"])
def test_memory_that_holds_the_text_model_gives_it_a_window(family_folder, tmp_path, name):
    folder = shutil.copytree(family_folder(name), tmp_path / "model")
    text = json.loads((folder / "config.json").read_text())["text_config"]
    edit_json(folder / "config.json", text_config=text | {"max_position_embeddings": 4096})

    def prepared(memory=None, **options):
        config = EngineConfig(model=str(folder), speculative_mode="disable", **options)
        quota = memory and MemoryQuota(memory, memory)
        return prepare_model(LoadOptions(config=config, device="cpu"), quota)

    as_text = prepared(max_image_tokens=0).total_bytes
    barely = prepared(max_total_sequence_length=1024).total_bytes
    for memory in (as_text, barely):
        chosen = prepared(memory)
        assert (chosen.model.plan.images, chosen.sizing.context_window) == (None, 4096)
    assert prepared(prepared().total_bytes).model.plan.images is not None


def test_text_gets_no_bos_for_the_towers_sake(family_folder, tmp_path):
    """The tiny template writes none, like one that a user gives."""
    folder = shutil.copytree(family_folder("gemma3 vision"), tmp_path / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("S $A", special_tokens=[("S", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    with quiet_engine(folder) as seeing, quiet_engine(folder, max_image_tokens=0) as reading:
        assert scores(ask(seeing, ["Only text"])) == scores(ask(reading, ["Only text"]))
