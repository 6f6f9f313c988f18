"""Families that transformers lacks, written out from their published equations.

Each function takes `w(name, *shape)`, which makes or fetches a tensor, and returns the logits of
every position. They share no code with the product.
"""

import torch
from torch.nn import functional as f

HIDDEN, HEADS, HEAD, INNER = 96, 4, 24, 80


def rms(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight


def layer_norm(w, x, name, epsilon=1e-5):
    size = x.shape[-1]
    return f.layer_norm(x, [size], w(f"{name}.weight", size), w(f"{name}.bias", size), epsilon)


def linear(w, x, name, width, bias=False):
    return f.linear(
        x, w(f"{name}.weight", width, x.shape[-1]), w(f"{name}.bias", width) if bias else None
    )


def turned(x, theta, neighbours=False):
    """[position, head, size], as complex numbers that turn with the position."""
    pairs = x.shape[-1] // 2
    angles = torch.arange(len(x))[:, None, None] * theta ** -(torch.arange(pairs) / pairs)
    parts = (x[..., ::2], x[..., 1::2]) if neighbours else x.chunk(2, -1)
    product = torch.complex(*parts) * torch.polar(torch.ones(1), angles)
    return torch.cat([product.real, product.imag], -1)


def attend(q, k, v, turn=lambda x: turned(x, 1e4), slopes=None):
    q, k, v = (x.reshape(len(x), -1, HEAD) for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", turn(q), turn(k)) / HEAD**0.5
    places = torch.arange(len(q))
    if slopes is not None:
        scores += slopes[:, None, None] * places
    weights = scores.masked_fill(places > places[:, None], -torch.inf).softmax(-1)
    return torch.einsum("hij,jhd->ihd", weights, v).flatten(1)


def swiglu(w, x, gate, up, down):
    return linear(w, f.silu(linear(w, x, gate, INNER)) * linear(w, x, up, INNER), down, HIDDEN)


def qwen(w, tokens, config):
    x = w("transformer.wte.weight", config["vocab_size"], HIDDEN)[tokens]
    for n in (f"transformer.h.{index}" for index in range(2)):
        qkv = linear(w, rms(x, w(f"{n}.ln_1.weight", HIDDEN)), f"{n}.attn.c_attn", 3 * HIDDEN, True)
        x = x + linear(
            w, attend(*qkv.chunk(3, -1), lambda x: turned(x, 5e3)), f"{n}.attn.c_proj", HIDDEN
        )
        normed = rms(x, w(f"{n}.ln_2.weight", HIDDEN))
        x = x + swiglu(w, normed, f"{n}.mlp.w2", f"{n}.mlp.w1", f"{n}.mlp.c_proj")
    return linear(w, rms(x, w("transformer.ln_f.weight", HIDDEN)), "lm_head", config["vocab_size"])


def near_llama(w, tokens, config):
    """Baichuan, InternLM and Orion."""
    family, layers, size = config["model_type"], config["num_hidden_layers"], config["vocab_size"]
    bias = family == "internlm"

    def norm(x, name):
        return (
            layer_norm(w, x, name, 1e-6)
            if family == "orion"
            else rms(x, w(f"{name}.weight", HIDDEN))
        )

    x = w("model.embed_tokens.weight", size, HIDDEN)[tokens]
    for n in (f"model.layers.{index}" for index in range(layers)):
        normed = norm(x, f"{n}.input_layernorm")
        if family == "baichuan":
            qkv = linear(w, normed, f"{n}.self_attn.W_pack", 3 * HIDDEN).chunk(3, -1)
        else:
            qkv = [
                linear(w, normed, f"{n}.self_attn.{letter}_proj", HIDDEN, bias) for letter in "qkv"
            ]
        if layers == 40:  # The 13B models.
            mixed = attend(
                *qkv, lambda x: x, slopes=2.0 ** -(8 * torch.arange(1, HEADS + 1) / HEADS)
            )
        else:
            mixed = attend(*qkv)
        x = x + linear(w, mixed, f"{n}.self_attn.o_proj", HIDDEN, bias)
        normed = norm(x, f"{n}.post_attention_layernorm")
        x = x + swiglu(w, normed, *(f"{n}.mlp.{part}_proj" for part in ("gate", "up", "down")))
    head = w("lm_head.weight", size, HIDDEN)
    return f.linear(norm(x, "model.norm"), f.normalize(head) if size == 125_696 else head)


def internlm2(w, tokens, config):
    x = w("model.tok_embeddings.weight", config["vocab_size"], HIDDEN)[tokens]
    for n in (f"model.layers.{index}" for index in range(2)):
        normed = rms(x, w(f"{n}.attention_norm.weight", HIDDEN))
        groups = linear(w, normed, f"{n}.attention.wqkv", 8 * HEAD).reshape(len(x), 2, 4, HEAD)
        mixed = attend(groups[:, :, :2], groups[:, :, 2], groups[:, :, 3])
        x = x + linear(w, mixed, f"{n}.attention.wo", HIDDEN)
        normed = rms(x, w(f"{n}.ffn_norm.weight", HIDDEN))
        x = x + swiglu(w, normed, *(f"{n}.feed_forward.w{number}" for number in (1, 3, 2)))
    return linear(w, rms(x, w("model.norm.weight", HIDDEN)), "output", config["vocab_size"])


def chatglm(w, tokens, config):
    def turn(x):
        return torch.cat(
            [turned(x[..., : HEAD // 2], 2e4, neighbours=True), x[..., HEAD // 2 :]], -1
        )

    size = config["padded_vocab_size"]
    x = w("transformer.embedding.word_embeddings.weight", size, HIDDEN)[tokens]
    for n in (f"transformer.encoder.layers.{index}" for index in range(2)):
        normed = rms(x, w(f"{n}.input_layernorm.weight", HIDDEN))
        qkv = linear(w, normed, f"{n}.self_attention.query_key_value", 8 * HEAD, True)
        x = x + linear(
            w,
            attend(*qkv.split([HIDDEN, 2 * HEAD, 2 * HEAD], -1), turn),
            f"{n}.self_attention.dense",
            HIDDEN,
        )
        normed = rms(x, w(f"{n}.post_attention_layernorm.weight", HIDDEN))
        gate, up = linear(w, normed, f"{n}.mlp.dense_h_to_4h", 2 * INNER).chunk(2, -1)
        x = x + linear(w, f.silu(gate) * up, f"{n}.mlp.dense_4h_to_h", HIDDEN)
    normed = rms(x, w("transformer.encoder.final_layernorm.weight", HIDDEN))
    return linear(w, normed, "transformer.output_layer", size)


def rwkv(w, tokens, config):
    """Peng et al., "Eagle and Finch" (2024), section 4."""
    is_finch = config["model_type"] == "rwkv6"
    roles = {"w": "decay", "k": "key", "v": "value", "r": "receptance", "g": "gate"}

    def vector(name):
        return w(name, 1, 1, HIDDEN)[0]

    def shifted(x, n, letter, change=0):
        before = f.pad(x, (0, 0, 1, -1))
        if is_finch:
            return x + (before - x) * (vector(f"{n}.time_maa_{letter}") + change)
        return torch.lerp(before, x, vector(f"{n}.time_mix_{roles[letter]}"))

    def time_mix(x, n):
        if is_finch:
            narrow = (shifted(x, n, "x") @ w(f"{n}.time_maa_w1", HIDDEN, 160)).tanh()
            changes = torch.einsum(
                "tir,ird->itd", narrow.reshape(-1, 5, 32), w(f"{n}.time_maa_w2", 5, 32, HIDDEN)
            )
            inputs = {
                letter: shifted(x, n, letter, change)
                for letter, change in zip(roles, changes, strict=True)
            }
            narrow = (inputs["w"] @ w(f"{n}.time_decay_w1", HIDDEN, 64)).tanh()
            rate = vector(f"{n}.time_decay") + narrow @ w(f"{n}.time_decay_w2", 64, HIDDEN)
        else:
            inputs = {letter: shifted(x, n, letter) for letter in "kvrg"}
            rate = w(f"{n}.time_decay", HEADS, HEAD).expand(len(x), -1, -1)
        k, v, r, g = (
            linear(w, inputs[letter], f"{n}.{roles[letter]}", HIDDEN) for letter in "kvrg"
        )
        bonus, state, rows = w(f"{n}.time_faaaa", HEADS, HEAD)[..., None], 0, []
        for k_t, v_t, r_t, rate_t in zip(
            *(y.reshape(-1, HEADS, HEAD, 1) for y in (k, v, r, rate)), strict=True
        ):
            outer = k_t * v_t.mT
            rows.append((r_t * (state + bonus * outer)).sum(1).flatten())
            state = (-rate_t.exp()).exp() * state + outer
        affine = w(f"{n}.ln_x.weight", HIDDEN), w(f"{n}.ln_x.bias", HIDDEN)
        return linear(
            w,
            f.group_norm(torch.stack(rows) / 8, HEADS, *affine) * f.silu(g),
            f"{n}.output",
            HIDDEN,
        )

    def channel_mix(x, n):
        keys = linear(w, shifted(x, n, "k"), f"{n}.key", INNER).relu().square()
        return linear(w, shifted(x, n, "r"), f"{n}.receptance", HIDDEN).sigmoid() * linear(
            w, keys, f"{n}.value", HIDDEN
        )

    x = layer_norm(
        w, w("rwkv.embeddings.weight", config["vocab_size"], HIDDEN)[tokens], "rwkv.blocks.0.pre_ln"
    )
    for n in (f"rwkv.blocks.{index}" for index in range(2)):
        x = x + time_mix(layer_norm(w, x, f"{n}.ln1"), f"{n}.attention")
        x = x + channel_mix(layer_norm(w, x, f"{n}.ln2"), f"{n}.feed_forward")
    return linear(w, layer_norm(w, x, "rwkv.ln_out"), "head", config["vocab_size"])
