"""The metrics in Prometheus's text format."""

from collections.abc import Iterator, Mapping

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from tokenmill.api.metrics import EngineMetrics
from tokenmill.server.admission import Load

_COUNTERS = {
    "finished_requests": "Requests that ended without an error.",
    "prompt_tokens": "Prompt tokens of finished requests.",
    "cached_tokens": "Prompt tokens that the prefix cache supplied.",
    "completion_tokens": "Generated tokens of finished requests.",
    "jump_forward_tokens": "Generated tokens that a grammar forced.",
    "prefill_tokens": "Prompt tokens computed.",
    "decode_tokens": "Generated tokens computed.",
    "draft_tokens": "Guessed tokens that a step has checked.",
    "accepted_draft_tokens": "Guessed tokens that were right.",
    "restored_pages": "Pages of the KV cache that came from host memory, disk or Redis.",
    "preemptions": "Sequences paused for want of KV cache.",
}
_GAUGES = {
    "running_sequences": "Sequences in the batch.",
    "waiting_sequences": "Sequences in the queue.",
    "kv_cache_used_tokens": "KV cache that running sequences hold.",
    "kv_cache_capacity_tokens": "KV capacity.",
}
_HISTOGRAMS = {
    "time_to_first_token": "From a request's arrival at the engine to its first token.",
    "time_between_tokens": "Between two steps that gave a choice tokens.",
    "request_time": "From a request's arrival at the engine to its end.",
}


class _Snapshot(Collector):
    def __init__(self, by_model: Mapping[str, EngineMetrics], load: Load) -> None:
        self._by_model = by_model
        self._load = load

    def collect(self) -> Iterator[Metric]:
        load = self._load
        yield GaugeMetricFamily("tokenmill_open_requests", "Running or queued.", load.in_progress)
        yield CounterMetricFamily("tokenmill_refused_requests", "Answered with 429.", load.refused)
        kinds = ((CounterMetricFamily, _COUNTERS, "_sum"), (GaugeMetricFamily, _GAUGES, ""))
        for kind, meanings, suffix in kinds:
            for name, meaning in meanings.items():
                family = kind(f"tokenmill_{name}", meaning, labels=["model"])
                for model, metrics in self._by_model.items():
                    family.add_metric([model], metrics[name + suffix])
                yield family
        for name, meaning in _HISTOGRAMS.items():
            yield self._histogram(name, meaning)

    def _histogram(self, name: str, meaning: str) -> Metric:
        family = HistogramMetricFamily(f"tokenmill_{name}_seconds", meaning, labels=["model"])
        for model, metrics in self._by_model.items():
            histogram = metrics.histograms[name]
            buckets = [
                (floatToGoString(bound), count)  # type: ignore[no-untyped-call]
                for bound, count in histogram.buckets().items()
            ]
            family.add_metric([model], buckets, histogram.seconds)
        return family


def exposition(by_model: Mapping[str, EngineMetrics], load: Load) -> bytes:
    text = generate_latest(_Snapshot(by_model, load))
    if len(by_model) == 1:  # MLC LLM's names have no label for the model.
        text += next(iter(by_model.values())).prometheus_text().encode()
    return text
