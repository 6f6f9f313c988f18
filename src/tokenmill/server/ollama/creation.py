"""From the body of `/api/create` to a model of the library. No field is taken for a path."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

from tokenmill.catalog import library
from tokenmill.catalog.library import LocalModel
from tokenmill.catalog.ollama_settings import Settings, settings_from_ollama
from tokenmill.contracts.errors import BadRequestError, ModelNotFoundError
from tokenmill.loaders.gguf.parts import gguf_models, part_names
from tokenmill.loaders.gguf.projector import is_projector
from tokenmill.loaders.huggingface.safetensors_files import ADAPTER_FILES, is_adapter
from tokenmill.loaders.sources import created
from tokenmill.quant.recipes import QUANTIZATIONS
from tokenmill.server.ollama import uploads
from tokenmill.server.ollama.schema import CreateBody
from tokenmill.system.progress import OnProgress

_PROJECTOR_FILE = "mmproj.gguf"


def settings_of(name: str, body: CreateBody) -> Settings:
    """Checks all that needs no file, so that a mistake shows before a download."""
    created.check_name(name)
    files, adapters = _with_gguf_names(body.get("files") or {}), body.get("adapters") or {}
    if bool(body.get("from")) == bool(files):
        raise BadRequestError("Give either from or files. A Modelfile's text is not read.", "from")
    if body.get("remote_host"):
        raise BadRequestError.at("remote_host", " is not supported: models run on this server.")
    # An adapter's files name their base model, which could be any folder on this machine.
    if any(Path(file).name.lower() in ADAPTER_FILES for file in files):
        raise BadRequestError.at("files", " holds an adapter, which belongs in adapters.")
    if adapters and not is_adapter(adapters):
        problem = f" must have PEFT's {' and '.join(ADAPTER_FILES)}. GGUF adapters are not read."
        raise BadRequestError.at("adapters", problem)

    settings = settings_from_ollama(
        system=body.get("system"),
        parameters=body.get("parameters"),
        messages=body.get("messages"),
        template=body.get("template"),
        license=body.get("license"),
    )
    if asked := body.get("quantize") or body.get("quantization"):
        settings.fields["quantization"] = recipe = asked.lower().partition("_")[0]
        if recipe not in QUANTIZATIONS:
            raise BadRequestError.at("quantize", " must be of 4, 5, 6 or 8 bits, such as q4_K_M.")
        settings.notes.append(f"For {asked}, the model is quantized to {recipe} as it loads.")
    if body.get("renderer") or body.get("parser"):
        settings.notes.append("renderer and parser are not used. The chat template does their job.")
    if unused := _unused_gguf_files(files):
        settings.notes.append(f"These files are not used: {', '.join(unused)}.")
    return settings


def create(name: str, body: CreateBody, settings: Settings, on_progress: OnProgress) -> None:
    files, adapters = _with_gguf_names(body.get("files") or {}), body.get("adapters") or {}
    fields = dict(settings.fields)
    with contextlib.ExitStack() as stack:
        if adapters:
            fields["adapter"] = str(stack.enter_context(uploads.staged(adapters)))
        base: LocalModel | Path
        if files:
            base = stack.enter_context(uploads.staged(files)) / (_gguf_model(files) or "")
        else:
            base = _found_or_pulled(body.get("from") or "", on_progress)
        model = library.create(name, base, fields)
    uploads.hand_over(files, model.path if model.path.is_dir() else model.path.parent)
    if adapters:
        uploads.hand_over(adapters, Path(model.settings["adapter"]))


def _found_or_pulled(name: str, on_progress: OnProgress) -> LocalModel:
    try:
        return library.find(name, exact=True)
    except ModelNotFoundError:
        return library.pull(name, on_progress, hub_only=True)


def _with_gguf_names(files: Mapping[str, str]) -> Mapping[str, str]:
    """A lone file is a GGUF model, whatever it is called. Those in Ollama's store have no suffix.

    A vision projector gets the name under which it is found beside the model.
    """
    others: dict[str, str] = {}
    projector: dict[str, str] = {}
    for name, digest in files.items():
        if not projector and _is_projector(digest):
            projector[_PROJECTOR_FILE] = digest
        else:
            others[name] = digest
    if len(others) == 1 and not _gguf_model(others):
        others = {"model.gguf": next(iter(others.values()))}
    return others | projector


def _is_projector(digest: str) -> bool:
    try:
        return is_projector(uploads.upload_path(digest))
    except BadRequestError:  # Staging the files reports a bad digest.
        return False


def _gguf_model(files: Mapping[str, str]) -> str | None:
    models = gguf_models(list(files))
    if len(models) > 1:
        raise BadRequestError.at("files", f" holds {len(models)} models, and must hold one.")
    return next(iter(models), None)


def _unused_gguf_files(files: Mapping[str, str]) -> list[str]:
    """Those beside a GGUF model, such as an importance matrix."""
    model = _gguf_model(files)
    return [] if model is None else sorted(files.keys() - {*part_names(model), _PROJECTOR_FILE})
