"""What `tokenmill models inspect` shows of a model."""

from collections import Counter
from typing import Any

from tokenmill.api.opening import OpenedModel
from tokenmill.backends.cpu.state import page_bytes
from tokenmill.backends.cpu.weights import WeightLayout
from tokenmill.contracts.batch import PAGE_TOKENS
from tokenmill.workbench.inventory import size_of


def describe(model: OpenedModel) -> dict[str, Any]:
    plan, checkpoint = model.plan, model.checkpoint
    weights: Counter[str] = Counter()
    for name, spec in plan.weights.items():
        for part in model.weights.parts(name) if spec.columns else ():
            weights[part.format.name] += part.rows * (spec.columns or 1)
    parameters = sum(spec.rows * (spec.columns or 1) for spec in plan.weights.values())
    memory = WeightLayout(plan.weights, model.weights).size
    page = sum(page_bytes(group) for group in plan.state if group.kind != "recurrent")
    return {
        "path": str(model.path),
        "container": checkpoint.container,
        "scheme": checkpoint.scheme,
        "family": checkpoint.config["model_type"],
        "task": plan.task,
        "parameters": parameters,
        "weights_by_format": dict(weights.most_common()),
        "file_bytes": sum(map(size_of, checkpoint.tensors.arrays.paths)),
        "memory_bytes": memory,
        "bits_a_weight": round(8 * memory / parameters, 2),
        "cache_bytes_a_token": page // PAGE_TOKENS,
        "context_window": plan.context_window,
        "vocabulary_size": plan.vocabulary_size,
        "has_chat_template": bool(checkpoint.vocabulary.chat_templates),
    }
