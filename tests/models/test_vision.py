"""The towers with square tiles against transformers' processors and models."""

import shutil

import pytest
import transformers
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import quiet_engine
from tests.support.families import FAMILIES
from tests.support.images import noise
from tests.support.seeing import ask, assert_agrees, scores
from tokenmill import BadRequestError


@pytest.mark.parametrize(
    ("name", "kind", "settings"),
    [
        (
            "llava",
            "LlavaProcessor",
            {
                "patch_size": 7,
                "num_additional_image_tokens": 1,
                "vision_feature_select_strategy": "default",
            },
        ),
        ("idefics3", "Idefics3Processor", {"image_seq_len": 4}),
    ],
)
def test_pictures_agree_with_transformers(family_folder, name, kind, settings):
    family, folder = FAMILIES[name], family_folder(name)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    processor = getattr(transformers, kind)(family.image_processor, tokenizer, **settings)
    assert_agrees(
        family,
        folder,
        lambda text, images: processor(text=text, images=images, return_tensors="pt"),
    )


@pytest.mark.parametrize("missing", ["no vision tower", "preprocessor_config.json is missing"])
def test_without_its_tower_or_processor_a_model_serves_text(family_folder, tmp_path, missing):
    folder = shutil.copytree(family_folder("llava"), tmp_path / "model")
    if "tower" in missing:
        tensors = load_file(folder / "model.safetensors")
        kept = {
            name: tensor
            for name, tensor in tensors.items()
            if "language" in name or "lm_head" in name
        }
        save_file(kept, folder / "model.safetensors")
    else:
        (folder / "preprocessor_config.json").unlink()
    with quiet_engine(folder) as engine, quiet_engine(family_folder("llava")) as whole:
        assert scores(ask(engine, ["a"])) == scores(ask(whole, ["a"]))
        with pytest.raises(BadRequestError, match=f"takes no images, since .*{missing}"):
            ask(engine, [noise(0)])
