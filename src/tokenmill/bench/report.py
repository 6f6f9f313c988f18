"""Sums up a run."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from tokenmill.bench.client import Outcome

_PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}
_LATENCIES = {
    "first_token_ms": "To the first token",
    "between_tokens_ms": "Between tokens",
    "request_ms": "Whole request",
}


def summarize(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """Failed requests count in the duration, but in no rate or latency."""
    good = [outcome for outcome in outcomes if outcome.error is None]
    seconds = max(o.end for o in outcomes) - min(o.start for o in outcomes)
    prompt_tokens, output_tokens = _total(good, "prompt_tokens"), _total(good, "completion_tokens")
    return {
        "completed": len(good),
        "failed": len(outcomes) - len(good),
        "errors": dict(Counter(o.error for o in outcomes if o.error is not None)),
        "seconds": seconds,
        "prompt_tokens": prompt_tokens,
        "output_tokens": output_tokens,
        "requests_per_s": len(good) / seconds,
        "prompt_tokens_per_s": None if prompt_tokens is None else prompt_tokens / seconds,
        "output_tokens_per_s": None if output_tokens is None else output_tokens / seconds,
        "first_token_ms": _spread([o.arrivals[0] - o.start for o in good if o.arrivals]),
        "between_tokens_ms": _spread([b - a for o in good for a, b in pairwise(o.arrivals)]),
        "request_ms": _spread([o.end - o.start for o in good]),
    }


def _total(outcomes: Sequence[Outcome], name: str) -> int | None:
    """None where the server does not say: a chunk need not be one token."""
    counts = [(outcome.usage or {}).get(name) for outcome in outcomes]
    known = [count for count in counts if isinstance(count, int)]
    return sum(known) if len(known) == len(counts) else None


def _spread(seconds: Sequence[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    values = 1000 * np.array(seconds)
    percentiles = {name: float(np.percentile(values, rank)) for name, rank in _PERCENTILES.items()}
    return {"mean": float(values.mean()), **percentiles}


def as_table(summary: dict[str, Any]) -> str:
    def cell(value: float | None) -> str:
        return f"{'n/a':>10}" if value is None else f"{value:10.1f}"

    columns = ["mean", *_PERCENTILES]
    lines = [
        f"{summary['completed']} completed and {summary['failed']} failed "
        f"in {summary['seconds']:.1f} s",
        "",
        f"{'Requests/s':<20}{summary['requests_per_s']:10.2f}",
        f"{'Prompt tokens/s':<20}{cell(summary['prompt_tokens_per_s'])}",
        f"{'Output tokens/s':<20}{cell(summary['output_tokens_per_s'])}",
        "",
        f"{'Milliseconds':<20}" + "".join(f"{name:>10}" for name in columns),
    ]
    for key, label in _LATENCIES.items():
        spread = summary[key] or {}
        lines.append(f"{label:<20}" + "".join(cell(spread.get(name)) for name in columns))
    lines += [f"{count} failed with: {error}" for error, count in summary["errors"].items()]
    return "\n".join(lines)
