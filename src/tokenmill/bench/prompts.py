"""The prompts of a run."""

import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenmill.contracts.errors import ConfigError, ModelLoadError
from tokenmill.loaders.files import read_text

# Short and common, so that each is one token in the usual vocabularies.
_WORDS = """
time year people way day man thing woman life child world school state family student group country
problem hand part place case week company system program question work number night point home water
room mother area money story fact month book eye job word side kind head house service friend father
power hour game line end member law car city name team minute idea body back face level office door
""".split()  # noqa: SIM905 - a word a line would be no clearer
_USER_ROLES = ("human", "user")


def random_prompts(count: int, words: int, generator: random.Random) -> list[str]:
    return [" ".join(generator.choices(_WORDS, k=words)) for _ in range(count)]


def sharegpt_prompts(path: Path, count: int, generator: random.Random) -> list[str]:
    """The first user turn of conversations drawn at random. None is used twice."""
    prompts = [text for record in _records(path) if (text := _first_user_turn(record))]
    if len(prompts) < count:
        raise ConfigError(
            f"{path} has {len(prompts)} conversations with a user's turn, but the run needs "
            f'{count}. Each looks like {{"conversations": [{{"from": "human", "value": "…"}}]}}.'
        )
    return generator.sample(prompts, count)


def _records(path: Path) -> Iterator[Any]:
    """A JSON list, or one object after another."""
    if not path.is_file():
        raise ConfigError(f"The dataset {path} is not a file.")
    try:
        text = read_text(path).rstrip()
    except ModelLoadError as error:
        raise ConfigError(str(error)) from None
    decoder, position = json.JSONDecoder(), 0
    while position < len(text):
        if text[position].isspace():
            position += 1
            continue
        try:
            value, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{path} is not valid JSON: {error}.") from None
        yield from value if isinstance(value, list) else [value]


def _first_user_turn(record: Any) -> str | None:
    turns = record.get("conversations") if isinstance(record, dict) else None
    for turn in turns if isinstance(turns, list) else ():
        if isinstance(turn, dict) and str(turn.get("from")).lower() in _USER_ROLES:
            text = turn.get("value")
            return text if isinstance(text, str) and text.strip() else None
    return None
