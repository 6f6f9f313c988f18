"""The names of GGUF files: which are models, and which are the parts of one."""

import re
from collections.abc import Collection

_PART = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
# Image projectors, importance matrices and draft heads, under llama.cpp's names for them.
_NOT_A_MODEL = re.compile(r"mmproj|(^|/)(imatrix|(mtp|dflash\d*|eagle3|dspark)-)", re.IGNORECASE)


def part_names(name: str) -> list[str]:
    """All the parts, given any of them. A whole file is its own only part."""
    match = _PART.fullmatch(name)
    if match is None or int(match["count"]) == 0:
        return [name]
    numbers = range(1, int(match["count"]) + 1)
    return [f"{match['stem']}-{n:05}-of-{match['count']}{match['suffix']}" for n in numbers]


def stem_of(name: str) -> str:
    match = _PART.fullmatch(name)
    return match["stem"] if match else name.rpartition(".")[0]


def gguf_models(names: Collection[str]) -> list[str]:
    """The first part of each GGUF model, without the files that only accompany one."""
    files = [name for name in names if name.lower().endswith(".gguf")]
    models = [name for name in files if not _NOT_A_MODEL.search(name)]
    firsts = {part_names(name)[0] for name in models}
    # Some repositories have a file both whole and split. A whole one's name sorts last.
    return sorted({stem_of(name): name for name in sorted(firsts)}.values())
