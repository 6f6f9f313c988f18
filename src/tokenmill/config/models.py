"""The options of loading a model, apart from its engine's, and of keeping several loaded."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal

from tokenmill.config.option import Option, refuse_empty, size_option
from tokenmill.contracts.errors import ConfigError
from tokenmill.contracts.reply_form import ReasoningEffort

NO_PROJECTOR = "none"
"""The value of `mmproj` with which a GGUF model runs without its vision tower."""
_DEVICES = re.compile(r"auto|reference|torch-cpu|mps|cpu(:0)?|(cuda|rocm|vulkan|metal)(:\d{1,3})?")
_LONGEST_IDLE_SECONDS = 1e9


def checked_device(device: str) -> str:
    """Checks only the name. Whether this machine has the device shows when it is opened."""
    if not isinstance(device, str) or not _DEVICES.fullmatch(device):
        raise ConfigError(
            f"The device {device!r} is not available. "
            "Use auto, cpu, cuda[:N], rocm, mps, vulkan, metal, torch-cpu or reference."
        )
    return device


def checked_quantization(name: str) -> str:
    """The name's key in `RECIPES`."""
    from tokenmill.quant.recipes import OWN_RECIPES, RECIPES  # It imports NumPy.

    if (key := str(name).lower()) not in RECIPES:
        raise ConfigError(
            f"The quantization must be {', '.join(OWN_RECIPES)} or a scheme of MLC LLM such as "
            f"q4f16_1, not {name!r}. To choose among GGUF files, write MODEL:Q4_K_M."
        )
    return key


def _check_adapters(adapters: Mapping[str, object]) -> None:
    if not all(name and name.isprintable() and path for name, path in adapters.items()):
        raise ValueError


def _read_adapters(entries: list[str]) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for entry in entries:
        name, _, path = entry.partition("=")
        if not name or not path:
            raise ConfigError(f"--lora takes NAME=PATH, not {entry!r}.")
        if name in adapters:
            raise ConfigError(f"--lora: the name {name!r} is taken.")
        adapters[name] = path
    return adapters


def _check_hosts(hosts: Sequence[str]) -> None:
    if not all(hosts):
        raise ValueError


def _check_idle_time(seconds: float | Literal["never"]) -> None:
    if seconds != "never" and not 0 <= seconds <= _LONGEST_IDLE_SECONDS:
        raise ValueError


Adapters = Annotated[
    Mapping[str, str | os.PathLike[str]],
    Option(
        "LoRA adapters in PEFT's format, by name. A request chooses an adapter by giving "
        "that name as its model.",
        check=_check_adapters,
        expected="a mapping of names to the folders of adapters",
        metavar="NAME=PATH",
        parse=_read_adapters,
        repeats=True,
    ),
]
IdleTime = float | Literal["never"]


def idle_option(help: str) -> Option:
    expected = "a number of seconds, or never"
    return Option(help, check=_check_idle_time, expected=expected, metavar="SECONDS|never")


@dataclass
class ModelOptions:
    """The keywords of `Engine` that are also flags and keys of an entry in a model file."""

    quantization: Annotated[
        str | None,
        Option(
            "Convert the weights while loading, to q4, q5, q6, q8, f16, bf16 or f32. By default, "
            "as stored.",
            check=checked_quantization,
            flags=("--quantization", "-q"),
        ),
    ] = None
    device: Annotated[
        str,
        Option(
            "Where the model runs: auto, cpu, cuda[:N], rocm[:N], mps, vulkan[:N], metal or "
            "torch-cpu.",
            check=checked_device,
        ),
    ] = "auto"
    threads: Annotated[
        int | None,
        Option("The number of CPU threads. By default, one for each usable physical core.", ge=1),
    ] = None
    lora: Adapters = field(default_factory=dict)
    allow_media_hosts: Annotated[
        Sequence[str],
        Option(
            "The hosts from which a request's image URLs may be fetched.",
            check=_check_hosts,
            expected="a list of host names",
        ),
    ] = ()
    system: Annotated[
        str | None, Option("A system prompt for every chat that does not start with its own.")
    ] = None
    chat_template: Annotated[
        str | os.PathLike[str] | None,
        Option(
            "A Jinja chat template, or a file that holds one. By default, the model's.",
            check=refuse_empty,
            expected="a template or a path",
            metavar="FILE",
        ),
    ] = None
    reasoning_effort: Annotated[
        ReasoningEffort | None,
        Option(
            "How much a reasoning model thinks, unless a request sets it. By default, as the "
            "chat template decides."
        ),
    ] = None
    adapter: Annotated[
        str | os.PathLike[str] | None,
        Option(
            "A PEFT adapter that is merged into the model as it loads.",
            check=refuse_empty,
            expected="a name or a path",
            metavar="PATH",
        ),
    ] = None
    mmproj: Annotated[
        str | os.PathLike[str] | None,
        Option(
            "The vision projector of a GGUF model, or none to load only the text model. By "
            "default, the file beside the model.",
            check=refuse_empty,
            expected="a path, or none",
            metavar="FILE",
        ),
    ] = None


@dataclass
class RegistryOptions:
    """What a server's models share. These are flags, and keys at the top of a model file."""

    memory_budget: Annotated[
        int | str | None,
        size_option(
            "The most memory for the server and all its loaded models, such as 8GB. By "
            "default, 85% of the available memory."
        ),
    ] = None
    idle_seconds: Annotated[
        IdleTime | None,
        idle_option(
            "Unload a model after this many seconds without a request, or never. By default, 300, "
            "or never with `tokenmill serve MODEL`."
        ),
    ] = None
