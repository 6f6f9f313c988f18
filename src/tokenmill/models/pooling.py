"""Makes a model that gives one vector for a text: an embedding, or the scores of classes."""

from collections.abc import Callable
from typing import Literal

from tokenmill.ir.naming import Naming
from tokenmill.ir.ops import Value
from tokenmill.ir.plan import Classes, ModelPlan, Pooling
from tokenmill.models.builder import Builder
from tokenmill.models.config import Config

_HEADLESS_DECODERS = ("LlamaModel", "MistralModel", "Qwen2Model", "Qwen3Model")
Classifier = Callable[[Value, int], Value]
"""From the pooled row and the number of classes to their scores."""


def pooling_of(config: Config, classifies_by: Literal["first", "last"]) -> Pooling | None:
    if config.is_architecture("ForSequenceClassification"):
        return Pooling(classifies_by)
    if config.wishes.pooling is None and any(map(config.is_architecture, _HEADLESS_DECODERS)):
        return Pooling("last", normalizes=True)
    return config.wishes.pooling


def pooled_plan(
    builder: Builder,
    x: Value,
    pooling: Pooling,
    window: int,
    vocabulary_size: int,
    naming: Naming,
    classifier: Classifier | None = None,
) -> ModelPlan:
    trace, config, classes = builder.trace, builder.config, None
    if trace.state:
        raise config.error("a recurrent model cannot embed or classify")
    x = trace.mean_rows(x) if pooling.mode == "mean" else trace.output_rows(x)
    for layer in pooling.dense:
        x = trace.activate(
            builder.linear(x, layer.name, layer.width, layer.has_bias, "exact"), layer.function
        )
    if config.is_architecture("ForSequenceClassification"):
        classes = _read_classes(config)
        count = len(classes.labels)
        x = classifier(x, count) if classifier else builder.linear(x, "score", count, role="exact")
    if pooling.longest is not None:  # The length that it was trained for, unless more is asked for.
        window = min(window, max(pooling.longest, config.wishes.context_window or 0))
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
        task="embed" if classes is None else "classify",
    )


def _read_classes(config: Config) -> Classes:
    names = config.section("id2label").values
    count = len(names) or config.size("num_labels", 2)
    labels = tuple(str(names.get(str(index), f"LABEL_{index}")) for index in range(count))
    pad = config.values.get("pad_token_id")
    padding = pad if type(pad) is int else None
    problem = config.values.get("problem_type")
    if problem == "regression":
        return Classes(labels, "raw", padding)
    is_alone = count == 1 or problem == "multi_label_classification"
    return Classes(labels, "sigmoid" if is_alone else "softmax", padding)
