"""How much of its host's memory a worker needs, found without loading the model."""

import os
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from tokenmill.api.preparation import Allowance, PreparedModel, prepare_model
from tokenmill.backends.cpu.weights import WeightLayout
from tokenmill.catalog.schema import ModelEntry
from tokenmill.loaders.sources.locate import locate

# The mode `server` takes whatever memory it finds, so its KV cache needs a bound of ours.
MOST_INFERRED_TOKENS = 65536
_UNLIMITED = Allowance(2**60, 2**60)
# Other instruction sets pack a little differently, and stages are not exactly even.
_MARGIN = 1.1
# An estimate for torch, the driver's libraries and Triton's compiler.
_GPU_RUNTIME_BYTES = 4 * 2**30
# Coarse, so that the manifest is the same wherever it is printed.
_STEP_BYTES = 256 * 2**20


@dataclass(frozen=True)
class Needs:
    """Bytes."""

    worker_memory: int
    storage: int
    """Of the model's files and its packed weights."""


def needs_of(entry: ModelEntry) -> Needs:
    with tempfile.TemporaryDirectory(prefix="tokenmill-") as folder:
        path = locate(entry.model, outline_in=Path(folder, "model"))
        drafts = [
            str(locate(_name_of(draft), outline_in=Path(folder, "draft")))
            for draft in entry.engine.additional_models
        ]
        model = _prepare(entry, path, drafts)
        stored = sum(array.size for array in model.runnable.checkpoint.tensors.arrays.all)
        if entry.uses_gpu:
            return Needs(_rounded(_beside_a_gpu(model)), stored)
        divided = _divisible_bytes(model) if entry.workers > 1 else 0
        memory = model.total_bytes - divided + divided / entry.workers
        return Needs(_rounded(_MARGIN * memory), stored + model.sizing.footprint.weights)


def _prepare(entry: ModelEntry, path: Path, drafts: list[str]) -> PreparedModel:
    """As one process on this machine's CPU, which starts no rank and opens no cache tier."""
    options = entry.load_options()
    config = replace(
        options.config,
        additional_models=drafts,
        tensor_parallel_shards=None,
        pipeline_parallel_stages=None,
        tensor_parallel_address=None,
        shard_draft_model=False,
        gpu_memory_utilization=None,
        kv_cache_dir=None,
        kv_cache_dir_size=None,
        kv_cache_url=None,
    )
    options = replace(options, config=config, device="cpu", threads=1)
    model = prepare_model(options, _UNLIMITED, path)
    most = max(MOST_INFERRED_TOKENS, 2 * (config.max_single_sequence_length or 0))
    tokens = model.sizing.config.max_total_sequence_length or 0
    if config.max_total_sequence_length is None and tokens > most:
        config = replace(config, max_total_sequence_length=most)
        model = prepare_model(replace(options, config=config), _UNLIMITED, path)
    return model


def _divisible_bytes(model: PreparedModel) -> int:
    """The layers and the KV cache. Any worker may have to hold all of the rest."""
    plan, weights = model.runnable.models["target"]
    layers = {name: spec for name, spec in plan.weights.items() if spec.role == "layer"}
    cache = model.sizing.footprint.of_state(model.sizing.limits.capacity.pages)
    return WeightLayout(layers, weights).size + cache


def _beside_a_gpu(model: PreparedModel) -> int:
    """Weights pass through the host one at a time, and at most in 32 bits."""
    weights = model.runnable.plan.weights.values()
    largest = max((4 * spec.rows * (spec.columns or 1) for spec in weights), default=0)
    return _GPU_RUNTIME_BYTES + largest + model.total_bytes - model.sizing.total_bytes


def _name_of(draft: object) -> str:
    name = draft[0] if isinstance(draft, tuple | list) else draft
    return os.fspath(name) if isinstance(name, os.PathLike) else str(name)


def _rounded(size: float) -> int:
    return int(-(-size // _STEP_BYTES)) * _STEP_BYTES
