"""Gemma 3 and 4 and Mistral 3 with their towers. Windows are shorter than a picture's tokens."""

from dataclasses import dataclass

import torch

from tests.support.checkpoints import edit_tensors
from tests.support.family_entries.dense import GEMMA_E, GEMMA_LARGE, Gemma4
from tests.support.tiny_models import GROUPED, IMAGE, Known

_KIND = "ImageTextToText"
_TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
_TOWER |= {"num_attention_heads": 2}
_GEMMA_TOKENS = ("<image_soft_token>", "<start_of_image>", "<end_of_image>")
_GEMMA_IDS = {"image_token_id": IMAGE, "boi_token_id": IMAGE + 1, "eoi_token_id": IMAGE + 2}
_GEMMA3_TEXT = GROUPED | {"head_dim": 32, "sliding_window": 11, "query_pre_attn_scalar": 200}
_GEMMA3_TEXT |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4}
_GEMMA4_TOWER = _TOWER | {"num_key_value_heads": 1, "head_dim": 16, "patch_size": 4}
_GEMMA4_TOWER |= {"position_embedding_size": 210}
_GEMMA4_PROCESSOR = "Gemma4ImageProcessorPil", {"patch_size": 4, "max_soft_tokens": 70}
_LOOKS_AHEAD = {"use_bidirectional_attention": "vision"}


@dataclass(frozen=True)
class _Gemma3(Known):
    def oracle(self, folder):
        logits = super().oracle(folder)

        def of(tokens, pixel_values, num_crops):
            is_image = torch.tensor([tokens]) == IMAGE
            return logits(tokens, pixel_values=pixel_values, token_type_ids=is_image.long())

        return of


@dataclass(frozen=True)
class _Gemma4(Gemma4):
    def make(self, folder):
        def randomize_buffers(tensors):
            for name, tensor in tensors.items():
                if name.endswith(("_min", "_max")):
                    tensor.uniform_(0.4, 1.2).mul_(-1 if name.endswith("_min") else 1)
                elif name.endswith(("std_bias", "std_scale")):
                    tensor.normal_(1, 0.3)

        edit_tensors(super().make(folder), randomize_buffers)
        return folder

    @property
    def image_processor(self):
        """transformers has the unified models' processor only for torchvision.

        Its merged patches are those of Gemma 4's, where a patch is as large as a token.
        """
        processor = super().image_processor
        if self.model_type == "gemma4_unified":
            processor.patch_size, processor.pooling_kernel_size = 12, 1
        return processor

    def load(self, folder):
        """With the masks that `generate` makes, which llama.cpp has too.

        A unified model's `forward` alone would let a picture see ahead in the full layers also.
        """

        def with_masks(model, _, inputs):
            rows = torch.zeros(*inputs["input_ids"].shape, 1)
            types = inputs.get("mm_token_type_ids", torch.zeros_like(inputs["input_ids"]))
            masks = model.create_masks_for_generate(
                model.config, rows, None, None, None, mm_token_type_ids=types
            )
            return (), inputs | {"attention_mask": masks}

        model = super().load(folder)
        model.register_forward_pre_hook(with_masks, with_kwargs=True)
        return model

    def oracle(self, folder):
        logits = super().oracle(folder)

        def of(tokens, num_soft_tokens_per_image, **patches):
            is_image = torch.tensor([tokens]) == IMAGE
            return logits(tokens, mm_token_type_ids=is_image.long(), **patches)

        return of


def _gemma4(model_type, text, vision):
    settings = {"text_config": text, "vision_config": vision} | _GEMMA_IDS
    processing = {"image_tokens": _GEMMA_TOKENS, "placeholder": _GEMMA_TOKENS[0]}
    return _Gemma4(model_type, settings, _KIND, processor=_GEMMA4_PROCESSOR, **processing)


ENTRIES = {
    "gemma3 vision": _Gemma3(
        "gemma3",
        {
            "text_config": _GEMMA3_TEXT,
            "vision_config": _TOWER | {"image_size": 32, "patch_size": 4},
            "mm_tokens_per_image": 16,
            **{key.replace("_id", "_index"): token for key, token in _GEMMA_IDS.items()},
        },
        _KIND,
        processor=("Gemma3ImageProcessorPil", {"size": {"height": 32, "width": 32}}),
        image_tokens=_GEMMA_TOKENS,
        placeholder=_GEMMA_TOKENS[1],
    ),
    "gemma4 vision small": _gemma4(
        "gemma4", GEMMA_E | {"pad_token_id": 5}, _GEMMA4_TOWER | {"use_clipped_linears": True}
    ),
    "gemma4 vision large": _gemma4(
        "gemma4", GEMMA_E | _LOOKS_AHEAD, _GEMMA4_TOWER | {"standardize": True}
    ),
    "gemma4 vision unified": _gemma4(
        "gemma4_unified",
        GEMMA_LARGE,
        {"patch_size": 4, "mm_embed_dim": 40, "output_proj_dims": 40, "mm_posemb_size": 70},
    ),
    "mistral3 vision": Known(
        "mistral3",
        {
            "text_config": GROUPED | {"model_type": "mistral", "sliding_window": None},
            "vision_config": _TOWER | {"model_type": "pixtral", "patch_size": 7, "image_size": 84},
            "image_token_index": IMAGE,
            "tie_word_embeddings": False,
        },
        _KIND,
        # transformers' processor hands its image processor the size of a token, as patch_size.
        processor=("PixtralImageProcessorPil", {"size": {"longest_edge": 84}, "patch_size": 14}),
        image_tokens=("[IMG]", "[IMG_BREAK]", "[IMG_END]"),
        placeholder="[IMG]",
    ),
}
