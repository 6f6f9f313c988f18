"""Refuses a GGUF file that sets a key of its architecture which nothing has read."""

from collections.abc import Mapping
from typing import Any

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.contracts.layouts import GgufLayout
from tokenmill.loaders.gguf.header import Metadata

_WITHOUT_EFFECT = (
    # The tensors' shapes decide these, and are checked against the plan.
    *("vocab_size", "attention.value_length", "expert_shared_count"),
    # These describe the source.
    *("tensor_data_layout", "rope.scaling.finetuned"),
    # Converters once wrote it for every architecture, Qwen1.5 among them. GPT-NeoX reads it.
    "use_parallel_residual",
)
# Ollama's files hold the other towers beside the text model.
_OTHER_TOWERS = ("vision.", "audio.", "mm.")
# A zero switches any key off. These have a further value that does.
_NEUTRAL = {
    "attention.causal": True,
    "expert_gating_func": 1,  # Softmax.
    **dict.fromkeys(("expert_group_count", "expert_group_used_count", "expert_weights_scale"), 1),
    **dict.fromkeys(("embedding_scale", "residual_scale", "logit_scale"), 1),
    **dict.fromkeys(("rope.scaling.attn_factor", "rope.scaling.yarn_ext_factor"), 1),
    "attention.rope_pattern": True,
}
# llama.cpp reads these outside the architecture's prefix. They rotate the inputs of products.
_OTHER_ARITHMETIC = "prism.hadamard."


def refuse_unread_keys(metadata: Metadata, layout: GgufLayout, read: set[str]) -> None:
    """`read` holds keys with or without the architecture's prefix."""
    prefix = f"{layout.architecture}."
    passed = {*read, *layout.accepted_keys, *_WITHOUT_EFFECT}
    own = {key.removeprefix(prefix): value for key, value in metadata.values.items()}
    for name, value in metadata.values.items():
        key = name.removeprefix(prefix)
        if not name.startswith((prefix, _OTHER_ARITHMETIC)) or key.startswith(_OTHER_TOWERS):
            continue
        if key in layout.fixed_keys:
            is_supported = value == layout.fixed_keys[key]
        else:
            is_supported = key in passed or name in passed or _is_off(key, value, own)
        if not is_supported:
            raise ModelLoadError(
                f"{metadata.path} sets {name[:120]} to {repr(value)[:80]}, which is not supported. "
                "Use another model."
            )


def _is_off(key: str, value: Any, own: Mapping[str, Any]) -> bool:
    if key.endswith("_swa") or key == "attention.sliding_window_pattern":
        is_as_elsewhere = key.endswith("_swa") and value == own.get(key.removesuffix("_swa"))
        return is_as_elsewhere or not own.get("attention.sliding_window")
    values = value if isinstance(value, list) else [value]  # One for each layer.
    if all(isinstance(each, bool) for each in values):
        return all(each is _NEUTRAL.get(key) for each in values)
    return all(each in (0, _NEUTRAL.get(key)) for each in values)
