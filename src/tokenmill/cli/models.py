"""`tokenmill models`"""

import json
from typing import Annotated

import typer

from tokenmill.cli import flags
from tokenmill.cli.output import print_facts
from tokenmill.contracts.errors import ConfigError
from tokenmill.system.progress import readable_size

models = typer.Typer(no_args_is_help=True, rich_markup_mode=None)

_UNUSED_DAYS = 30


@models.callback()
def tools() -> None:
    """Inspect a model, prune the cache, or print the model file's schema.

    \b
    Examples:
      tokenmill models inspect model.gguf
      tokenmill models prune
    """


@models.command()
def inspect(
    model: flags.Model, quantization: flags.Quantization = None, as_json: flags.Json = False
) -> None:
    """Show a model's family, formats and sizes, without loading or downloading its weights.

    \b
    Example:
      tokenmill models inspect HuggingFaceTB/SmolLM2-360M-Instruct -q q4
    """
    from tokenmill.catalog.fit import has_outline, outline_of
    from tokenmill.loading.checkpoints import locate_model, open_model
    from tokenmill.workbench import description

    with outline_of(model if has_outline(model) else str(locate_model(model))) as outline:
        facts = description.describe(open_model(str(outline.path), quantization, with_tower=True))
    if not outline.is_downloaded:
        facts["path"] = None
    if as_json:
        print(json.dumps(facts, indent=2))
        return
    print_facts(facts)


@models.command()
def prune(
    unused_days: Annotated[
        float | None,
        typer.Option(
            min=0, help=f"Remove weights unused for this many days. By default, {_UNUSED_DAYS}."
        ),
    ] = None,
    everything: Annotated[
        bool,
        typer.Option(
            "--all",
            help="Remove all packed weights, unfinished downloads, and downloads from git and "
            "URLs. Other programs' caches stay.",
        ),
    ] = False,
) -> None:
    """Remove packed weights that are unused or outdated, or whose model has been deleted.

    \b
    Example:
      tokenmill models prune --unused-days 7
    """
    from tokenmill.workbench import inventory

    if everything and unused_days is not None:
        raise ConfigError("Give either --all or --unused-days.")
    days = 0 if everything else _UNUSED_DAYS if unused_days is None else unused_days
    total = 0
    for name, size in inventory.prune(days, downloads_too=everything):
        print(f"Removed {name}, {readable_size(size)}.")
        total += size
    print(f"Freed {readable_size(total)}." if total else "There is nothing to remove.")


@models.command()
def schema() -> None:
    """Print the JSON Schema of model files.

    \b
    Example:
      tokenmill models schema > model-file.schema.json
    """
    from tokenmill.catalog.schema import json_schema

    print(json.dumps(json_schema(), indent=2))
