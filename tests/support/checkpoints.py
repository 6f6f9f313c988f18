"""Tiny random checkpoints, saved by transformers."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.tokenizers import CHATML, byte_level
from tokenmill import Engine, EngineConfig
from tokenmill.config.models import ModelOptions

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 420
WINDOW = 1024
# Whole blocks of every quantized format.
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "head_dim": 64}
WIDE |= {"vocab_size": 448, "spread": 0.05}
HELLO = [{"role": "user", "content": "Hello"}]


def make_checkpoint(
    folder, family="llama", dtype=torch.float32, shard_size="1GB", spread=0.15, **overrides
):
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 72,
        "intermediate_size": 112,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 24,
        "max_position_embeddings": WINDOW,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": None,
        "tie_word_embeddings": False,
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config)
    # The usual start has zero biases, unit norms and flat attention, which would hide faults.
    for name, parameter in model.named_parameters():
        parameter.data.normal_(1.0 if "norm" in name else 0.0, spread)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    byte_level().save(str(folder / "tokenizer.json"))
    tokenizer_config = {"eos_token": "<|im_end|>", "chat_template": CHATML}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, edit):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


def quiet_engine(model, kind=Engine, device="auto", quantization=None, threads=None, **config):
    own = {name: config.pop(name) for name in config.keys() & vars(ModelOptions())}
    config = EngineConfig(verbose=False, **config)
    return kind(
        model, device, engine_config=config, quantization=quantization, threads=threads, **own
    )
