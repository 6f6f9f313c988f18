"""RWKV-7 from section 4 of Peng et al., "RWKV-7 Goose" (2025), in the manner of plain_models.py."""

import math

import torch
from torch.nn import functional as f

from tests.support.plain_models import layer_norm, linear


def rwkv7(w, tokens, config):
    hidden, size = config["hidden_size"], config["head_dim"]
    heads, first_values = hidden // size, []

    def shifted(x, name):
        return torch.lerp(x, f.pad(x, (0, 0, 1, -1)), w(name, 1, 1, hidden)[0])

    def low_rank(x, name, rank, function=lambda x: x, bias=True):
        narrow = linear(w, x, f"{name}_lora.lora.0", config[f"{rank}_low_rank_dim"])
        return linear(w, function(narrow), f"{name}_lora.lora.2", hidden, bias)

    def time_mix(x, n):
        inputs = {letter: shifted(x, f"{n}.x_{letter}") for letter in "rwkvag"}
        r, k, v = (linear(w, inputs[letter], f"{n}.{letter}_proj", hidden) for letter in "rkv")
        if first_values:
            v = torch.lerp(v, first_values[0], low_rank(inputs["v"], f"{n}.v", "v").sigmoid())
        first_values.append(v)
        rate = low_rank(inputs["w"], f"{n}.w", "decay", torch.tanh).sigmoid()
        a = low_rank(inputs["a"], f"{n}.a", "a").sigmoid()
        kappa, k = k * w(f"{n}.k_k", hidden), k * (1 + (a - 1) * w(f"{n}.k_a", hidden))
        r, k, v, a, rate, kappa = (y.view(-1, heads, 1, size) for y in (r, k, v, a, rate, kappa))
        kappa, decay = f.normalize(kappa, dim=-1), (-math.exp(-0.5) * rate).exp()
        state, rows = torch.zeros(heads, size, size), []
        for t in range(len(x)):
            transition = decay[t, :, 0].diag_embed() - kappa[t].mT @ (a[t] * kappa[t])
            state = state @ transition + v[t].mT @ k[t]
            rows.append((r[t] @ state.mT).flatten())
        affine = w(f"{n}.g_norm.weight", hidden), w(f"{n}.g_norm.bias", hidden)
        normed = f.group_norm(torch.stack(rows), heads, *affine, size * config["norm_eps"])
        bonus = (r * w(f"{n}.r_k", heads, size)[:, None]) @ k.mT * v
        gate = low_rank(inputs["g"], f"{n}.g", "gate", torch.sigmoid, bias=False)
        return linear(w, gate * (normed + bonus.flatten(1)), f"{n}.o_proj", hidden)

    def channel_mix(x, n):
        keys = linear(w, shifted(x, f"{n}.x_k"), f"{n}.key", config["intermediate_size"])
        return linear(w, keys.relu().square(), f"{n}.value", hidden)

    x = w("model.embeddings.weight", config["vocab_size"], hidden)[tokens]
    x = layer_norm(w, x, "model.layers.0.pre_norm")
    for n in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        x = x + time_mix(layer_norm(w, x, f"{n}.attn_norm"), f"{n}.attn")
        x = x + channel_mix(layer_norm(w, x, f"{n}.ffn_norm"), f"{n}.ffn")
    return linear(w, layer_norm(w, x, "model.norm"), "lm_head", config["vocab_size"])
