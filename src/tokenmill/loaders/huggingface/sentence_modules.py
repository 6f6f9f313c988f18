"""The files in which sentence-transformers says how a text's rows become one vector."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.ir.ops import Activation
from tokenmill.ir.plan import DenseLayer, Pooling
from tokenmill.loaders.arrays import StoredArray
from tokenmill.loaders.files import damaged, read_json, read_json_value, require_inside
from tokenmill.loaders.huggingface.safetensors_files import WHOLE_FILE, list_arrays

MODULES_FILE = "modules.json"
_TEXT_FILE, _PROMPTS_FILE = "sentence_bert_config.json", "config_sentence_transformers.json"
MODULE_FILES = (
    *(MODULES_FILE, _TEXT_FILE, _PROMPTS_FILE),
    *("[0-9]_*/config.json", f"[0-9]_*/{WHOLE_FILE}"),
)
_MODES: dict[str, Literal["first", "last", "mean"]] = {
    **dict.fromkeys(("cls", "cls_token"), "first"),
    **dict.fromkeys(("mean", "mean_tokens"), "mean"),
    "lasttoken": "last",
}
_FUNCTIONS: dict[str, Activation] = {
    "Identity": "identity",
    "Tanh": "tanh",
    "ReLU": "relu",
    "GELU": "gelu",
}


def read_pooling(folder: Path) -> tuple[Pooling | None, list[StoredArray]]:
    """The pooling that modules.json describes, if any, and the arrays of its dense layers."""
    path = folder / MODULES_FILE
    if not os.path.lexists(path):
        return None, []
    modules = _read_modules(folder)
    kinds = [kind for kind, _ in modules]
    if kinds == ["Transformer"]:  # A cross-encoder, whose head is in the model itself.
        return None, []
    if kinds == ["Transformer", "LogitScore"]:
        pooling = Pooling("last", is_prompted=True, answer_tokens=_answer_tokens(modules[1][1]))
        return _with_text_settings(pooling, folder), []
    normalizes = kinds[-1:] == ["Normalize"]
    dense_modules = modules[2 : len(modules) - normalizes]
    if kinds[:2] != ["Transformer", "Pooling"] or any(kind != "Dense" for kind, _ in dense_modules):
        raise ModelLoadError(
            f"{path} has the modules {', '.join(kinds)}. Supported are Transformer and Pooling, "
            "then any number of Dense, then perhaps Normalize; or Transformer and LogitScore."
        )
    layers, arrays = [], []
    for number, (_, module) in enumerate(dense_modules):
        layers.append(_dense_layer(module / "config.json", f"dense.{number}.linear"))
        arrays += [
            replace(a, name=f"dense.{number}.{a.name}") for a in list_arrays(module / WHOLE_FILE)
        ]
    pooling = replace(
        _pooling(modules[1][1] / "config.json"), dense=tuple(layers), normalizes=normalizes
    )
    return _with_text_settings(pooling, folder), arrays


def scores_answers(folder: Path) -> bool:
    """Whether modules.json describes a reranker that puts its question through a chat template."""
    return any(kind == "LogitScore" for kind, _ in _read_modules(folder))


def _read_modules(folder: Path) -> list[tuple[str, Path]]:
    """The class and the folder of each module."""
    path = folder / MODULES_FILE
    try:
        return [
            (module["type"].rpartition(".")[2], folder / require_inside(module["path"], path))
            for module in read_json_value(path)
        ]
    except (AttributeError, LookupError, TypeError) as error:
        raise damaged(path, f"it is no list of modules: {error!r}") from None


def _pooling(path: Path) -> Pooling:
    settings = read_json(path)
    prefix = "pooling_mode_"
    flags = [
        key.removeprefix(prefix)
        for key, is_on in settings.items()
        if key.startswith(prefix) and is_on
    ]
    modes = settings.get("pooling_mode") or flags
    mode = "+".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    if mode not in _MODES:
        raise ModelLoadError(
            f"{path}: the pooling {mode!r} is not supported; use cls, mean or lasttoken."
        )
    return Pooling(_MODES[mode], skips_prompt=settings.get("include_prompt") is False)


def _answer_tokens(module: Path) -> tuple[int, ...]:
    path = module / "config.json"
    settings = read_json(path)
    tokens = [settings.get("true_token_id")]
    if settings.get("false_token_id") is not None:
        tokens.append(settings["false_token_id"])
    checked = tuple(token for token in tokens if type(token) is int and token >= 0)
    if len(checked) < len(tokens):
        raise damaged(path, "true_token_id and false_token_id must be token ids")
    return checked


def _dense_layer(path: Path, name: str) -> DenseLayer:
    settings = read_json(path)
    function = str(settings.get("activation_function", "Tanh")).rpartition(".")[2]
    if function not in _FUNCTIONS or settings.get("use_residual"):
        raise ModelLoadError(
            f"{path}: only a plain layer with {', '.join(_FUNCTIONS)} is supported."
        )
    width = _count(settings, "out_features", path)
    if width is None:
        raise damaged(path, "out_features is missing")
    return DenseLayer(name, width, settings.get("bias") is not False, _FUNCTIONS[function])


def _with_text_settings(pooling: Pooling, folder: Path) -> Pooling:
    text_path, prompts_path = folder / _TEXT_FILE, folder / _PROMPTS_FILE
    text, prompting = read_json(text_path, optional=True), read_json(prompts_path, optional=True)
    prompts, default = prompting.get("prompts") or {}, prompting.get("default_prompt_name")
    if not isinstance(prompts, dict) or default not in (None, *prompts):
        raise damaged(prompts_path, "default_prompt_name is not among its prompts")
    # Newer versions keep the length with the tokenizer.
    stated = read_json(folder / "tokenizer_config.json", optional=True).get("model_max_length")
    return replace(
        pooling,
        longest=_count(text, "max_seq_length", text_path)
        or (stated if type(stated) is int and stated > 1 else None),
        lowers_case=text.get("do_lower_case") is True,
        prompts={name: str(prompt or "") for name, prompt in prompts.items()},
        default_prompt=default,
        dimensions=_count(prompting, "truncate_dim", prompts_path),
    )


def _count(settings: dict[str, Any], key: str, path: Path) -> int | None:
    value = settings.get(key)
    if value is not None and (type(value) is not int or value < 1):
        raise ModelLoadError(f"{path}: {key} must be a positive whole number, not {value!r}.")
    return value
