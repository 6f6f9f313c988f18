"""Timings and totals, under MLC LLM's names."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tokenmill.contracts.request import RequestStats
from tokenmill.engine.core import EngineCore
from tokenmill.engine.counters import Histogram
from tokenmill.engine.tiers.peers import PeerCounters
from tokenmill.ir.state import PAGE_TOKENS

if TYPE_CHECKING:
    from prometheus_client import Metric


def timings_of(stats: RequestStats) -> dict[str, int | float]:
    """One request's counts, seconds and rates."""
    # A request that was aborted before its first token has not computed its whole prompt.
    prefill_tokens = stats.prompt_tokens - stats.cached_tokens if stats.first_tokens else 0
    decode_tokens = stats.completion_tokens - stats.first_tokens
    first_token = stats.queue_seconds + stats.prefill_seconds
    total = stats.total_seconds
    return {
        "prompt_tokens": stats.prompt_tokens,
        "completion_tokens": stats.completion_tokens,
        "prefill_tokens": prefill_tokens,
        "decode_tokens": decode_tokens,
        "jump_forward_tokens": stats.forced_tokens,
        **_rate("prefill_tokens_per_s", prefill_tokens, stats.prefill_seconds),
        **_rate("decode_tokens_per_s", decode_tokens, stats.decode_seconds),
        "end_to_end_latency_s": total,
        "ttft_s": first_token,
        **_rate("inter_token_latency_s", total, stats.completion_tokens),
    }


def _rate(name: str, amount: float, per: float) -> dict[str, float]:
    return {name: amount / per} if amount and per else {}


@dataclass(frozen=True)
class EngineMetrics:
    metrics: dict[str, Any]
    histograms: Mapping[str, Histogram]
    """Seconds to the first token, between tokens and of whole requests."""

    def __getitem__(self, key: str) -> Any:
        return self.metrics[key]

    def __str__(self) -> str:
        return str(self.metrics)

    def prometheus_text(self) -> str:
        from prometheus_client import generate_latest  # Engine's start-up does not need it.

        return generate_latest(MlcMetrics([({}, self)])).decode()


LabelledMetrics = Sequence[tuple[Mapping[str, str], EngineMetrics]]
"""Each engine's metrics, with the labels that tell it from the others."""


@dataclass(frozen=True)
class MlcMetrics:
    """A collector for prometheus-client of MLC LLM's metrics, which have no prefix and no type."""

    engines: LabelledMetrics

    def collect(self) -> Iterable["Metric"]:
        from prometheus_client import Metric

        families: dict[str, Metric] = {}
        for labels, engine in self.engines:
            for name, own_labels, value in _samples(engine.metrics, ""):
                if name not in families:
                    families[name] = Metric(name, "As MLC LLM reports it.", "unknown")
                families[name].add_sample(name, {**labels, **own_labels}, value)
        return families.values()


def _samples(values: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, dict[str, str], float]]:
    """Flattens nested metrics. A key such as `mean{batch_size=2}` carries a label."""
    for key, value in values.items():
        name, _, label = key.removesuffix("}").partition("{")
        if isinstance(value, Mapping):
            yield from _samples(value, f"{prefix}{name}_")
        else:
            yield prefix + name, dict([label.split("=")] if label else []), value


def read_metrics(core: EngineCore) -> EngineMetrics:
    counters, scheduler = core.counters, core.scheduler
    by_batch_size: dict[str, float] = {}
    for size, (steps, seconds) in sorted(counters.decode_steps.copy().items()):
        by_batch_size[f"mean{{batch_size={size}}}"] = seconds / steps
        by_batch_size[f"count{{batch_size={size}}}"] = steps
    last, encoder = counters.last_request, core.encoder_load
    queued_tokens = sum(len(one.tokens) for one in list(scheduler.waiting))
    peers = PeerCounters() if core.transfers is None else core.transfers.peers.counters
    pairs = zip(scheduler.groups, scheduler.limits.groups, strict=True)
    pools = [group.pool for group, limits in pairs if limits.state.kind != "recurrent"]
    pool = max(pools, key=lambda pool: pool.capacity, default=None)
    return EngineMetrics(
        {
            "engine_prefill_time_sum": counters.prefill_seconds,
            "engine_decode_time_sum": counters.decode_seconds,
            "prompt_tokens_sum": counters.prompt_tokens,
            "cached_tokens_sum": counters.cached_tokens,
            "completion_tokens_sum": counters.completion_tokens,
            "prefill_tokens_sum": counters.prefill_tokens,
            "decode_tokens_sum": counters.decode_tokens,
            **_rate("prefill_tokens_per_s", counters.prefill_tokens, counters.prefill_seconds),
            **_rate("decode_tokens_per_s", counters.decode_tokens, counters.decode_seconds),
            "jump_forward_tokens_sum": counters.forced_tokens,
            "draft_tokens_sum": counters.drafted_tokens,
            "accepted_draft_tokens_sum": counters.accepted_tokens,
            **_rate("draft_acceptance_rate", counters.accepted_tokens, counters.drafted_tokens),
            "restored_pages_sum": counters.restored_pages,
            "remote_prefills_sum": peers.remote_prefills,
            "remote_prefill_failures_sum": peers.failures,
            "received_pages_sum": peers.received_pages,
            "sent_pages_sum": peers.sent_pages,
            "reserved_pages": sum(len(group.pool.reserved) for group in scheduler.groups),
            "finished_requests_sum": counters.finished_requests,
            "preemptions_sum": scheduler.preemptions,
            "running_sequences": len(scheduler.running) + encoder.running,
            "waiting_sequences": len(scheduler.waiting) + encoder.waiting,
            "queued_tokens": queued_tokens + encoder.queued_tokens,
            "kv_cache_used_tokens": (pool.in_use if pool else 0) * PAGE_TOKENS,
            "kv_cache_capacity_tokens": (pool.capacity if pool else 0) * PAGE_TOKENS,
            "last_finished_request": {} if last is None else timings_of(last),
            "decode_time_by_batch_size": by_batch_size,
        },
        {
            "time_to_first_token": deepcopy(counters.to_first_token),
            "time_between_tokens": deepcopy(counters.between_tokens),
            "request_time": deepcopy(counters.request_time),
        },
    )
