"""Ends a model with embeddings, or the scores of classes, for texts or their tokens."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from tokenmill.ir.naming import Naming, Pick
from tokenmill.ir.ops import Value
from tokenmill.ir.plan import Classes, ModelPlan, Pooling
from tokenmill.models.config import Config
from tokenmill.models.layers import Layers

PoolingMode = Literal["first", "last", "mean"]
Classifier = Callable[[Value, int], Value]
"""From the output rows and the number of classes to their scores."""
# The labels are made before the weights are read, so a wrong count must not exhaust the memory.
_MOST_CLASSES = 2**20


def pooling_of(config: Config, classifies_by: PoolingMode) -> Pooling | None:
    """The pooling that the checkpoint asks for. A classifier of texts pools by `classifies_by`."""
    stated = config.overrides.pooling
    if config.is_architecture("ForTokenClassification"):
        return Pooling("first")
    if config.is_architecture("ForSequenceClassification"):
        return stated if stated and stated.is_prompted else Pooling(classifies_by)
    return stated


def pooled_plan(
    layers: Layers,
    x: Value,
    pooling: Pooling,
    window: int,
    vocabulary_size: int,
    naming: Naming,
    classifier: Classifier | None = None,
) -> ModelPlan:
    """Ends a trace whose last hidden states are x: pools them, then embeds or classifies.

    A batch that names every row as an output row gets a result for each token.
    """
    trace, config, classes = layers.trace, layers.config, None
    if trace.state:
        raise config.error("a recurrent model cannot embed or classify")
    x = trace.mean_rows(x) if pooling.mode == "mean" else trace.output_rows(x)
    for layer in pooling.dense:
        x = trace.activate(
            layers.linear(x, layer.name, layer.width, layer.has_bias, "exact"), layer.function
        )
    by_token = config.is_architecture("ForTokenClassification")
    if pooling.answer_tokens:
        x, naming = _answer_logits(layers, x, pooling.answer_tokens, vocabulary_size, naming)
    elif by_token or config.is_architecture("ForSequenceClassification"):
        classes = _read_classes(config)
        count = len(classes.labels)
        has_bias = by_token and config.flag("token_classification_bias", True)
        x = (
            classifier(x, count)
            if classifier
            else layers.linear(x, "score", count, has_bias, "exact")
        )
    if pooling.is_prompted:
        # The softmax of "yes" and "no" is the sigmoid of their difference.
        x = trace.subtract(*x.split(1, 1)) if x.width == 2 else x
        classes = Classes(("relevant",), "sigmoid") if x.width == 1 else classes
    if pooling.longest is not None:  # The length that it was trained for, unless more is asked for.
        window = min(window, max(pooling.longest, config.overrides.context_window or 0))
    programs = {"encoder": trace.program(x)}
    return ModelPlan(
        programs,
        trace.weights,
        (),
        window,
        vocabulary_size,
        naming,
        pooling,
        classes,
        task="embed" if classes is None else "tag" if by_token else "classify",
    )


def _answer_logits(
    layers: Layers, x: Value, tokens: tuple[int, ...], vocabulary_size: int, naming: Naming
) -> tuple[Value, Naming]:
    """The logits of a few tokens, from only their rows of a decoder's head."""
    if max(tokens) >= vocabulary_size:
        raise layers.config.error(f"the token {max(tokens)} of its scores is not in the vocabulary")
    is_tied = "lm_head.weight" not in layers.config.overrides.stored_tensors
    head = "model.embed_tokens" if is_tied else "lm_head"
    rows = {
        f"answer_{number}": (head, Pick(token, 1, vocabulary_size, vocabulary_size))
        for number, token in enumerate(tokens)
    }
    logits = layers.fused_linear(x, dict.fromkeys(rows, 1), False, "exact")
    return logits, replace(naming, fusions={**naming.fusions, **rows})


def _read_classes(config: Config) -> Classes:
    names = config.section("id2label").values
    count = len(names) or config.size("num_labels", 2)
    if count > _MOST_CLASSES:
        raise config.error(f"it has {count:,} labels, and at most {_MOST_CLASSES:,} are supported")
    labels = tuple(str(names.get(str(index), f"LABEL_{index}")) for index in range(count))
    pad = config.values.get("pad_token_id")
    padding = pad if type(pad) is int else None
    problem = config.values.get("problem_type")
    if problem == "regression":
        return Classes(labels, "raw", padding)
    is_alone = count == 1 or problem == "multi_label_classification"
    return Classes(labels, "sigmoid" if is_alone else "softmax", padding)
