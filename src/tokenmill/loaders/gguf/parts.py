"""The names of a GGUF file that is split into parts."""

import re

_PART = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)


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
