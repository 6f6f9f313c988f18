"""Writes model.bin and its shards: all that the C library reads. See native/library/package.h."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from tokenmill.backends.cpu.lowering import lower_for_package
from tokenmill.backends.cpu.packing import LAYOUT_VERSION
from tokenmill.backends.cpu.records import FieldValue, record, seal
from tokenmill.backends.cpu.weights import WeightLayout, packed_pieces
from tokenmill.ir.plan import ModelPlan
from tokenmill.workbench.packaging.folder import VERSION, PackageFolder, Shard
from tokenmill.workbench.packaging.model import PackagedModel

# Each with the value that is off.
_SAMPLING_NUMBERS = {
    "temperature": 1,
    "top_p": 1,
    "min_p": 0,
    "typical_p": 1,
    "repetition_penalty": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
}
_LARGEST_COUNT = 2**30 - 1


def write_cpu_part(folder: PackageFolder, model: PackagedModel, threads: int) -> dict[str, Any]:
    """Returns the manifest's entry for it."""
    plan, weights = model.opened.plan, model.opened.weights
    layout = WeightLayout(plan.weights, weights)
    program = lower_for_package(plan, layout, model.cache_format)
    shards = folder.write_shards("weights", packed_pieces(layout, weights, threads))
    task = _embedding(plan) if plan.task == "embed" else _sampling(model)
    content = seal([_package(model, shards), _tokens(model), task, *program])
    return {"model": folder.write("model.bin", content), "shards": [own.name for own in shards]}


def embedding_size(plan: ModelPlan) -> int:
    assert plan.pooling is not None
    width = plan.programs["encoder"].result.width
    return min(width, plan.pooling.dimensions or width)


def _package(model: PackagedModel, shards: Sequence[Shard]) -> bytes:
    fields: dict[str, FieldValue] = {
        "version": VERSION,
        "layout": LAYOUT_VERSION,
        "vocabulary_size": model.opened.plan.vocabulary_size,
        "context_window": model.context_window,
        "context_tokens": model.context_tokens,
        "chunk_tokens": model.chunk_tokens,
        "shard_bytes": [shard.size for shard in shards],
        "shard_checksums": [shard.crc32 for shard in shards],
    }
    return record("package", fields)


def _tokens(model: PackagedModel) -> bytes:
    tokenizer = model.tokenizer
    texts = [
        b"" if tokenizer.is_silent(token) else tokenizer.token_bytes(token)
        for token in range(model.opened.plan.vocabulary_size)
    ]
    ends = np.array(list(accumulate(map(len, texts))), np.int32)
    return record(
        "tokens", {"text": b"".join(texts), "text_ends": ends, "end_tokens": model.end_tokens}
    )


def _sampling(model: PackagedModel) -> bytes:
    defaults, biases = model.defaults, model.defaults["logit_bias"]
    numbers = {name: float(defaults.get(name, off)) for name, off in _SAMPLING_NUMBERS.items()}
    if defaults.get("repeat_last_n") == 0:  # To the engine this means no penalties.
        numbers |= {
            name: float(off) for name, off in _SAMPLING_NUMBERS.items() if "penalty" in name
        }
    fields: dict[str, FieldValue] = {
        **numbers,
        "seed": (defaults.get("seed", 0) + 2**63) % 2**64 - 2**63,
        "top_k": min(max(0, defaults.get("top_k", 0)), _LARGEST_COUNT),
        "repeat_last_n": min(defaults.get("repeat_last_n", 0), _LARGEST_COUNT),
        "bias_tokens": list(biases),
        "bias_values": np.array(list(biases.values()), np.float32),
    }
    return record("sampling", fields)


def _embedding(plan: ModelPlan) -> bytes:
    assert plan.pooling is not None
    fields = {"normalizes": plan.pooling.normalizes, "pools_last": plan.pooling.mode == "last"}
    return record("embedding", {"size": embedding_size(plan), **fields})
