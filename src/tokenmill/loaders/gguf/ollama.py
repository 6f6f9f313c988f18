"""Ollama's library has files from a converter of its own, which spells some things otherwise."""

import base64
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from tokenmill.loaders.arrays import ArrayCatalog, StoredArray
from tokenmill.loaders.files import damaged
from tokenmill.loaders.gguf.header import Metadata
from tokenmill.loaders.gguf.vocabulary import TEMPLATE_KEY

# From Ollama's keys to llama.cpp's, both without the architecture's prefix.
_KEYS = {
    "attention.head_dim": "attention.key_length",
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.swa.freq_base": "rope.freq_base_swa",
    "rope.swa.dimension_count": "rope.dimension_count_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
_LATENT_TENSORS = {".ffn_latent_in.": ".ffn_latent_down.", ".ffn_latent_out.": ".ffn_latent_up."}
_EMBEDDING_GEMMA_TENSORS = {
    "dense.0.weight": "dense_2.weight",
    "dense.1.weight": "dense_3.weight",
    "norm.weight": "output_norm.weight",
}
_OTHER_MODELS = ("v.", "a.", "mm.", "mtp.", "model.vision_tower.")
_ARCHITECTURE = "general.architecture"
_TOKENIZER_MODEL = "tokenizer.ggml.model"
_CHARACTER_MAP = "tokenizer.ggml.precompiled_charsmap"
# Only Ollama writes these keys of Gemma 3: the first for its 1B model, the second for the others.
_GEMMA3_MARKS = ("gemma3.rope.global.freq_base", "gemma3.vision.block_count")
# Ollama keeps Gemma 3's format in a Go template, outside the file.
_GEMMA3_TEMPLATE = r"""{{- bos_token }}
{%- for turn in messages %}
    {%- if turn.role != loop.cycle("user", "assistant") %}
        {{- raise_exception("The user and the assistant must take turns.") }}
    {%- endif %}
    {{- "<start_of_turn>" + loop.cycle("user", "model") + "\n" }}
    {{- (turn.content | trim) + "<end_of_turn>\n" }}
{%- endfor %}
{%- if add_generation_prompt %}{{ "<start_of_turn>model\n" }}{% endif %}"""


def in_usual_spelling(
    metadata: Metadata, arrays: Iterable[StoredArray] = ()
) -> tuple[Metadata, list[StoredArray]]:
    """A file's metadata and tensors as llama.cpp's converter has them."""
    architecture, arrays = metadata.require(_ARCHITECTURE, str), list(arrays)
    prefix = f"{architecture}."
    values = {key: value for key, value in metadata.values.items() if not key.startswith(prefix)}
    own = {key.removeprefix(prefix): v for key, v in metadata.values.items() if key not in values}

    names = {array.name: _usual_name(array.name) for array in arrays}
    if architecture == "gemma3" and "dense.0.weight" in names:
        architecture = values[_ARCHITECTURE] = "gemma-embedding"
        own.pop("attention.causal", None)
        names |= _EMBEDDING_GEMMA_TENSORS
    arrays = [replace(array, name=names[array.name]) for array in arrays]

    for key in _misleading_keys(architecture, own):
        own.pop(key, None)
    for theirs, usual in _KEYS.items():
        # A key whose two spellings disagree keeps both, so that the file is refused.
        if theirs in own and own.get(usual, own[theirs]) == own[theirs]:
            own[usual] = own.pop(theirs)
    own |= _sizes_from_tensors(architecture, arrays)
    values |= {f"{architecture}.{key}": value for key, value in own.items()}
    return replace(metadata, values=values | _tokenizer_keys(metadata, architecture)), arrays


def skip_other_models(arrays: ArrayCatalog) -> None:
    """Ollama's files hold the vision and audio towers and the MTP layers beside the text model."""
    arrays.skip_all(lambda name: name.startswith(_OTHER_MODELS))


def _usual_name(name: str) -> str:
    for theirs, usual in _LATENT_TENSORS.items():
        name = name.replace(theirs, usual)
    return name


def _misleading_keys(architecture: str, own: dict[str, Any]) -> list[str]:
    """These do not describe the model, and Ollama's own engine does not follow them."""
    if "attention.head_dim" in own:
        return ["rope.dimension_count"]  # It is the hidden size by the heads, whatever their size.
    if architecture == "gemma3" and "rope.global.freq_base" in own:
        return ["final_logit_softcapping"]  # The first files have Gemma 2's.
    if architecture == "glm4moelite":  # These hold the absorbed sizes, and the plain keys a head's.
        return ["attention.key_length_mla", "attention.value_length_mla"]
    return []


def _sizes_from_tensors(architecture: str, arrays: list[StoredArray]) -> dict[str, int]:
    """Nemotron's files lack their latent size, and LFM2's may state the width of an ungated MLP."""
    sizes = {}
    for array in arrays:
        if array.name.endswith(".ffn_latent_down.weight"):
            sizes["moe_latent_size"] = array.shape[0]
        if architecture == "lfm2" and array.name == "blk.0.ffn_gate.weight":
            sizes["feed_forward_length"] = array.shape[0]
    return sizes


def _tokenizer_keys(metadata: Metadata, architecture: str) -> dict[str, Any]:
    values: dict[str, Any] = {}
    if architecture == "gemma4" and metadata.values.get(_TOKENIZER_MODEL) == "llama":
        values[_TOKENIZER_MODEL] = "gemma4"  # It has merges, and its scores mean nothing.
    if architecture == "gemma3" and any(key in metadata.values for key in _GEMMA3_MARKS):
        values[TEMPLATE_KEY] = metadata.values.get(TEMPLATE_KEY) or _GEMMA3_TEMPLATE
    letters = metadata.values.get(_CHARACTER_MAP)
    if isinstance(letters, list) and letters and isinstance(letters[0], str):
        try:
            values[_CHARACTER_MAP] = list(base64.b64decode("".join(letters), validate=True))
        except ValueError:
            raise damaged(metadata.path, f"{_CHARACTER_MAP} is neither bytes nor Base64") from None
    return values
