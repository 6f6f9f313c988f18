"""`tokenmill package`"""

import signal
import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from tokenmill.cli import flags
from tokenmill.cli.option_flags import FlagsOf, Given
from tokenmill.config.engine import EngineConfig
from tokenmill.config.models import ModelOptions
from tokenmill.system.progress import readable_size

_ModelFlags = FlagsOf(
    ModelOptions,
    *("quantization", "threads", "system", "chat_template", "reasoning_effort", "adapter"),
)
_EngineFlags = FlagsOf(
    EngineConfig,
    *("max_single_sequence_length", "prefill_chunk_size", "kv_cache_dtype"),
    *("sliding_window_size", "attention_sink_size"),
)


def package(
    model: flags.Model,
    *,
    output: Annotated[Path, Option("--output", "-o", help="The folder to write.")],
    target: Annotated[
        Literal["native", "web"], Option(help="native is for the C library, web for a browser.")
    ] = "native",
    force: Annotated[bool, Option("--force", help="Replace a package in that folder.")] = False,
    model_flags: Annotated[Given, _ModelFlags],
    engine_flags: Annotated[Given, _EngineFlags],
) -> None:
    """Package a model for a browser or the C library.

    \b
    Example:
      tokenmill package HuggingFaceTB/SmolLM2-360M-Instruct --target web -q q4 -o site
    """
    from tokenmill.loading.options import LoadOptions
    from tokenmill.workbench.packaging.folder import replaceable_files
    from tokenmill.workbench.packaging.model import open_for_packaging
    from tokenmill.workbench.packaging.writer import write_package

    # As an exception, it removes the partial files.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    replaceable_files(output, force)
    options = LoadOptions(config=EngineConfig(model=model, **engine_flags), **model_flags)
    size = write_package(open_for_packaging(options, target, None), target, output, force)
    print(f"Wrote {output}, {readable_size(size)}.")
