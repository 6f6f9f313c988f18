"""What clients may want to know of a model."""

from typing import Literal

from pydantic import Field

from tokenmill.api.openai.results import Result
from tokenmill.ir.weights import count_parameters
from tokenmill.loading.load import PreparedModel
from tokenmill.text.infill import fills_in_middle
from tokenmill.text.thinking import knows_thinking, mentions_thinking

Use = Literal[
    "chat",
    "complete",
    "translate",
    "embed",
    "rerank",
    "classify",
    "tag",
    "answer",
    "caption",
    "transcribe",
]


class ModelFacts(Result):
    use: Use
    """An encoder-decoder model is said to translate, and a base model to complete."""
    architecture: str
    container: str
    formats: str
    parameters: int
    weight_bytes: int
    memory_bytes: int
    gpu_memory_bytes: int
    context_window: int
    batch_size: int
    embedding_width: int | None
    takes_images: bool
    thinks: bool
    device: str
    chat_template: str | None
    fills_in_middle: bool = False
    offloaded_bytes: int = 0
    """The part of `memory_bytes` that holds what a GPU has left to the CPU."""
    named_tokens: dict[str, str] = Field(default_factory=dict)
    """The text of `bos_token`, `eos_token` and so on."""
    adapter_templates: dict[str, str] = Field(default_factory=dict)
    """By name, the chat templates of the adapters that were saved with their own."""

    def of_adapter(self, name: str | None) -> "ModelFacts":
        if name not in self.adapter_templates:
            return self
        template = self.adapter_templates[name]
        thinks = self.thinks or mentions_thinking(template)
        return self.model_copy(update={"use": "chat", "chat_template": template, "thinks": thinks})


def facts_of(prepared: PreparedModel) -> ModelFacts:
    model, sizing = prepared.model, prepared.sizing
    plan, vocabulary = model.plan, model.checkpoint.vocabulary
    template = vocabulary.chat_templates.get("default")
    use = use_of(prepared)
    return ModelFacts(
        use=use,
        architecture=str(model.checkpoint.config.get("model_type")),
        container=model.checkpoint.container,
        formats=model.formats,
        parameters=count_parameters(plan.weights),
        weight_bytes=sizing.footprint.all_weights,
        memory_bytes=prepared.total_bytes,
        gpu_memory_bytes=sizing.total_bytes if model.has_own_memory else 0,
        offloaded_bytes=sizing.offloaded_bytes,
        context_window=sizing.context_window,
        batch_size=sizing.limits.sequences,
        embedding_width=plan.programs["encoder"].result.width if use == "embed" else None,
        takes_images=model.cut is not None,
        thinks=knows_thinking(vocabulary.tokenizer, vocabulary.chat_templates.values()),
        device=model.device,
        chat_template=template,
        fills_in_middle=use in ("chat", "complete")
        and fills_in_middle(vocabulary.tokenizer, vocabulary.named_tokens),
        named_tokens=dict(vocabulary.named_tokens),
        adapter_templates={
            name: own
            for name, adapted in zip(prepared.options.lora, model.adapter_checkpoints, strict=True)
            if (own := adapted.vocabulary.chat_templates.get("default")) and own != template
        },
    )


def use_of(prepared: PreparedModel) -> Use:
    plan = prepared.model.plan
    has_template = "default" in prepared.model.checkpoint.vocabulary.chat_templates
    if plan.task == "generate":
        if plan.source is not None:
            return "translate"
        return "chat" if has_template else "complete"
    if plan.task == "classify" and plan.programs["encoder"].result.width == 1:
        return "rerank"
    return plan.task
