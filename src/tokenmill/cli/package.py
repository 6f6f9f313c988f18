"""`tokenmill package`"""

from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from typer import Argument, Option

from tokenmill.cli.option_flags import FlagsOf, Given
from tokenmill.config.engine import EngineConfig
from tokenmill.config.models import ModelOptions
from tokenmill.contracts.errors import ConfigError
from tokenmill.system.progress import readable_size

_MLC_CONFIG = Path("mlc-package-config.json")
_ModelFlags = FlagsOf(
    ModelOptions,
    *("quantization", "threads", "system", "chat_template", "reasoning_effort", "adapter"),
)
_EngineFlags = FlagsOf(
    EngineConfig,
    *("max_single_sequence_length", "prefill_chunk_size", "kv_cache_dtype"),
    *("sliding_window_size", "attention_sink_size"),
    helps={
        "max_single_sequence_length": "The context window in tokens. By default up to 4,096, "
        "and an app may ask for the model's whole window.",
        "prefill_chunk_size": "The most prompt tokens in a step. Fewer take less memory. "
        "By default, 256.",
    },
)


class _Job(NamedTuple):
    config: EngineConfig
    output: Path
    name: str | None = None


def package(
    model: Annotated[
        str | None,
        Argument(metavar="[MODEL]", help="The model to package, or an mlc-package-config.json."),
    ] = None,
    *,
    output: Annotated[Path | None, Option("--output", "-o", help="The folder to write.")] = None,
    target: Annotated[
        Literal["native", "web"] | None,
        Option(help="native is for the C library, and web for a browser. By default, native."),
    ] = None,
    package_config: Annotated[
        Path | None, Option(metavar="FILE", help="MLC LLM's list of models, in place of MODEL.")
    ] = None,
    mlc_llm_source_dir: Annotated[
        str | None, Option(hidden=True, help="Accepted for MLC LLM's scripts. It has no effect.")
    ] = None,
    force: Annotated[
        bool, Option("--force", help="Replace an existing package in the output folder.")
    ] = False,
    model_flags: Annotated[Given, _ModelFlags],
    engine_flags: Annotated[Given, _EngineFlags],
) -> None:
    """Package a model for a browser or the C library.

    \b
    Example:
      tokenmill package HuggingFaceTB/SmolLM2-360M-Instruct --target web -q q4 -o site
    """
    from tokenmill.loading.options import LoadOptions
    from tokenmill.system.processes import unwind_on_sigterm
    from tokenmill.workbench.packaging.folder import replaceable_files
    from tokenmill.workbench.packaging.mlc_config import read_package_config
    from tokenmill.workbench.packaging.model import open_for_packaging
    from tokenmill.workbench.packaging.writer import write_package

    if (path := _config_path(model, package_config)) is not None:
        listing = read_package_config(path)
        target, bundle = target or listing.target, (output or Path("dist")) / "bundle"
        jobs = [
            _Job(
                EngineConfig(model=own.model, **own.engine_fields | engine_flags),
                bundle / own.model_id,
                own.model_id,
            )
            for own in listing.model_list
        ]
    elif output is None:
        raise ConfigError("Name the package's folder with -o.")
    else:
        jobs = [_Job(EngineConfig(model=model, **engine_flags), output)]
    target = target or "native"

    # All that can be refused is refused before anything is written.
    for job in jobs:
        replaceable_files(job.output, force)
    models = [
        open_for_packaging(LoadOptions(config=job.config, **model_flags), target, job.name)
        for job in jobs
    ]
    unwind_on_sigterm()
    for job, opened in zip(jobs, models, strict=True):
        size = write_package(opened, target, job.output, force)
        print(f"Wrote {job.output}, {readable_size(size)}.")


def _config_path(model: str | None, package_config: Path | None) -> Path | None:
    if model is not None and package_config is not None:
        raise ConfigError("Give a model or --package-config, but not both.")
    if model is not None:
        is_config = model.lower().endswith(".json") and Path(model).name != "config.json"
        return Path(model) if is_config else None
    if package_config is None and not _MLC_CONFIG.exists():
        raise ConfigError(f"Name a model to package. This folder has no {_MLC_CONFIG}.")
    return package_config or _MLC_CONFIG
