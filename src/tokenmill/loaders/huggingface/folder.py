"""A folder with config.json and safetensors."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.loaders.arrays import ArrayCatalog
from tokenmill.loaders.checkpoint import Checkpoint
from tokenmill.loaders.files import read_json, token_ids
from tokenmill.loaders.huggingface.awq import AwqStore
from tokenmill.loaders.huggingface.bitsandbytes import BitsAndBytesStore
from tokenmill.loaders.huggingface.compressed import CompressedStore, Fp8Store, ModelOptStore
from tokenmill.loaders.huggingface.float4 import Mxfp4Store
from tokenmill.loaders.huggingface.gptq import GptqStore
from tokenmill.loaders.huggingface.safetensors_files import (
    MODELOPT_FILE,
    QUANTIZATION_FILES,
    read_arrays,
)
from tokenmill.loaders.huggingface.sentence_modules import read_pooling
from tokenmill.loaders.huggingface.store import SafetensorsStore
from tokenmill.loaders.tokenizers.folder import read_vocabulary

_START_TOKENS = ("decoder_start_token_id", "forced_bos_token_id")
_GENERATION_KEYS = (
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty"),
    *("max_length", "max_new_tokens", "min_length", "min_new_tokens", "num_beams", "stop_strings"),
    *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "encoder_repetition_penalty"),
    *("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias"),
    *("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"),
    *("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "length_penalty", "early_stopping"),
)
_STORES: dict[str, type[SafetensorsStore]] = {
    "gptq": GptqStore,
    "awq": AwqStore,
    "compressed-tensors": CompressedStore,
    "fp8": Fp8Store,
    "fbgemm_fp8": Fp8Store,
    "mxfp4": Mxfp4Store,
    "mxfp8": Fp8Store,
    "modelopt": ModelOptStore,
    "modelopt_mixed": ModelOptStore,
    "bitsandbytes": BitsAndBytesStore,
}


def read_huggingface(folder: Path) -> Checkpoint:
    config_path, generation_path = folder / "config.json", folder / "generation_config.json"
    config = read_json(config_path)
    generation_config = read_json(generation_path, optional=True)
    if not generation_path.exists():
        generation_config, generation_path = _older_generation_config(config), config_path
    settings, origin = _quantization_settings(folder, config)
    scheme = str(settings.get("quant_method")).lower() if settings else None
    if scheme is not None and scheme not in _STORES:
        raise ModelLoadError(
            f"{origin}: the quantization method {scheme!r} is not supported. Use the unquantized "
            f"model, or a copy in GGUF or one of {', '.join(_STORES)}."
        )
    pooling, dense_arrays = read_pooling(folder)
    arrays = ArrayCatalog(folder, "config.json", read_arrays(folder) + dense_arrays)
    store = _STORES.get(scheme or "", SafetensorsStore)(arrays, settings, origin)

    vocabulary = read_vocabulary(folder)
    # The files often disagree, and a model that meets any of these has ended its turn.
    end_tokens = vocabulary.end_tokens | token_ids(config, "eos_token_id", config_path)
    end_tokens |= token_ids(generation_config, "eos_token_id", generation_path)
    starts = {key: generation_config[key] for key in _START_TOKENS if key in generation_config}
    return Checkpoint(
        container="safetensors",
        scheme=scheme,
        config=config | starts,
        generation_config=generation_config,
        config_origin=str(config_path),
        generation_origin=str(generation_path),
        vocabulary=replace(vocabulary, end_tokens=end_tokens),
        tensors=store,
        pooling=pooling,
        image_settings=_image_settings(folder),
    )


def _older_generation_config(config: dict[str, Any]) -> dict[str, Any]:
    """Before generation_config.json, its settings were part of config.json."""
    found: dict[str, Any] = {}
    for owner in (config.get("decoder"), config.get("text_config"), config):
        if isinstance(owner, dict):
            found |= {key: owner[key] for key in _GENERATION_KEYS if owner.get(key) is not None}
    return found


def _image_settings(folder: Path) -> dict[str, Any]:
    inner = read_json(folder / "processor_config.json", optional=True).get("image_processor")
    if isinstance(inner, dict):
        return inner
    return read_json(folder / "preprocessor_config.json", optional=True)


def _quantization_settings(folder: Path, config: dict[str, Any]) -> tuple[dict[str, Any], Path]:
    settings: dict[str, Any] = {}
    origin = folder / "config.json"
    for name, method in zip(QUANTIZATION_FILES, ("gptq", "awq"), strict=True):
        if found := read_json(folder / name, optional=True):
            settings, origin = {"quant_method": method} | found, folder / name
    modelopt = read_json(folder / MODELOPT_FILE, optional=True).get("quantization")
    if isinstance(modelopt, dict):
        settings, origin = {"quant_method": "modelopt"} | modelopt, folder / MODELOPT_FILE
    inner = config.get("quantization_config") or config.get("compression_config")
    if not inner and isinstance(text := config.get("text_config"), dict):  # As in Kimi K2.5.
        inner = text.get("quantization_config")
    if not inner:
        return settings, origin
    if not isinstance(inner, dict):
        raise ModelLoadError(f"{folder}/config.json: quantization_config must be an object.")
    if inner.get("load_in_4bit") or inner.get("load_in_8bit"):  # Early ones name no method.
        settings["quant_method"] = "bitsandbytes"
    return settings | inner, folder / "config.json"
