"""The constants with which Qwen4 hashes n-grams into its table of per-layer embeddings."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, count, islice

from tokenmill.models.config import Config

_MOST_HEADS = 256
_MOST_ROWS = 2**29
_WORD = 2**64
_GOLDEN_GAMMA = 0x9E3779B97F4A7C15
_SEED_STEP = 10007


@dataclass(frozen=True)
class NGramHashes:
    """`NGramEmbed` explains the fields."""

    multipliers: tuple[int, ...]
    starts: tuple[int, ...]
    sizes: tuple[int, ...]
    table_rows: int


def read_ngram_hashes(config: Config, number: int) -> NGramHashes:
    """For the model's table of this number. GGUF lists them, while a config has a seed."""
    longest = config.size("ngram_size", 3)
    heads = (longest - 1) * config.size("heads_per_ngram", 8)
    if not 0 < heads <= _MOST_HEADS:
        raise config.error(f"the n-grams have {heads} heads, but must have 1 to {_MOST_HEADS}")
    if "ngram_multipliers" in config:
        return NGramHashes(
            config.whole_numbers("ngram_multipliers", longest)[:longest],
            config.whole_numbers("ngram_head_offsets", heads)[:heads],
            config.whole_numbers("ngram_head_sizes", heads)[:heads],
            config.size("ngram_table_rows"),
        )

    least = config.size("ngram_vocab_size_base", 20_000_000)
    if least * heads > _MOST_ROWS:
        raise config.error(f"an n-gram table may have up to {_MOST_ROWS} rows")
    sizes = tuple(islice(_primes_from(least), number * heads, (number + 1) * heads))
    *starts, total = accumulate(sizes, initial=0)
    unit = config.size("make_ngram_vocab_size_divisible_by", 128)
    seed = config.values.get("seed", 1234)
    if type(seed) is not int:
        raise config.error(f"seed must be a whole number, not {seed!r}")
    # The multipliers are odd, and so small that no product with a token overflows 63 bits.
    choices = max(1, (2**63 - 1) // config.size("vocab_size") // 2)
    draws = islice(_splitmix64(seed + _SEED_STEP * number + _GOLDEN_GAMMA), longest)
    multipliers = tuple(2 * (draw % choices) + 1 for draw in draws)
    return NGramHashes(multipliers, tuple(starts), sizes, -(-total // unit) * unit)


def _primes_from(least: int) -> Iterator[int]:
    for number in count(max(least, 2)):
        if all(number % divisor for divisor in range(2, math.isqrt(number) + 1)):
            yield number


def _splitmix64(seed: int) -> Iterator[int]:
    """The generator of Steele, Lea and Flood (2014)."""
    for state in count(seed + _GOLDEN_GAMMA, _GOLDEN_GAMMA):
        bits = state % _WORD
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            bits = (bits ^ bits >> shift) * factor % _WORD
        yield bits ^ bits >> 31
