"""`tokenmill models`"""

import json
from typing import Annotated

import typer

from tokenmill.cli import flags
from tokenmill.contracts.errors import ConfigError
from tokenmill.system.progress import readable_size

models = typer.Typer(rich_markup_mode=None)

_UNUSED_DAYS = 30


@models.callback(invoke_without_command=True)
def list_by_default(context: typer.Context, as_json: flags.Json = False) -> None:
    """List the models on this machine, inspect one, or prune the cache.

    \b
    Examples:
      tokenmill models
      tokenmill models inspect model.gguf
    """
    if context.invoked_subcommand is None:
        list_models(as_json)
    elif as_json:
        raise ConfigError(f"Put --json after {context.invoked_subcommand}.")


@models.command("list")
def list_models(as_json: flags.Json = False) -> None:
    """List local models, with the sizes of their files and of their packed weights.

    \b
    Example:
      tokenmill models list --json
    """
    from dataclasses import asdict

    from tokenmill.workbench import inventory

    found = inventory.list_models()
    if as_json:
        print(json.dumps({"models": [asdict(model) for model in found]}, indent=2))
        return
    rows = [("MODEL", "FORMAT", "SIZE", "PACKED")]
    for model in found:
        packed = readable_size(model.packed_bytes) if model.packed_bytes else "-"
        rows.append((model.name, model.container, readable_size(model.bytes), packed))
    width = max(len(row[0]) for row in rows)
    for name, container, size, packed in rows:
        print(f"{name:<{width}}  {container:<11}  {size:>8}  {packed:>8}")


@models.command()
def inspect(
    model: flags.Model, quantization: flags.Quantization = None, as_json: flags.Json = False
) -> None:
    """Show a model's family, formats and sizes, without loading it.

    \b
    Example:
      tokenmill models inspect HuggingFaceTB/SmolLM2-360M-Instruct -q q4
    """
    from tokenmill.loading.checkpoints import open_model
    from tokenmill.workbench import description

    facts = description.describe(open_model(model, quantization))
    if as_json:
        print(json.dumps(facts, indent=2))
        return
    for name, value in facts.items():
        if isinstance(value, dict):
            total = sum(value.values())
            value = ", ".join(f"{format} {count / total:.0%}" for format, count in value.items())
        elif name.endswith("_bytes"):
            name, value = name.replace("_bytes", "_size"), readable_size(value)
        elif type(value) is int:
            value = f"{value:,}"
        if value is not None:
            print(f"{name.replace('_', ' '):<20} {value}")


@models.command()
def prune(
    unused_days: Annotated[
        float | None,
        typer.Option(
            min=0, help=f"Remove weights unused for this long. By default {_UNUSED_DAYS}."
        ),
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Remove all packed weights, and downloads from URLs.")
    ] = False,
) -> None:
    """Remove packed weights that are old, outdated, or of a model that is gone.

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
