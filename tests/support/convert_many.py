"""Runs llama.cpp's converter on several folders in one process, and writes model.gguf into each.

It knows only the tokenizers of real models, so the tiny one is embedded whole. With --mmproj, each
folder gets mmproj.gguf too.
"""

import json
import runpy
import sys
from pathlib import Path
from unittest import mock

with_projector = "--mmproj" in sys.argv
converter, *folders = (Path(argument) for argument in sys.argv[1:] if argument != "--mmproj")
sys.path[:1] = [str(converter.parent), str(converter.parent / "gguf-py")]

import conversion  # noqa: E402
import gguf  # noqa: E402


def embed_tokenizer(model):
    model.gguf_writer.add_token_list(["a", "b"])
    if with_projector:
        settings = json.loads((model.dir_model / "tokenizer_config.json").read_text())
        model.gguf_writer.add_chat_template(settings["chat_template"])
    model.gguf_writer.add_string(
        "tokenizer.huggingface.json", (model.dir_model / "tokenizer.json").read_text()
    )


def mend(kind):
    """This version recurses without end on Baichuan, and returns StableLM's norms unyielded."""
    own = kind.modify_tensors

    def modify_tensors(model, tensor, name, layer):
        if kind.__name__ == "BaichuanModel" and "W_pack" not in name:
            yield model.map_tensor_name(name), tensor
        else:
            yield from (yield from own(model, tensor, name, layer)) or ()

    kind.modify_tensors = modify_tensors


def convert_llava_tower(folder):
    """The converter takes only Pixtral for a LLaVA. An older script reads the tower by itself."""
    import torch
    import transformers

    model = transformers.LlavaForConditionalGeneration.from_pretrained(folder).model
    tower, is_siglip = folder / "tower", "siglip" in model.config.vision_config.model_type
    config = model.config.vision_config.to_dict()
    if is_siglip:
        config = {"projection_dim": 0, "text_config": {}, "vision_config": config}
        config["vision_feature_layer"] = model.config.vision_feature_layer
    tower.mkdir()
    (tower / "config.json").write_text(json.dumps(config))
    processor = json.loads((folder / "preprocessor_config.json").read_text())
    weights = model.multi_modal_projector.state_dict(prefix="multi_modal_projector.")
    torch.save(weights, tower / "llava.projector")
    script = converter.parent / "tools/mtmd/legacy-models/convert_image_encoder_to_gguf.py"
    sys.argv = [script, "-m", tower, "--llava-projector", tower / "llava.projector", "--use-f32"]
    sys.argv += ["--clip-model-is-siglip" if is_siglip else "--clip-model-is-vision"]
    sys.argv += ["--image-mean", *processor["image_mean"], "--image-std", *processor["image_std"]]
    sys.argv = list(map(str, sys.argv))
    # The script expects the tower within a module, as transformers 4 had it.
    wrapped = torch.nn.ModuleDict({"vision_model": model.vision_tower})
    kind = transformers.SiglipVisionModel if is_siglip else transformers.CLIPVisionModel
    with mock.patch.object(kind, "from_pretrained", return_value=wrapped):
        runpy.run_path(str(script), run_name="__main__")
    next(tower.glob("mmproj*.gguf")).rename(folder / "mmproj.gguf")


def convert_tower(folder, architecture):
    if architecture == "LlavaForConditionalGeneration":
        convert_llava_tower(folder)
    else:
        kind = conversion.get_model_class(architecture, mmproj=True)
        kind(folder, gguf.LlamaFileType.ALL_F32, folder / "mmproj.gguf").write()


mend(conversion.get_model_class("BaichuanForCausalLM"))
mend(conversion.get_model_class("StableLmForCausalLM"))
# This class leaves its work to an inner one.
conversion.get_model_class("Ministral3ForCausalLM").Ministral3Model.set_vocab = embed_tokenizer
conversion.get_model_class("NomicBertModel")._is_tokenizer_xlmroberta = lambda model: False
for folder in folders:
    config = json.loads((folder / "config.json").read_text())
    (architecture,) = config["architectures"]
    is_llama = architecture.startswith(("Idefics3For", "LlavaFor"))
    kind = conversion.get_model_class("LlamaForCausalLM" if is_llama else architecture)
    if not (folder / "rwkv_vocab_v20230424.txt").exists():
        kind.set_vocab = embed_tokenizer
    # transformers would rename the keys that the converter reads of these, or add others.
    is_as_stored = any(part in architecture for part in ("NeoX", "NemotronH", "Qwen4"))
    given = {key: value for key, value in config.items() if value is not None}
    try:
        kind(
            folder,
            gguf.LlamaFileType.ALL_F32,
            folder / "model.gguf",
            sentence_transformers_dense_modules=True,
            hparams=given if is_as_stored else None,
        ).write()
        if with_projector:
            convert_tower(folder, architecture)
    except Exception as error:  # Only this family's test is to fail.
        (folder / "error.txt").write_text(repr(error))
