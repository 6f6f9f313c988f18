"""A checkpoint's MTP head in plain torch, around a decoder layer of transformers."""

import copy
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.support.heads import Eagle

_QWEN_PARTS = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")
_DEEPSEEK_PARTS = ("enorm", "hnorm", "eh_proj", "shared_head.norm")


class Mtp:
    """transformers drops the head, so it loads a copy whose last layer and norm are the head's."""

    def __init__(self, entry, folder, scratch):
        self._target = entry.load(folder)
        tensors = load_file(folder / "model.safetensors")
        layers = self._target.config.get_text_config().num_hidden_layers
        if "mtp.fc.weight" in tensors:
            layer, parts = "mtp.layers.0.", [f"mtp.{part}" for part in _QWEN_PARTS]
        else:
            layer = f"model.layers.{layers}."
            parts = [layer + part for part in _DEEPSEEK_PARTS]
        *gains, self._projection, last_gain = (tensors[f"{part}.weight"] for part in parts)

        copied = {name: own for name, own in tensors.items() if not name.startswith(layer)}
        for name in list(copied):
            if inner := re.search(rf"\.layers\.{layers - 1}\.(.*)", name):
                copied[name] = tensors[layer + inner[1]]
            elif name.endswith("model.norm.weight"):
                copied[name] = last_gain.clone()
        shutil.copytree(folder, scratch)
        save_file(copied, scratch / "model.safetensors")
        self._decoder = entry.load(scratch).get_decoder()
        self._norms = [self._norm_with(gain) for gain in gains]

    def _norm_with(self, gain):
        norm = copy.deepcopy(self._decoder.norm)
        norm.weight.data = gain
        return norm

    def states(self, tokens):
        return self._target.get_decoder()(tokens).last_hidden_state

    def __call__(self, next_tokens, states):
        embedded = self._target.get_input_embeddings()(next_tokens)
        normed = [norm(x) for norm, x in zip(self._norms, (embedded, states), strict=True)]
        x = torch.cat(normed, -1) @ self._projection.T
        # The decoder makes the rotation and the mask, and its last layer gets x as its input.
        last = self._decoder.layers[-1]
        with last.register_forward_pre_hook(lambda _, inputs: (x, *inputs[1:])):
            hidden = self._decoder(next_tokens, use_cache=False).last_hidden_state
        return hidden, self._target.lm_head(hidden)

    by_target_token = Eagle.by_target_token
    chances_after = Eagle.chances_after
