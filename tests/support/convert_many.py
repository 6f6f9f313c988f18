"""Runs llama.cpp's converter on several folders in one process, and writes model.gguf into each.

It knows only the tokenizers of real models, so the tiny one is embedded whole.
"""

import json
import sys
from pathlib import Path

converter, *folders = map(Path, sys.argv[1:])
sys.path[:1] = [str(converter.parent), str(converter.parent / "gguf-py")]

import conversion  # noqa: E402
import gguf  # noqa: E402


def embed_tokenizer(model):
    model.gguf_writer.add_token_list(["a", "b"])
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


mend(conversion.get_model_class("BaichuanForCausalLM"))
mend(conversion.get_model_class("StableLmForCausalLM"))
# This class leaves its work to an inner one.
conversion.get_model_class("Ministral3ForCausalLM").Ministral3Model.set_vocab = embed_tokenizer
conversion.get_model_class("NomicBertModel")._is_tokenizer_xlmroberta = lambda model: False
for folder in folders:
    config = json.loads((folder / "config.json").read_text())
    (architecture,) = config["architectures"]
    kind = conversion.get_model_class(architecture)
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
    except Exception as error:  # Only this family's test is to fail.
        (folder / "error.txt").write_text(repr(error))
