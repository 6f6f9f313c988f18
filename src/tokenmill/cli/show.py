"""`tokenmill show`"""

import json
import shlex
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from tokenmill.cli import flags
from tokenmill.cli.option_flags import FlagsOf, Given
from tokenmill.cli.output import print_facts, print_table
from tokenmill.config.engine import EngineConfig
from tokenmill.config.models import ModelOptions
from tokenmill.config.option import options_of
from tokenmill.contracts.errors import ConfigError
from tokenmill.system.progress import readable_size

if TYPE_CHECKING:
    from tokenmill.catalog.fit import Fit, Outline
    from tokenmill.catalog.schema import ModelEntry

_NO_TEMPLATE = "It has no Jinja chat template. To chat with it, give one with --chat-template."


def show(
    model: flags.Model,
    *,
    model_options: flags.LocalModel,
    engine_options: Annotated[Given, FlagsOf(EngineConfig, "kv_cache_dtype")],
    context: Annotated[
        int | None,
        Option(
            min=2,
            help="Estimate the memory for a context window of this many tokens. By default, "
            "the model's setting, or 8192.",
        ),
    ] = None,
    as_modelfile: Annotated[
        bool, Option("--modelfile", help="Print the model's settings as a Modelfile instead.")
    ] = False,
    as_json: flags.Json = False,
) -> None:
    """Describe a model, and say whether it fits this machine. No weights are downloaded.

    \b
    Examples:
      tokenmill show qwen3:8b --context 32768
      tokenmill show helper --modelfile
    """
    from tokenmill.catalog import fit
    from tokenmill.catalog.library_settings import settings_of
    from tokenmill.catalog.modelfile import modelfile_text
    from tokenmill.catalog.reading import entry_of
    from tokenmill.loaders.sources.locate import model_with_settings

    if as_modelfile and as_json:
        raise ConfigError("Give either --modelfile or --json.")
    engine = {**engine_options, "max_single_sequence_length": context}
    entry = entry_of({"model": model, **model_options, "engine": engine})
    if as_modelfile:
        print(modelfile_text(entry), end="")
        return
    own = model_with_settings(model)
    settings = None if own is None else settings_of(own)
    with fit.outline_of(model) as outline:
        facts = _facts(outline, entry)
        options = entry.load_options()
        options = replace(options, config=replace(options.config, model=model))
        found = fit.assess(outline, options, "--context" if context else None)
    notes = [] if settings is None else settings.notes
    if facts.get("task") == "generate" and not (facts["has_chat_template"] or entry.chat_template):
        notes.append(_NO_TEMPLATE)
    fields = {} if settings is None else settings.fields
    if as_json:
        shown = facts | {"settings": fields, "notes": notes, "fit": asdict(found)}
        print(json.dumps(shown, indent=2))
        return
    print_facts(facts | _flat(fields))
    for note in notes:
        print(f"\n{note}")
    _print_fit(found, facts.get("task", "generate"), model_options | engine)


def _facts(outline: "Outline", entry: "ModelEntry") -> dict[str, Any]:
    from tokenmill.loading.architectures import needs_transformers
    from tokenmill.loading.checkpoints import open_checkpoint, read_checkpoint, with_projector
    from tokenmill.models.config import Overrides
    from tokenmill.workbench.description import describe

    facts: dict[str, Any] = {"name": entry.name, "is_downloaded": outline.is_downloaded}
    checkpoint = with_projector(outline.path, read_checkpoint(outline.path), entry.mmproj)
    if needs_transformers(checkpoint):
        facts |= {"family": checkpoint.config.get("model_type"), "runs_through": "transformers"}
    else:
        facts |= describe(
            open_checkpoint(outline.path, checkpoint, entry.quantization, Overrides())
        )
    return facts | {"path": str(outline.path) if outline.is_downloaded else None}


def _flat(fields: dict[str, Any]) -> dict[str, str]:
    """Each setting on one line. --modelfile gives long ones in full."""
    flat = {key: value for key, value in fields.items() if key not in ("defaults", "engine")}
    flat |= fields.get("defaults", {}) | fields.get("engine", {})
    lines = {key: json.dumps(value, ensure_ascii=False) for key, value in flat.items()}
    return {key: line if len(line) <= 200 else f"{line[:200]}..." for key, line in lines.items()}


def _print_fit(fit: "Fit", task: str, options: Given) -> None:
    print(f"\nWith a context of {fit.context:,} tokens, in {readable_size(fit.usable_bytes)}:\n")
    rows = [("QUANTIZATION", "FILES", "MEMORY", "FITS")]
    for one in fit.choices:
        memory = f"{'about ' * one.is_estimate}{readable_size(one.memory_bytes)}"
        fits = "yes" if one.fits else "no"
        rows.append((one.quantization, readable_size(one.file_bytes), memory, fits))
    print_table(rows)
    if fit.best is not None:
        print(f"\nThe best that fits: {_command(fit.best.arguments, task, options)}")
    elif fit.can_split:
        print("\nNone fits the GPU alone. It may still run, more slowly, with a part on the CPU.")
    elif fit.can_page_experts:
        print("\nNone fits. It may still run, slowly, with most of its experts read from the disk.")
    else:
        print("\nNone fits. Try a shorter --context, or a smaller model.")


def _command(model_arguments: str, task: str, options: Given) -> str:
    """The command that runs a model. It repeats the options under which the model fits."""
    given = {name: value for name, value in options.items() if value is not None}
    given.pop("quantization", None)  # `model_arguments` has the one that fits.
    if task == "generate":
        command = "run"
    elif task == "transcribe" and given.keys() <= {"device", "threads"}:
        command = "transcribe FILE --model"
    else:
        command = "serve"
    declared = {**options_of(EngineConfig), **options_of(ModelOptions)}
    words = [f"{declared[name].flag} {shlex.quote(str(value))}" for name, value in given.items()]
    return " ".join(["tokenmill", command, model_arguments, *words])
