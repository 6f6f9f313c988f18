"""Which of a source's files make up the model."""

import contextlib
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.contracts.layouts import FindGgufLayout
from tokenmill.loaders.files import read_json, require_inside
from tokenmill.loaders.gguf.parts import gguf_models, part_names, stem_of
from tokenmill.loaders.huggingface.heads import head_files, is_head
from tokenmill.loaders.huggingface.safetensors_files import (
    ADAPTER_FILES,
    INDEX_FILE,
    MODELOPT_FILE,
    QUANTIZATION_FILES,
    is_adapter,
    weight_names,
)
from tokenmill.loaders.huggingface.sentence_modules import (
    MODULE_FILES,
    MODULES_FILE,
    scores_answers,
)
from tokenmill.loaders.mlc.shards import MLC_CONFIG_FILE, index_name, read_index
from tokenmill.loaders.sources.projectors import choose_projector
from tokenmill.loaders.tokenizers.folder import tokenizer_names

_USUAL_TAG = "Q4_K_M"
_QUANTIZATION_AT_END = re.compile(
    r"(?:^|[-._])((UD-)?([IT]?Q\d\w*|B?F16|F32|(MX|NV)FP4\w*))$", re.IGNORECASE
)
# A model may lack these, but one that has them answers differently without them.
_GENERATION_FILE, _TOKENIZER_FILE = "generation_config.json", "tokenizer_config.json"
_TEMPLATE_FILE = "chat_template.jinja"
# The architectures in config.json that score a text, and those that may embed one.
_SCORING = re.compile(r"For(SequenceClassification|TokenClassification|QuestionAnswering)$")
_EMBEDDING = re.compile(r"(ForMaskedLM|(?<!LMHead)(?<!MT)(?<!Decoder)Model)$")
_CHAT_FILES = (
    *("generation_config.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
_OPTIONAL_FILES = (
    *_CHAT_FILES,
    *("preprocessor_config.json", "processor_config.json"),
    *(INDEX_FILE, MODELOPT_FILE, *QUANTIZATION_FILES, *MODULE_FILES),
)
GGUF_PEEK_BYTES = 2**16
"""Of the start of a GGUF file, where every writer puts the architecture."""
# The key's length and text, the type of a string, and that string's length.
_GGUF_ARCHITECTURE = re.compile(rb"\x14\0{7}general\.architecture\x08\0{3}(.)\0{7}", re.DOTALL)


@dataclass(frozen=True)
class ArchitectureCheck:
    """For config.json and for GGUF, a function that raises if nothing runs an architecture."""

    config: Callable[[Mapping[str, Any], str], None]
    gguf: FindGgufLayout

    def gguf_start(self, start: bytes, origin: str) -> None:
        if match := _GGUF_ARCHITECTURE.search(start):
            name = start[match.end() : match.end() + ord(match[1])]
            self.gguf(name.decode(errors="replace"), origin)


def list_files(folder: Path) -> list[str]:
    """The files at the top and one level down, where repositories keep split GGUF files."""
    paths = [*folder.glob("*"), *folder.glob("*/*")]
    return sorted(path.relative_to(folder).as_posix() for path in paths if not path.is_dir())


def gather(
    source: str,
    names: Collection[str],
    tag: str | None,
    folder: Path,
    fetch: Callable[[str], object],
    check: ArchitectureCheck | None = None,
    peek: Callable[[str], bytes] = lambda name: b"",
    with_projector: bool = True,
) -> Path:
    """Fetch the model's files into `folder`, weights last. Returns that, or a GGUF file in it.

    `check` comes before any weights. For a GGUF file it needs `peek`, which reads a file's start.
    A GGUF model runs without its projector, so a check that one is whole leaves that out.
    """

    def fetch_all(wanted: Collection[str]) -> None:
        for name in wanted:
            fetch(require_inside(name, source))

    if is_gguf(names, tag):
        parts = part_names(choose_gguf(source, names, tag))
        if check is not None:
            check.gguf_start(peek(require_inside(parts[0], source)), f"{source}/{parts[0]}")
        if with_projector and (projector := choose_projector(parts[0], names)):
            fetch_all([projector])  # First, so that a broken download does not pass for whole.
        fetch_all(parts)
        return folder / parts[0]
    if is_adapter(names):
        fetch_all(_matching(names, (*_CHAT_FILES, *tokenizer_names(names), *MODULE_FILES)))
        fetch_all(ADAPTER_FILES)
        return folder
    is_mlc = MLC_CONFIG_FILE in names
    fetch_all([MLC_CONFIG_FILE, index_name(names)] if is_mlc else ["config.json"])
    tokenizer = tokenizer_names(names)
    if not is_mlc and is_head(read_json(folder / "config.json"), set(tokenizer) <= set(names)):
        fetch_all(head_files(folder, names))
        return folder
    if check is not None and is_mlc:
        from tokenmill.loaders.mlc.layouts import find_layout

        find_layout(read_json(folder / MLC_CONFIG_FILE).get("model_type"), source)
    elif check is not None:
        check.config(read_json(folder / "config.json"), source)
    fetch_all(tokenizer)
    fetch_all(_matching(names, _OPTIONAL_FILES))
    if is_mlc:
        fetch_all([shard.name for shard in read_index(folder / index_name(names))])
    else:
        fetch_all(weight_names(folder, names))
    return folder


def _matching(names: Collection[str], patterns: Collection[str]) -> list[str]:
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]


def usual_files(model: Path) -> list[str]:
    """The optional files whose absence suggests that another program's download is partial."""
    if not any((model / name).exists() for name in ("config.json", ADAPTER_FILES[0])):
        return []  # GGUF and MLC have all of it in one file.
    names = {_TOKENIZER_FILE, *_files_of_task(model)}
    if read_json(model / _TOKENIZER_FILE, optional=True).get("chat_template"):
        names.discard(_TEMPLATE_FILE)
    return sorted(names)


def _files_of_task(model: Path) -> list[str]:
    """A model that does not generate has no use for generation settings, and few for a template."""
    if (model / MODULES_FILE).exists():
        return [_TEMPLATE_FILE] if scores_answers(model) else []
    stated = read_json(model / "config.json", optional=True).get("architectures")
    architecture = str(stated[0]) if isinstance(stated, list) and stated else ""
    if _SCORING.search(architecture):
        return []
    if _EMBEDDING.search(architecture) and not (model / _GENERATION_FILE).exists():
        return [MODULES_FILE]
    return [_GENERATION_FILE, _TEMPLATE_FILE]


def is_gguf(names: Collection[str], tag: str | None) -> bool:
    has_safetensors = "config.json" in names and any(
        name.endswith(".safetensors") for name in names
    )
    has_others = has_safetensors or MLC_CONFIG_FILE in names
    return tag is not None or (bool(gguf_models(names)) and not has_others)


def tag_of(file: str, names: Collection[str]) -> str:
    """The file's quantization, if that picks it among a source's `names`, or else its stem."""
    stem = PurePosixPath(stem_of(file)).name
    if quantization := _QUANTIZATION_AT_END.search(stem):
        with contextlib.suppress(ModelLoadError):
            if choose_gguf("", {file, *names}, quantization[1]) == file:
                return quantization[1].upper()
    return stem


def choose_gguf(source: str, names: Collection[str], tag: str | None) -> str:
    models = gguf_models(names)
    if tag is None and len(models) == 1:
        return models[0]
    wanted = re.escape(stem_of(tag) if tag and tag.lower().endswith(".gguf") else tag or _USUAL_TAG)
    # The whole name, then its end, then any of its parts.
    for pattern in (rf"(^|/){wanted}$", rf"[-._]{wanted}$", rf"(^|[-./]){wanted}[-.]"):
        found = [name for name in models if re.search(pattern, stem_of(name), re.IGNORECASE)]
        if len(found) == 1:
            return found[0]
        if found:
            problem, models = f"several GGUF files for {tag or _USUAL_TAG}", found
            break
    else:
        problem = f"no GGUF file for {tag or _USUAL_TAG}"
    choices = ", ".join(PurePosixPath(stem_of(name)).name for name in models)
    remedy = (
        f"After a colon, add one of: {choices}." if models else "Leave the colon and the rest out."
    )
    raise ModelLoadError(f"{source} has {problem}. {remedy}")
