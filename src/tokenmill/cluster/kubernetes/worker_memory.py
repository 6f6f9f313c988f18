"""How much of its host's memory a worker needs, found without loading the model."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from tokenmill.backends.cpu.weights import WeightLayout
from tokenmill.catalog.schema import ModelEntry
from tokenmill.config.engine import draft_model_of, for_one_process, split_settings
from tokenmill.loaders.sources.locate import locate
from tokenmill.loading.load import PreparedModel, prepare_model
from tokenmill.loading.sizing import UNLIMITED_QUOTA

# The mode `server` takes whatever memory it finds, so its KV cache needs a bound of ours.
MOST_INFERRED_TOKENS = 65536
# Other instruction sets pack a little differently, and stages are not exactly even.
_MARGIN = 1.1
# An estimate for torch, the driver's libraries and Triton's compiler.
_GPU_RUNTIME_BYTES = 4 * 2**30
# Coarse, so that the manifest is the same wherever it is printed.
_STEP_BYTES = 256 * 2**20


@dataclass(frozen=True)
class Needs:
    """What one worker of a model needs, in bytes."""

    worker_memory: int
    storage: int
    """The size of the model's files and its packed weights."""


def needs_of(entry: ModelEntry) -> Needs:
    with tempfile.TemporaryDirectory(prefix="tokenmill-") as folder:
        path = locate(entry.model, outline_in=Path(folder, "model"))
        draft = draft_model_of(entry.engine)
        drafts = [] if draft is None else [str(locate(draft, outline_in=Path(folder, "draft")))]
        prepared = _prepare(entry, path, drafts)
        stored = sum(array.size for array in prepared.model.checkpoint.tensors.arrays.all)
        # A model that the entry splits gets room for all of it, as on a CPU.
        if entry.uses_gpu and split_settings(entry.engine):
            memory = _GPU_RUNTIME_BYTES + _MARGIN * prepared.total_bytes
            return Needs(_rounded(memory), stored + prepared.sizing.footprint.weights)
        if entry.uses_gpu:
            return Needs(_rounded(_beside_a_gpu(prepared)), stored)
        divided = _divisible_bytes(prepared) if entry.workers > 1 else 0
        memory = prepared.total_bytes - divided + divided / entry.workers
        return Needs(_rounded(_MARGIN * memory), stored + prepared.sizing.footprint.weights)


def _prepare(entry: ModelEntry, path: Path, drafts: list[str]) -> PreparedModel:
    """Size the model for one process on this machine's CPU, with no ranks or cache tiers."""
    options = entry.load_options()
    config = replace(
        for_one_process(options.config),
        additional_models=drafts,
        gpu_memory_utilization=None,
        gpu_layers=None,
        cpu_moe_layers=None,
        cpu_moe=False,
    )
    options = replace(options, config=config, device="cpu", threads=1)
    prepared = prepare_model(options, UNLIMITED_QUOTA, path)
    most = max(MOST_INFERRED_TOKENS, 2 * (config.max_single_sequence_length or 0))
    tokens = prepared.sizing.config.max_total_sequence_length or 0
    if config.max_total_sequence_length is None and tokens > most:
        config = replace(config, max_total_sequence_length=most)
        prepared = prepare_model(replace(options, config=config), UNLIMITED_QUOTA, path)
    return prepared


def _divisible_bytes(prepared: PreparedModel) -> int:
    """The bytes that workers divide: the layers and the KV cache. Each may hold all the rest."""
    plan, weights = prepared.model.models["target"]
    layers = {name: spec for name, spec in plan.weights.items() if spec.role == "layer"}
    cache = prepared.sizing.footprint.of_state(prepared.sizing.limits.capacity.pages)
    return WeightLayout(layers, weights).size + cache


def _beside_a_gpu(prepared: PreparedModel) -> int:
    """A GPU worker's host memory. Weights pass through it one at a time, at most in 32 bits."""
    weights = prepared.model.plan.weights.values()
    largest = max((4 * spec.rows * (spec.columns or 1) for spec in weights), default=0)
    return _GPU_RUNTIME_BYTES + largest + prepared.total_bytes - prepared.sizing.total_bytes


def _rounded(size: float) -> int:
    return int(-(-size // _STEP_BYTES)) * _STEP_BYTES
