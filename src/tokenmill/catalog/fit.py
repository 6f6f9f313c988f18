"""Whether a model fits this machine, and at which quantization, from its headers alone."""

import contextlib
import shlex
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from tokenmill.config.engine import for_one_process, split_settings
from tokenmill.contracts.errors import ConfigError, ModelLoadError
from tokenmill.loaders.gguf.parts import gguf_models, part_names
from tokenmill.loaders.sources import git, hub, modelscope, names, selection
from tokenmill.loaders.sources.downloads import without_secrets
from tokenmill.loaders.sources.hub_name import HubName, parse_hub_name, split_tag
from tokenmill.loaders.sources.local_model import size_of
from tokenmill.loaders.sources.locate import find_on_disk
from tokenmill.loaders.sources.projectors import choose_projector
from tokenmill.loading.checkpoints import locate_model
from tokenmill.loading.load import PreparedModel, ResolvedModel, describe, resolve, size
from tokenmill.loading.options import LoadOptions
from tokenmill.loading.sizing import UNLIMITED_QUOTA, memory_share
from tokenmill.models.family import is_native
from tokenmill.parallel.split import can_be_split
from tokenmill.quant.recipes import QUANTIZATIONS

USUAL_CONTEXT = 8192
# These take twice the memory and the time of 8 bits, for answers that hardly differ.
_FLOAT_TAGS = ("F16", "BF16", "F32", "FP16", "FP32")


@dataclass(frozen=True)
class Outline:
    """A model's files, or a copy of their headers with zeros for the weights."""

    path: Path
    is_downloaded: bool
    repository: str = ""
    gguf_sizes: Mapping[str, int] | None = None
    """The bytes of each GGUF model of a repository on the hub, by its tag."""


@dataclass(frozen=True)
class Choice:
    quantization: str
    arguments: str
    """What to give a command for it."""
    file_bytes: int
    memory_bytes: int
    fits: bool
    is_estimate: bool = False
    """Whether the memory is scaled from another file's, by their sizes."""


@dataclass(frozen=True)
class Fit:
    context: int
    usable_bytes: int
    """The part of the device's free memory that a model may take."""
    asked: Choice
    choices: list[Choice]
    """The smallest first."""
    best: Choice | None
    can_page_experts: bool
    can_split: bool = False
    """Whether the device is a GPU that leaves what it cannot hold to the CPU."""


@contextlib.contextmanager
def outline_of(name: str) -> Iterator[Outline]:
    """Downloads no weights."""
    if (path := find_on_disk(name)) is not None:
        yield Outline(path, is_downloaded=True)
        return
    meaning = names.meaning_of(name)
    source = meaning if isinstance(meaning, str) else meaning.source
    if not has_outline(source):
        raise ModelLoadError(
            f"{without_secrets(name)} cannot be read in part, as git and ModelScope send only "
            "whole files. Download it with `tokenmill pull`."
        )
    repository, sizes = "", None
    if on_hub := parse_hub_name(source):
        repository = on_hub.repository + (f"@{on_hub.revision}" if on_hub.revision else "")
        source, sizes = _gguf_choices(source, on_hub, repository)
    with tempfile.TemporaryDirectory(prefix="tokenmill-") as folder:
        yield Outline(locate_model(source, Path(folder)), False, repository, sizes)


def has_outline(source: str) -> bool:
    if on_hub := parse_hub_name(source):
        return on_hub.has_prefix or not modelscope.is_default_hub()
    return not (git.is_git_url(split_tag(source)[0]) or modelscope.NAME_PREFIX.match(source))


def _gguf_choices(
    source: str, on_hub: HubName, repository: str
) -> tuple[str, dict[str, int] | None]:
    """The name whose header to read, and the sizes of the repository's GGUF models."""
    files = hub.file_sizes(on_hub.repository, on_hub.revision)
    if not selection.is_gguf(files, on_hub.tag):
        return source, None
    sizes = {}
    for first in gguf_models(files):
        own = [*part_names(first), choose_projector(first, files) or ""]
        sizes[selection.tag_of(first, files)] = sum(files.get(name, 0) for name in own)
    if on_hub.tag is None:
        try:
            selection.choose_gguf(source, files, None)
        except ModelLoadError:  # It has no usual file, and any one shows the model.
            source = f"hf://{repository}:{min(sizes, key=sizes.__getitem__)}"
    return source, sizes


def assess(outline: Outline, options: LoadOptions, window_flag: str | None = None) -> Fit:
    """For one process, at the options' window or else at a usual one.

    `window_flag` is the flag that set the window, which an error then names.
    """
    options = replace(options, config=for_one_process(options.config))
    resolved = resolve(options, outline.path)
    if (window := options.config.max_single_sequence_length) is None:
        window = min(USUAL_CONTEXT, describe(options, resolved).plan.context_window)
        config = replace(options.config, max_single_sequence_length=window)
        options = replace(options, config=config)
    elif window_flag and not options.config.clamp_sequence_length:
        longest = describe(options, resolved).plan.context_window
        if window > longest:
            raise ConfigError(f"{window_flag} is {window}, but the model's window is {longest}.")
    prepared = _prepare(options, resolved)
    usable = int(prepared.model.available_memory * memory_share(options.config))
    files = resolved.checkpoint.tensors.arrays.paths
    stored = sum(file.stat().st_size for file in files)
    if outline.gguf_sizes is not None:  # A projector is fetched even if it cannot be used.
        stored = size_of(outline.path)

    def choice_of(own: PreparedModel) -> Choice:
        name, quantization = shlex.quote(own.name), own.options.quantization
        arguments = name if quantization is None else f"{name} -q {quantization}"
        memory = _memory_of(own)
        return Choice(quantization or "as stored", arguments, stored, memory, memory <= usable)

    asked = choice_of(prepared)
    choices = [asked]
    if outline.gguf_sizes is not None and options.quantization is None:
        choices = _other_files(outline, asked, prepared.sizing.footprint.weights, usable)
        asked = next((one for one in choices if not one.is_estimate), asked)
    elif _can_quantize(resolved):
        others = (other for other in (*QUANTIZATIONS, None) if other != options.quantization)
        for other in others:
            choices.append(choice_of(_prepare(replace(options, quantization=other), resolved)))
    choices.sort(key=lambda one: one.memory_bytes)
    can_page = bool(prepared.sizing.footprint.experts) and not prepared.model.has_own_memory
    is_free = can_be_split(prepared.model.plan) and not split_settings(options.config)
    can_split = is_free and prepared.model.has_own_memory
    window = prepared.sizing.context_window
    return Fit(window, usable, asked, choices, _best(choices), can_page, can_split)


def _prepare(options: LoadOptions, resolved: ResolvedModel) -> PreparedModel:
    model = describe(options, resolved)
    unbounded = replace(model, available_memory=UNLIMITED_QUOTA.most)
    return PreparedModel(options, model, size(options, unbounded, UNLIMITED_QUOTA))


def _memory_of(prepared: PreparedModel) -> int:
    return prepared.sizing.total_bytes if prepared.model.has_own_memory else prepared.total_bytes


def _can_quantize(resolved: ResolvedModel) -> bool:
    checkpoint = resolved.checkpoint
    is_plain = checkpoint.scheme is None and "quantization_config" not in checkpoint.config
    return checkpoint.container == "safetensors" and is_plain and is_native(checkpoint.config)


def _other_files(outline: Outline, read: Choice, weights: int, usable: int) -> list[Choice]:
    """Estimate the other GGUF files' memory from their sizes, without fetching their headers."""
    choices = []
    for tag, file_bytes in (outline.gguf_sizes or {}).items():
        memory = read.memory_bytes - weights + weights * file_bytes // read.file_bytes
        name, is_other = f"{outline.repository}:{tag}", file_bytes != read.file_bytes
        choices.append(Choice(tag, name, file_bytes, memory, memory <= usable, is_other))
    return choices


def _best(choices: list[Choice]) -> Choice | None:
    """The largest that fits, and of floats only where there is nothing else."""
    fitting = [one for one in choices if one.fits]
    floats = ("AS STORED", *_FLOAT_TAGS)
    quantized = [one for one in fitting if not one.quantization.upper().endswith(floats)]
    return quantized[-1] if quantized else next(iter(fitting), None)
