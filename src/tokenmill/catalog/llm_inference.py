"""The model files of OpenCSG's llm-inference."""

import json
from typing import Any

from tokenmill.catalog.document import Document
from tokenmill.catalog.foreign import Conversion
from tokenmill.catalog.schema import ModelEntry
from tokenmill.catalog.sections import Autoscaling
from tokenmill.loaders.sources.downloads import without_secrets
from tokenmill.loaders.sources.git import is_git_url

_SCALING = "deployment_config.autoscaling_config"
_START = "model_conf.initialization"
_LOADING = f"{_START}.initializer.from_pretrained_kwargs"
_MIRROR = f"{_START}.s3_mirror_config"
_GENERATION = "model_conf.generation"
_SAMPLING = f"{_GENERATION}.generate_kwargs"

_MOVES = {
    _SCALING: {key: f"autoscaling.{key}" for key in Autoscaling.model_fields},
    "deployment_config": {"max_ongoing_requests": "max_ongoing_requests"},
    "scaling_config": {
        "num_workers": "num_workers",
        "num_cpus_per_worker": "cpus",
        "num_gpus_per_worker": "gpus",
        "resources_per_worker": "resources",
        "placement_strategy": "placement_strategy",
        "pg_timeout_s": "start_timeout_s",
    },
    "model_conf": {"model_id": "name", "max_input_words": "predict.max_input_words"},
    _LOADING: {
        "max_model_len": "engine.max_single_sequence_length",
        "n_ctx": "engine.max_single_sequence_length",
        "gpu_memory_utilization": "engine.gpu_memory_utilization",
    },
    _GENERATION: {
        "max_batch_size": "engine.max_num_sequence",
        "prompt_format": "predict.prompt_format",
    },
    _SAMPLING: {
        "max_tokens": "defaults.max_tokens",
        "max_new_tokens": "defaults.max_tokens",
        "min_new_tokens": "defaults.min_tokens",
        "repeat_penalty": "defaults.repetition_penalty",
        **{
            key: f"defaults.{key}"
            for key in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "seed")
        },
        **{key: f"defaults.{key}" for key in ("num_beams", "length_penalty", "early_stopping")},
    },
}
# What llm-inference takes where a file says nothing.
_USUAL = {
    "gpus": 1,
    "predict.max_input_words": 400,
    "predict.prompt_format": "",
    "autoscaling.upscale_delay_s": 30,
    "autoscaling.downscale_delay_s": 600,
}
_USUAL_SAMPLING = {"max_tokens": 256, "top_p": 0.92, "top_k": 0}
_PUBLIC_TEXTS = ("model_id", "model_task", "model_description", "model_url")
_PUBLIC_GENERATION = ("max_batch_size", "generate_kwargs", "stopping_sequences")


def is_llm_inference(content: Any) -> bool:
    return isinstance(content, dict) and "model_conf" in content


def convert(document: Document) -> tuple[list[ModelEntry], list[str]]:
    """The file's model, unless it is switched off, and the settings without effect."""
    file = Conversion(document, (), document.content)
    if file.take("enabled", bool) is False:
        return [], []
    for own_path, value in _USUAL.items():
        file.put(own_path, value)
    if file.take("model_conf.model_task", str) != "text-generation":
        file.move(_SAMPLING, {"max_length": "defaults.max_tokens"})  # It counts no prompt there.
    for section, own_paths in _MOVES.items():
        file.move(section, own_paths)
    file.take("model_conf.warmup")  # Every model is warmed up.
    _convert_source(file)
    _convert_generation(file, document.content["model_conf"].get("generation"))
    file.put("predict.metadata", _public_part(document.content))
    return [file.entry()], file.left_over()


def _convert_source(file: Conversion) -> None:
    if (model_id := file.take("model_conf.model_id", str)) is None:
        raise file.error("model_conf", "model_id is needed.")
    model = file.take(f"{_START}.hf_model_id", str) or model_id
    revision = None
    if bucket := file.take(f"{_MIRROR}.bucket_uri", str):
        model = bucket
    elif repository := file.take(f"{_MIRROR}.git_uri", str):
        model = repository if is_git_url(repository) else f"git+{repository}"
    else:
        revision = file.take(f"{_LOADING}.revision", str)
    if name := file.take(f"{_START}.initializer.model_filename", str):
        model += f":{name}"
    file.put("model", f"{model}@{revision}" if revision else model, "model_conf.model_id")

    environment = dict(file.take(f"{_START}.runtime_env", dict) or {})
    if endpoint := file.take(f"{_MIRROR}.endpoint_url", str):
        variables = file.take(f"{_START}.runtime_env.env_vars", dict) or {}
        environment["env_vars"] = {"FSSPEC_S3_ENDPOINT_URL": endpoint, **variables}
    file.put("runtime_env", environment or None, f"{_START}.runtime_env")


def _convert_generation(file: Conversion, generation: dict[str, Any] | None) -> None:
    if generation is not None and generation.get("generate_kwargs") is None:
        for key, value in _USUAL_SAMPLING.items():
            file.put(f"defaults.{key}", value)
    if file.take(f"{_SAMPLING}.do_sample", bool) is False:
        file.put("defaults.temperature", 0)
    path = f"{_GENERATION}.stopping_sequences"
    given = [*(file.take(path, list) or ()), file.take(f"{_SAMPLING}.eos_token", str)]
    stops = [int(stop) if isinstance(stop, str) and stop.isdecimal() else stop for stop in given]
    texts = [stop for stop in stops if isinstance(stop, str)]
    tokens = [stop for stop in stops if not isinstance(stop, str | None)]
    file.put("defaults.stop", texts or None, path)
    file.put("defaults.stop_token_ids", tokens or None, path)


def _public_part(content: dict[str, Any]) -> dict[str, Any]:
    """Any caller may read this, and all other settings may hold credentials, paths or prompts."""
    model = content["model_conf"]
    public = {key: without_secrets(str(model[key])) for key in _PUBLIC_TEXTS if model.get(key)}
    generation = model.get("generation") or {}
    settings = {"generation": {k: v for k, v in generation.items() if k in _PUBLIC_GENERATION}}
    if "max_input_words" in model:
        settings["max_input_words"] = model["max_input_words"]
    # YAML has values that JSON lacks, such as dates.
    return {"model_conf": public | json.loads(json.dumps(settings, default=str, skipkeys=True))}
