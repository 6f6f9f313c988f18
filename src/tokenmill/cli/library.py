"""`tokenmill pull`, `list`, `cp`, `create` and `rm`"""

import json
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option, confirm

from tokenmill.cli import flags
from tokenmill.cli.option_flags import FlagsOf, Given
from tokenmill.cli.output import notice, print_table
from tokenmill.config.models import NO_PROJECTOR, ModelOptions
from tokenmill.contracts.errors import ConfigError, ModelLoadError, ModelNotFoundError
from tokenmill.system.progress import readable_size

if TYPE_CHECKING:
    from os import PathLike

    from tokenmill.catalog.library import LocalModel, Removal

NewName = Annotated[
    str, Argument(metavar="NAME", help="The new name, such as helper or helper:v2.")
]
OwnSettings = Annotated[
    Given,
    FlagsOf(
        ModelOptions,
        "system",
        "chat_template",
        "reasoning_effort",
        "adapter",
        "mmproj",
        "quantization",
    ),
]

# Less than this would be printed as 0.00 MB.
_NOTABLE_BYTES = 10_000


def pull(
    model: flags.Model,
    quantization: flags.Quantization = None,
    packs: Annotated[
        bool,
        Option(
            "--pack/--no-pack",
            help="Pack the weights into the CPU's layout now, so that the first start is quick.",
        ),
    ] = True,
) -> None:
    """Download or update a model, and pack it so that its first start is quick.

    \b
    Examples:
      tokenmill pull qwen3:8b
      tokenmill pull HuggingFaceTB/SmolLM2-360M-Instruct --quantization q8
    """
    from tokenmill.catalog import library
    from tokenmill.loaders.sources.locate import as_path

    if quantization is not None and not packs:
        raise ConfigError("--quantization has no effect with --no-pack. Leave one out.")
    mmproj = None
    if (path := as_path(model)) is None:
        pulled = library.pull(model)
        print(f"{pulled.name} is in the library ({pulled.store}), {readable_size(pulled.size)}.")
        path, entry = pulled.path, library.entry_for(pulled)
        quantization, mmproj = quantization or entry.quantization, entry.mmproj
    if packs:
        _pack(path, quantization, mmproj)


def _pack(path: Path, quantization: str | None, mmproj: "str | PathLike[str] | None") -> None:
    from tokenmill.backends.cpu.weights import fill_cache
    from tokenmill.loaders.huggingface.heads import read_head
    from tokenmill.loading.architectures import needs_transformers
    from tokenmill.loading.checkpoints import open_checkpoint, read_checkpoint, with_projector
    from tokenmill.models.config import Overrides
    from tokenmill.system.host import thread_budget

    if quantization is None and read_head(path) is not None:
        return  # A draft head is packed with its target.
    checkpoint = with_projector(path, read_checkpoint(path), mmproj)
    if quantization is None and needs_transformers(checkpoint):
        return  # It runs through transformers, from its own files.
    opened = open_checkpoint(path, checkpoint, quantization, Overrides())
    entry = fill_cache(opened.plan, opened.weights, thread_budget().count)
    print(f"Packed {opened.formats} into {entry}, {readable_size(entry.stat().st_size)}.")


def list_models(
    part: Annotated[
        str, Argument(metavar="[PART]", help="List only the models whose names contain this text.")
    ] = "",
    as_json: flags.Json = False,
    short_names: Annotated[
        bool, Option("--short-names", help="List the built-in short names instead.")
    ] = False,
) -> None:
    """List the models on this machine, including those of Ollama, LM Studio and llama.cpp.

    \b
    Examples:
      tokenmill list
      tokenmill list qwen --short-names
    """
    if short_names:
        _list_short_names(part.lower(), as_json)
        return
    from tokenmill.loaders.sources import names
    from tokenmill.loading.packed_entries import packed_entries

    models = [model for model in names.list_models() if names.has_part(model, part)]
    entries = packed_entries(model.path for model in models)
    packed = {
        model.name: sum(entry.path.stat().st_size for entry in entries[model.path])
        for model in models
    }
    if as_json:
        listed = [_as_json(model, packed[model.name]) for model in models]
        print(json.dumps({"models": listed}, indent=2))
        return
    rows = [("NAME", "STORE", "FORMAT", "SIZE", "PACKED", "MODIFIED")]
    for model in models:
        size = readable_size(model.size) if model.path.exists() else "missing"
        packed_size = readable_size(count) if (count := packed[model.name]) else "-"
        day = time.strftime("%Y-%m-%d", time.localtime(model.modified))
        rows.append((model.name, model.store, model.format, size, packed_size, day))
    print_table(rows)
    if not models and not part:
        notice("The library is empty. `tokenmill list --short-names` shows some models to pull.")


def _as_json(model: "LocalModel", packed_bytes: int) -> dict[str, Any]:
    return {
        "name": model.name,
        "aliases": list(model.aliases),
        "store": model.store,
        "container": model.format,
        "bytes": model.size,
        "packed_bytes": packed_bytes,
        "modified": int(model.modified),
        "path": str(model.path),
    }


def _list_short_names(part: str, as_json: bool) -> None:
    from tokenmill.loaders.sources.short_names import SHORT_NAMES

    chosen = {name: target for name, target in SHORT_NAMES.items() if part in name}
    if as_json:
        print(json.dumps({"short_names": chosen}, indent=2))
    else:
        print_table([("NAME", "ON THE HUB"), *chosen.items()])


def copy(model: flags.Model, name: NewName) -> None:
    """Give a model and its settings another name in the library.

    \b
    Example:
      tokenmill cp qwen3:8b helper
    """
    _store(name, model, {})


def create(
    name: NewName,
    *,
    own_settings: OwnSettings,
    file: Annotated[
        Path | None,
        Option(
            "--file",
            "-f",
            help="An Ollama Modelfile. By default, ./Modelfile, unless --from is given.",
        ),
    ] = None,
    base: Annotated[
        str | None, Option("--from", metavar="MODEL", help="The model to start from.")
    ] = None,
) -> None:
    """Store a model with a system prompt and other settings of its own.

    \b
    Examples:
      tokenmill create helper -f Modelfile
      tokenmill create pirate --from qwen3:8b --system "Talk like a pirate."
    """
    from tokenmill.catalog.modelfile import read_modelfile
    from tokenmill.loaders.sources.locate import as_path

    fields: dict[str, Any] = {}
    if file is not None or base is None:
        settings = read_modelfile(file or Path("Modelfile"))
        fields = settings.fields
        for note in settings.notes:
            notice(note)
    fields |= own_settings
    if "adapter" in fields:
        fields["adapter"] = str(as_path(fields["adapter"]) or fields["adapter"])
    if fields.get("mmproj", NO_PROJECTOR) != NO_PROJECTOR:
        fields["mmproj"] = str(Path(fields["mmproj"]).expanduser().absolute())
    _store(name, base or fields["model"], fields)


def _store(name: str, base: str, fields: dict[str, Any]) -> None:
    from tokenmill.catalog import library
    from tokenmill.loaders.sources import created

    created.check_name(name)  # Ahead of a long download.
    is_replaced = created.find_created(name) is not None
    model = library.create(name, library.find_base(base), fields)
    print(f"{'Replaced' if is_replaced else 'Created'} {model.name}.")
    if not model.path.is_relative_to(created.folder_of(name)):
        notice(f"Its weights cannot be linked into the library, so it needs them at {model.path}.")


def remove(
    models: Annotated[list[str], Argument(metavar="MODEL...", help="The models to delete.")],
) -> None:
    """Delete models and their packed weights. Other programs' files are never deleted.

    \b
    Example:
      tokenmill rm qwen3:8b
    """
    has_failed = False
    for name in models:
        try:
            removal = _remove_one(name)
        except ModelLoadError as error:
            print(f"error: {error}", file=sys.stderr)
            has_failed = True
            continue
        if removal is not None:
            is_notable = removal.freed >= _NOTABLE_BYTES
            freed = f", which freed {readable_size(removal.freed)}" if is_notable else ""
            print(f"Removed {removal.name}{freed}. {removal.note}".rstrip())
    if has_failed:
        raise Exit(1)


def _remove_one(name: str) -> "Removal | None":
    """A part of a name may pick a model that the user has not thought of, so they are asked."""
    from tokenmill.catalog import library

    try:
        return library.remove(name, exact=True)
    except ModelNotFoundError:
        model = library.find(name)
    if sys.stdin is None or not sys.stdin.isatty():
        raise ModelNotFoundError(f"{name!r} is a part of {model.name}. Give the whole name.")
    return library.remove(model.name, exact=True) if confirm(f"Remove {model.name}?") else None
