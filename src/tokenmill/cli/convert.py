"""`tokenmill convert`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from tokenmill.cli import flags
from tokenmill.contracts.errors import ConfigError
from tokenmill.system.progress import readable_size


def convert(
    model: flags.Model,
    quantization: Annotated[
        str,
        Option(
            "--quantization",
            "-q",
            help="The format of the weights: q4, q5, q6, q8, f16, bf16 or f32.",
        ),
    ],
    output: Annotated[Path, Option("--output", "-o", help="The GGUF file to write.")],
    calibration: Annotated[
        Path | None,
        Option(
            metavar="TEXTFILE",
            help="Sample text, like the text that the model will see, for more accurate "
            "quantization.",
        ),
    ] = None,
    mmproj: Annotated[
        str | None,
        Option(
            metavar="FILE",
            help="The vision projector of a GGUF model, or none to convert only the text model.",
        ),
    ] = None,
    threads: flags.Threads = None,
    force: Annotated[bool, Option("--force", help="Replace the output if it exists.")] = False,
) -> None:
    """Quantize a model into a GGUF file.

    \b
    Example:
      tokenmill convert HuggingFaceTB/SmolLM2-360M-Instruct -q q4 -o smol.gguf
    """
    if output.is_dir():
        raise ConfigError(f"{output} is a folder. Name the file, such as {output / 'model.gguf'}.")
    if output.exists() and not force:
        raise ConfigError(f"{output} exists. --force replaces it.")
    write_converted(model, quantization, output, calibration, mmproj, threads)
    report_written(output)


def report_written(output: Path) -> None:
    print(f"Wrote {output}, {readable_size(output.stat().st_size)}.")


def write_converted(
    model: str,
    quantization: str,
    output: Path,
    calibration: Path | None = None,
    mmproj: str | None = None,
    threads: int | None = None,
    adapter: str | None = None,
) -> None:
    from tokenmill.backends.cpu.backend import CpuBackend
    from tokenmill.loading.checkpoints import find_recipe, open_model
    from tokenmill.quant.recipes import OWN_RECIPES
    from tokenmill.system.processes import unwind_on_sigterm
    from tokenmill.workbench import conversion
    from tokenmill.workbench.calibration import calibrate
    from tokenmill.workbench.texts import read_corpus

    recipe = find_recipe(quantization)
    if recipe not in OWN_RECIPES.values():
        raise ConfigError(f"GGUF cannot hold {quantization}. Use {', '.join(OWN_RECIPES)}.")
    if calibration is not None and not recipe.layers.is_integer:
        raise ConfigError(f"--calibration has no effect on {quantization}. Leave it out.")
    backend = CpuBackend(threads)
    text = None if calibration is None else read_corpus(calibration)
    opened = open_model(model, quantization, with_tower=True, mmproj=mmproj, adapter=adapter)
    layout = conversion.choose_layout(opened)
    unwind_on_sigterm()
    output.parent.mkdir(parents=True, exist_ok=True)
    if text is not None:
        opened.weights.importance = calibrate(opened, text, backend)
    conversion.convert(opened, layout, recipe.layers, output)
