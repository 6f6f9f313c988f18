"""What a family's file declares, and how that file is found and imported on demand."""

import importlib
import os
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.contracts.layouts import GgufLayout, ProjectorLayout
from tokenmill.ir.ops import ShapeError
from tokenmill.ir.plan import ModelPlan
from tokenmill.models.config import Config, Overrides
from tokenmill.models.layers import Model
from tokenmill.models.unread_keys import check_unread_keys
from tokenmill.system import hardware

_PACKAGE = "tokenmill.models.families"
_FALLBACK_HEADS = ("ForQuestionAnswering", "ForMultipleChoice")


@dataclass(frozen=True)
class Family:
    model: Callable[[Config], Model]
    model_types: tuple[str, ...]
    """The values of `model_type` in config.json."""
    gguf: GgufLayout | None = None
    converts_to: str | None = None
    """The GGUF architecture of llama.cpp that `tokenmill convert` writes, if it can."""
    fallback_heads: tuple[str, ...] = ()
    """Endings of the names in `architectures` that are left to transformers."""
    projector: ProjectorLayout | None = None
    """How its vision tower lies in an mmproj file."""


def all_families(likely_name: str = "") -> Iterator[Family]:
    """Imports the families one by one, first those whose file's name starts like `likely_name`.

    So a search imports one file for "qwen3_moe", "qwen3moe" or "gemma3_text", and needs no table.
    """

    def likeness(module: str) -> tuple[int, int]:
        letters = [name.replace("_", "").replace("-", "") for name in (module, likely_name)]
        return len(os.path.commonprefix(letters)), -len(module)  # noqa: RUF071

    files = pkgutil.iter_modules(importlib.import_module(_PACKAGE).__path__)
    modules = (file.name for file in files)
    for module in sorted(modules, key=likeness, reverse=True):
        yield importlib.import_module(f"{_PACKAGE}.{module}").FAMILY


def find_family(model_type: str) -> Family | None:
    return next((own for own in all_families(model_type) if model_type in own.model_types), None)


def family_of(config: Config) -> Family:
    model_type = config.text("model_type")
    if (family := find_family(model_type)) is None:
        known = sorted(name for family in all_families() for name in family.model_types)
        raise config.error(f"model_type {model_type!r} is not supported; use {', '.join(known)}")
    return family


def find_gguf_layout(architecture: str, origin: str) -> GgufLayout:
    """`origin` names the file in the error."""
    known = []
    for family in all_families(architecture):
        if family.gguf is not None:
            if architecture in (family.gguf.architecture, *family.gguf.other_names):
                model_type = family.model_types[0]
                return replace(family.gguf, architecture=architecture, model_type=model_type)
            known.append(family.gguf.architecture)
    raise ModelLoadError(
        f"{origin} has the architecture {architecture[:80]!r}, which is not supported in GGUF. "
        "llama.cpp may run this file. Here, use the model's original folder with safetensors, "
        "which runs slowly through transformers if it has no native kernels "
        f"(`{hardware.install_command('transformers')}`). "
        f"GGUF files run for {', '.join(sorted(known))}."
    )


def find_projector_layout(kind: str) -> ProjectorLayout | None:
    for family in all_families(kind):
        if (layout := family.projector) and kind in (layout.kind, *layout.other_kinds):
            return replace(layout, model_type=family.model_types[0])
    return None


def plan_model(
    values: Mapping[str, Any], origin: str = "config.json", overrides: Overrides | None = None
) -> ModelPlan:
    """Traces the model that a config.json describes. `origin` names that file in errors."""
    config = Config(values, origin, overrides)
    try:
        plan = family_of(config).model(config).plan()
    except ShapeError as error:
        raise config.error(f"its sizes do not fit each other ({error})") from None
    check_unread_keys(config)
    return plan


def is_native(values: Mapping[str, Any]) -> bool:
    """Whether a family runs this config.json, or else transformers must."""
    model_type = values.get("model_type")
    if not isinstance(model_type, str):
        return True  # Planning it then says what is wrong.
    if (family := find_family(model_type)) is None:
        return False
    return not any(map(Config(values).is_architecture, _FALLBACK_HEADS + family.fallback_heads))
