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

from tokenmill.api.metrics import LabelledMetrics, MlcMetrics
from tokenmill.server.middleware.admission import Load
from tokenmill.server.registry.status import Status

_COUNTERS = {
    "finished_requests": "Requests that ended without an error.",
    "prompt_tokens": "Prompt tokens of finished requests.",
    "cached_tokens": "Prompt tokens that the prefix cache supplied.",
    "completion_tokens": "Generated tokens of finished requests.",
    "jump_forward_tokens": "Generated tokens that a grammar forced.",
    "prefill_tokens": "Prompt tokens computed.",
    "decode_tokens": "Generated tokens computed.",
    "draft_tokens": "Draft tokens that a step has verified.",
    "accepted_draft_tokens": "Draft tokens that were accepted.",
    "restored_pages": "Pages of the KV cache that came from host memory, disk or Redis.",
    "preemptions": "Sequences paused for want of KV cache.",
    "remote_prefills": "Prompts whose KV cache came from a prefill worker.",
    "remote_prefill_failures": "Prompts that a decoder computed because their transfer failed.",
    "received_pages": "Pages of the KV cache that came from prefill workers.",
    "sent_pages": "Pages of the KV cache that went to decoders.",
}
_KEY_COUNTERS = {
    "prompt_tokens": "Prompt tokens of a key's finished requests.",
    "cached_tokens": "Those of a key's prompt tokens that the prefix cache supplied.",
    "completion_tokens": "Generated tokens of a key's finished requests.",
}
_GAUGES = {
    "running_sequences": "Sequences in the batch, and texts that are being encoded.",
    "waiting_sequences": "Sequences and texts in the engine's queue.",
    "queued_tokens": "Tokens of the sequences in the queue.",
    "kv_cache_used_tokens": "KV cache that running sequences hold.",
    "kv_cache_capacity_tokens": "KV capacity.",
    "reserved_pages": "Pages of the KV cache that are kept for prompts in transfer.",
}
_HISTOGRAMS = {
    "time_to_first_token": "From a request's arrival to its first token, or to its vectors.",
    "time_between_tokens": "Between two steps that gave a choice tokens.",
    "request_time": "From a request's arrival to its end.",
}


class _Snapshot(Collector):
    """The metrics of the server and of each loaded model or replica, for one scrape."""

    def __init__(self, engines: LabelledMetrics, status: Status, load: Load) -> None:
        self._engines = engines
        self._labels = list(engines[0][0]) if engines else []
        self._status = status
        self._load = load

    def collect(self) -> Iterator[Metric]:
        yield from self._of_server()
        yield from self._of_keys()
        kinds = ((CounterMetricFamily, _COUNTERS, "_sum"), (GaugeMetricFamily, _GAUGES, ""))
        for kind, meanings, suffix in kinds:
            for name, meaning in meanings.items():
                family = kind(f"tokenmill_{name}", meaning, labels=self._labels)
                for labels, metrics in self._engines:
                    family.add_metric(list(labels.values()), metrics[name + suffix])
                yield family
        for name, meaning in _HISTOGRAMS.items():
            yield self._histogram(name, meaning)
        yield from MlcMetrics(self._engines).collect()

    def _of_server(self) -> Iterator[Metric]:
        load, status = self._load, self._status
        yield GaugeMetricFamily(
            "tokenmill_open_requests",
            "Requests that are running or queued.",
            load.total_in_progress,
        )
        yield CounterMetricFamily(
            "tokenmill_refused_requests",
            "Requests that were answered with 429.",
            load.total_refused,
        )
        yield GaugeMetricFamily("tokenmill_memory_bytes", "Resident memory.", status.memory.used)
        replicas = {model.name: model.replicas for model in status.models}
        yield _gauges("replicas", "Running replicas of a model.", "model", replicas)
        waiting = {model.name: model.waiting_requests for model in status.models}
        yield _gauges(
            "waiting_requests", "Requests that wait for a load or a replica.", "model", waiting
        )
        if status.nodes:
            pools = {one.name: one.prefill.replicas for one in status.models if one.prefill}
            yield _gauges("prefill_replicas", "Running replicas in prefill pools.", "model", pools)
            alive = sum(node.is_alive for node in status.nodes)
            yield GaugeMetricFamily("tokenmill_nodes", "Live nodes of the cluster.", alive)
            for part in ("used", "total"):
                amounts = {name: getattr(one, part) for name, one in status.resources.items()}
                yield _gauges(
                    f"resources_{part}", "Resources, as Ray counts them.", "resource", amounts
                )

    def _of_keys(self) -> Iterator[Metric]:
        counts = self._load.total_tokens
        names = sorted({name for name, _ in counts})
        for kind, meaning in _KEY_COUNTERS.items():
            family = CounterMetricFamily(f"tokenmill_key_{kind}", meaning, labels=["key"])
            for name in names:
                family.add_metric([name], counts[name, kind])
            yield family

    def _histogram(self, name: str, meaning: str) -> Metric:
        family = HistogramMetricFamily(f"tokenmill_{name}_seconds", meaning, labels=self._labels)
        for labels, metrics in self._engines:
            histogram = metrics.histograms[name]
            buckets = [
                (floatToGoString(bound), count)  # type: ignore[no-untyped-call]
                for bound, count in histogram.buckets().items()
            ]
            family.add_metric(list(labels.values()), buckets, histogram.seconds)
        return family


def _gauges(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"tokenmill_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


def exposition(engines: LabelledMetrics, status: Status, load: Load) -> bytes:
    return generate_latest(_Snapshot(engines, status, load))
