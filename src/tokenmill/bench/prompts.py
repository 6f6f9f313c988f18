"""The prompts of a run."""

import json
import logging
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenmill.contracts.errors import ConfigError

logger = logging.getLogger(__name__)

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
    turns = [_first_user_turn(record) for record in _records(path)]
    prompts = [text for text in turns if text is not None]
    if len(prompts) < count:
        raise ConfigError(
            f"{path} has {len(prompts)} conversations with a user's turn, but the run needs "
            f'{count}. Each looks like {{"conversations": [{{"from": "human", "value": "…"}}]}}.'
        )
    if len(prompts) < len(turns):
        logger.warning(
            "%s: %d of %d records have no user's turn and are left out. The first is record %d.",
            path,
            len(turns) - len(prompts),
            len(turns),
            turns.index(None) + 1,
        )
    return generator.sample(prompts, count)


def _records(path: Path) -> Iterator[Any]:
    """A JSON list, or one object after another."""
    if not path.is_file():
        raise ConfigError(f"The dataset {path} is not a file.")
    try:
        whole = json.loads(path.read_bytes())
    except json.JSONDecodeError as error:
        yield from _values_in_a_row(error.doc, path)
    except UnicodeError as error:
        raise ConfigError(f"{path} is not valid text ({error}). Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid JSON: {error}.") from None
    else:
        yield from whole if isinstance(whole, list) else [whole]


def _values_in_a_row(text: str, path: Path) -> Iterator[Any]:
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
        if isinstance(turn, dict) and str(turn.get("from")).strip().lower() in _USER_ROLES:
            text = turn.get("value")
            return text if isinstance(text, str) and text.strip() else None
    return None
