"""Qwen's models that see."""

import torch

from tests.support.checkpoints import edit_tensors
from tests.support.family_entries.hybrid import Hybrid
from tests.support.tiny_models import EXPERTS, GROUPED, IMAGE, Known

_TOWER = {"hidden_size": 48, "intermediate_size": 56, "depth": 3, "num_heads": 2}
_TOWER |= {"patch_size": 4, "out_hidden_size": 96}
_WINDOWS = _TOWER | {"window_size": 24, "fullatt_block_indexes": [1]}
_TABLE = _TOWER | {"num_position_embeddings": 25}
_DEEPSTACK = _TABLE | {"deepstack_visual_indexes": [0, 2]}
_DELTA = {"head_dim": 32, "linear_key_head_dim": 12, "linear_value_head_dim": 20}
_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA |= {"layer_types": ["linear_attention", "full_attention"]}


class _MarksPictures:
    def oracle(self, folder):
        """transformers finds the positions on three axes by a type for each token."""
        plain = super().oracle(folder)
        return lambda tokens, **inputs: plain(
            tokens, mm_token_type_ids=(torch.tensor([tokens]) == IMAGE).int(), **inputs
        )


class _Plain(_MarksPictures, Known):
    def prepare_for_gguf(self, folder):
        """The converter expects the experts transposed, as Qwen's own files have them."""

        def transpose(tensors):
            for name in [name for name in tensors if ".experts." in name]:
                tensors[name] = tensors[name].mT.contiguous()

        edit_tensors(folder, transpose)


class _Hybrid(_MarksPictures, Hybrid):
    pass


def _entry(model_type, text, sections, tower, kind=_Plain, **rope):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections, **rope}
    tokens = {"image_token_id": IMAGE, "video_token_id": IMAGE + 3}
    tokens |= {"vision_start_token_id": IMAGE + 1, "vision_end_token_id": IMAGE + 2}
    size = {"shortest_edge": 4 * 64, "longest_edge": 40 * 64}
    return kind(
        model_type,
        tokens | {"text_config": text | {"rope_parameters": rope}, "vision_config": tower},
        "ImageTextToText",
        gguf={} if kind is _Plain else None,
        processor=("Qwen2VLImageProcessorPil", {"patch_size": 4, "size": size}),
        image_tokens=("<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"),
        placeholder="<|vision_start|><|image_pad|><|vision_end|>",
    )


_HALF = {"partial_rotary_factor": 0.5}
_SHARED = EXPERTS | {"shared_expert_intermediate_size": 56}
ENTRIES = {
    "qwen2_5_vl": _entry("qwen2_5_vl", GROUPED, [2, 4, 6], _WINDOWS),
    "qwen3_vl": _entry("qwen3_vl", GROUPED | {"head_dim": 32}, [7, 5, 4], _DEEPSTACK),
    "qwen3_vl_moe": _entry("qwen3_vl_moe", EXPERTS | {"head_dim": 32}, [7, 5, 4], _DEEPSTACK),
    "qwen3_5 with pictures": _entry(
        "qwen3_5", GROUPED | _DELTA, [3, 3, 2], _TABLE, _Hybrid, **_HALF
    ),
    "qwen3_5_moe with pictures": _entry(
        "qwen3_5_moe", _SHARED | _DELTA, [3, 3, 2], _TABLE, _Hybrid, **_HALF
    ),
}
