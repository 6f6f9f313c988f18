"""T5's buckets of relative positions (arXiv:1910.10683), which MPNet has too."""

import math


def position_buckets(count: int, furthest: int, is_bidirectional: bool) -> tuple[int, ...]:
    """The bucket of each distance from a query to a key, from -`furthest` to `furthest`."""
    distances = range(-furthest, furthest + 1)
    if is_bidirectional:
        half = count // 2
        return tuple(half * (d > 0) + _bucket(abs(d), half, furthest) for d in distances)
    return tuple(_bucket(max(-d, 0), count, furthest) for d in distances)


def _bucket(distance: int, count: int, furthest: int) -> int:
    """The position bucket: half of them hold one distance each, and the rest ever more."""
    exact = count // 2
    if distance < exact:
        return distance
    # The tiny term keeps the exact edges, such as 16 and 32, from falling a bucket short.
    steps = math.log(distance / exact) / math.log(furthest / exact) * (count - exact) + 1e-9
    return min(exact + int(steps), count - 1)
