"""DeepSeekMoE (arXiv:2401.06066), which transformers lacks, in the manner of plain_models.py."""

import torch
from torch.nn import functional as f

from tests.support.plain_models import HEAD, HIDDEN, attend, linear, rms


def _mlp(w, x, name, width):
    gate, up = (linear(w, x, f"{name}.{layer}_proj", width) for layer in ("gate", "up"))
    return linear(w, f.silu(gate) * up, f"{name}.down_proj", HIDDEN)


def _experts(w, x, name, config):
    """Equations 9 to 11: the shared experts, and the others times their affinity if it is high."""
    width, count = config["moe_intermediate_size"], config["n_routed_experts"]
    affinities = linear(w, x, f"{name}.gate", count).softmax(-1)
    lowest_chosen = affinities.topk(config["num_experts_per_tok"]).values[:, -1:]
    gates = torch.where(affinities >= lowest_chosen, affinities, 0)
    routed = (gates[:, [n]] * _mlp(w, x, f"{name}.experts.{n}", width) for n in range(count))
    return _mlp(w, x, f"{name}.shared_experts", width * config["n_shared_experts"]) + sum(routed)


def deepseek(w, tokens, config):
    x = w("model.embed_tokens.weight", config["vocab_size"], HIDDEN)[tokens]
    shared = config["num_key_value_heads"] * HEAD
    for index in range(config["num_hidden_layers"]):
        name = f"model.layers.{index}"
        normed = rms(x, w(f"{name}.input_layernorm.weight", HIDDEN))
        widths = {"q": HIDDEN, "k": shared, "v": shared}
        qkv = (linear(w, normed, f"{name}.self_attn.{n}_proj", size) for n, size in widths.items())
        x = x + linear(w, attend(*qkv), f"{name}.self_attn.o_proj", HIDDEN)
        normed = rms(x, w(f"{name}.post_attention_layernorm.weight", HIDDEN))
        if index < config["first_k_dense_replace"]:
            x = x + _mlp(w, normed, f"{name}.mlp", config["intermediate_size"])
        else:
            x = x + _experts(w, normed, f"{name}.mlp", config)
    return linear(w, rms(x, w("model.norm.weight", HIDDEN)), "lm_head", config["vocab_size"])
