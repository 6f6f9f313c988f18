"""Q4_K_M files with the shapes of today's models and random weights, which any engine can time.

The Qwen sizes are those of the models' config.json, and GLM's are the defaults of transformers'
`Glm4MoeLiteConfig`. Keys and tensors have the names that llama.cpp's converter gives them. There
are no multi-token heads.
"""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks import llama_cpp, random_gguf
from benchmarks.random_gguf import Model, Tensor

Tensors = dict[str, Tensor]

# It is part of the files' names. Raise it when their contents change.
_VERSION = 1
# A layer adds less to the residual stream than the embedding did. So tokens stay unlike each
# other in every layer, and routing stays spread over the experts.
_OUTPUT_GAIN = 0.3


def qwen3_5_4b(layers: int = 32) -> Model:
    hidden, width, heads, kv_heads, head_size, interval = 2560, 9216, 16, 4, 256, 4
    key_heads, value_heads, state_size, taps = 16, 32, 128, 4
    values = value_heads * state_size
    channels = 2 * key_heads * state_size + values
    metadata = {
        "context_length": 262144,
        "feed_forward_length": width,
        **_attention_keys(heads, kv_heads, head_size, head_size),
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e7,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": taps,
        "ssm.state_size": state_size,
        "ssm.group_count": key_heads,
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": values,
        "full_attention_interval": interval,
    }
    # The newest converter fuses the first four in pairs, but only the newest llama.cpp reads that.
    delta_net = {
        "attn_qkv.weight": _matrix(channels, hidden),
        "attn_gate.weight": _matrix(values, hidden),
        "ssm_beta.weight": _matrix(value_heads, hidden),
        "ssm_alpha.weight": _matrix(value_heads, hidden),
        "ssm_conv1d.weight": _matrix(channels, taps),
        "ssm_a": Tensor((value_heads,), 0.1, mean=-1.0),
        "ssm_dt.bias": Tensor((value_heads,), 1.0, mean=-3.0),
        "ssm_norm.weight": _norm(state_size),
        "ssm_out.weight": _matrix(hidden, values, gain=_OUTPUT_GAIN),
    }
    attention = _attention(hidden, heads, kv_heads, head_size)
    attention["attn_q.weight"] = _matrix(2 * heads * head_size, hidden)  # with the output gate
    rest = {"post_attention_norm.weight": _norm(hidden)} | _mlp(hidden, width)
    mixers = [delta_net if (index + 1) % interval else attention for index in range(layers)]
    blocks = [mixer | rest for mixer in mixers]
    return _model("qwen35", metadata, 248320, hidden, blocks, is_tied=True)


def qwen3_30b_a3b(layers: int = 8) -> Model:
    hidden, heads, kv_heads, head_size, experts, expert_width = 2048, 32, 4, 128, 128, 768
    metadata = {
        "context_length": 40960,
        "feed_forward_length": 6144,
        **_attention_keys(heads, kv_heads, head_size, head_size),
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e6,
        "expert_count": experts,
        "expert_used_count": 8,
        "expert_feed_forward_length": expert_width,
    }
    block = _attention(hidden, heads, kv_heads, head_size) | {"ffn_norm.weight": _norm(hidden)}
    block |= _experts(hidden, expert_width, experts)
    return _model("qwen3moe", metadata, 151936, hidden, [block] * layers)


def glm_4_7_flash(layers: int = 8) -> Model:
    vocabulary, hidden, width, experts, expert_width = 154880, 2048, 10240, 64, 1536
    heads, query_rank, latent, unrotated, rotated, value_size = 20, 768, 512, 192, 64, 256
    metadata = {
        "context_length": 202752,
        "vocab_size": vocabulary,
        "feed_forward_length": width,
        **_attention_keys(heads, 1, latent + rotated, latent),
        "attention.key_length_mla": unrotated + rotated,
        "attention.value_length_mla": value_size,
        "attention.q_lora_rank": query_rank,
        "attention.kv_lora_rank": latent,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 1e6,
        "rope.dimension_count": rotated,
        "leading_dense_block_count": 1,
        "expert_count": experts,
        "expert_used_count": 4,
        "expert_shared_count": 1,
        "expert_group_count": 1,
        "expert_group_used_count": 1,
        "expert_feed_forward_length": expert_width,
        "expert_weights_scale": 1.8,
        "expert_weights_norm": True,
        # Sigmoid. Without the key, llama.cpp knows that only by the real number of layers.
        "expert_gating_func": 2,
    }
    attention = {
        "attn_q_a.weight": _matrix(query_rank, hidden),
        "attn_q_a_norm.weight": _norm(query_rank),
        "attn_q_b.weight": _matrix(heads * (unrotated + rotated), query_rank),
        "attn_kv_a_mqa.weight": _matrix(latent + rotated, hidden),
        "attn_kv_a_norm.weight": _norm(latent),
        "attn_k_b.weight": Tensor((heads, latent, unrotated), latent**-0.5),  # It is transposed.
        "attn_v_b.weight": _matrix(heads, value_size, latent),
        "attn_output.weight": _matrix(hidden, heads * value_size, gain=_OUTPUT_GAIN),
        "ffn_norm.weight": _norm(hidden),
    }
    mixture = _experts(hidden, expert_width, experts) | _mlp(hidden, expert_width, "_shexp")
    mixture["exp_probs_b.bias"] = Tensor((experts,), 0.01)
    blocks = [attention | _mlp(hidden, width)] + [attention | mixture] * (layers - 1)
    return _model("deepseek2", metadata, vocabulary, hidden, blocks)


SHAPES = {
    "Qwen3.5-4B": qwen3_5_4b,
    "Qwen3-30B-A3B": qwen3_30b_a3b,
    "GLM-4.7-Flash": glm_4_7_flash,
}


def shape_gguf(name: str, layers: int | None = None) -> Path:
    """The file for one of `SHAPES`, which is made once. The mixtures have 8 layers by default."""
    model = SHAPES[name]() if layers is None else SHAPES[name](layers)
    stem = f"random{_VERSION}-{name}-{model.metadata['block_count']}-layers"
    target = llama_cpp.CACHE / f"{stem}-Q4_K_M.gguf"
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        random_gguf.write(model, target)
    return target


def _model(
    architecture: str,
    metadata: Mapping[str, object],
    vocabulary: int,
    hidden: int,
    blocks: Sequence[Tensors],
    is_tied: bool = False,
) -> Model:
    tensors = {
        "token_embd.weight": Tensor((vocabulary, hidden), 1.0),
        # Its signs are random, or a tied head would only ever repeat the last token.
        "output_norm.weight": Tensor((hidden,), 2 * hidden**-0.5),
    }
    if not is_tied:
        tensors["output.weight"] = tensors["token_embd.weight"]
    for index, block in enumerate(blocks):
        tensors[f"blk.{index}.attn_norm.weight"] = _norm(hidden)
        tensors |= {f"blk.{index}.{name}": tensor for name, tensor in block.items()}
    sizes = {"block_count": len(blocks), "embedding_length": hidden}
    return Model(architecture, {**sizes, **metadata}, tensors)


def _attention_keys(heads: int, kv_heads: int, key_size: int, value_size: int) -> dict[str, int]:
    return {
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": key_size,
        "attention.value_length": value_size,
    }


def _attention(hidden: int, heads: int, kv_heads: int, head_size: int) -> Tensors:
    return {
        "attn_q.weight": _matrix(heads * head_size, hidden),
        "attn_k.weight": _matrix(kv_heads * head_size, hidden),
        "attn_v.weight": _matrix(kv_heads * head_size, hidden),
        "attn_q_norm.weight": _norm(head_size),
        "attn_k_norm.weight": _norm(head_size),
        "attn_output.weight": _matrix(hidden, heads * head_size, gain=_OUTPUT_GAIN),
    }


def _experts(hidden: int, width: int, experts: int) -> Tensors:
    router = {"ffn_gate_inp.weight": _matrix(experts, hidden)}
    return router | _mlp(hidden, width, "_exps", stack=(experts,))


def _mlp(hidden: int, width: int, suffix: str = "", stack: tuple[int, ...] = ()) -> Tensors:
    return {
        f"ffn_gate{suffix}.weight": _matrix(*stack, width, hidden),
        f"ffn_up{suffix}.weight": _matrix(*stack, width, hidden),
        f"ffn_down{suffix}.weight": _matrix(*stack, hidden, width, gain=_OUTPUT_GAIN),
    }


def _matrix(*shape: int, gain: float = 1.0) -> Tensor:
    """Its outputs are `gain` times as large as its inputs."""
    return Tensor(shape, gain * shape[-1] ** -0.5)


def _norm(size: int) -> Tensor:
    return Tensor((size,), 0.1, mean=1.0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--layers", type=int)
    arguments = parser.parse_args()
    for name in arguments.only:
        print(shape_gguf(name, arguments.layers))


if __name__ == "__main__":
    main()
