"""The types and the smaller sections of a model file."""

import string
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    StrictInt,
    model_validator,
)
from typing_extensions import Self


def _printable(name: str) -> str:
    if not name.isprintable():
        raise ValueError("A name must be printable")
    return name


def _refuse_booleans(value: object) -> object:
    """Refuse true and false, which pydantic would take for 1 and 0."""
    if isinstance(value, bool):
        raise ValueError("Input should not be true or false")
    return value


def _has_instruction(format: str) -> str:
    fields = {piece[1:] for piece in string.Formatter().parse(format) if piece[1] is not None}
    if format and fields != {("instruction", "", None)}:
        raise ValueError("It must hold {instruction}, and other braces must be doubled")
    return format


Text = Annotated[str, Field(min_length=1)]
Name = Annotated[Text, AfterValidator(_printable)]
Count = Annotated[StrictInt, Field(ge=0)]
Positive = Annotated[StrictInt, Field(ge=1)]
Amount = Annotated[float, Field(ge=0, le=1e9, strict=True)]
PositiveAmount = Annotated[float, Field(gt=0, le=1e9, strict=True)]
Size = Annotated[ByteSize, Field(gt=0), BeforeValidator(_refuse_booleans)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True, use_attribute_docstrings=True)


class Autoscaling(Section):
    """How the number of replicas follows the load. The names are Ray Serve's."""

    min_replicas: Count = 1
    """The fewest replicas. With 0, an idle model has none."""
    max_replicas: Positive = 1
    """The most replicas."""
    initial_replicas: Count | None = None
    """The number of replicas at the start. By default, `min_replicas`, but at least 1, to show that
    the model loads."""
    target_ongoing_requests: PositiveAmount | None = None
    """The number of open requests that each replica should have. By default, the batch size."""
    upscale_delay_s: Amount = 10
    """How many seconds the load must stay high before replicas are added."""
    downscale_delay_s: Amount = 300
    """How many seconds the load must stay low before replicas are removed."""
    metrics_interval_s: PositiveAmount = 2
    """The seconds between two measurements of the load."""
    look_back_period_s: PositiveAmount = 10
    """The load is averaged over this many seconds."""
    smoothing_factor: PositiveAmount = 1
    """Multiplies the size of each change in the number of replicas."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.min_replicas <= self.first_replicas <= self.max_replicas:
            raise ValueError("min_replicas, initial_replicas and max_replicas must rise in order")
        return self

    @property
    def first_replicas(self) -> int:
        initial = self.initial_replicas
        return max(1, self.min_replicas) if initial is None else initial


class PrefillPool(Section):
    """Replicas that only compute long prompts, and hand their KV cache to the model's others."""

    min_prompt_tokens: Positive = 256
    """A prompt goes to the prefill pool if it has at least this many uncached tokens."""
    replicas: Positive | None = None
    """A fixed number of replicas. By default, 1, unless `autoscaling` is set."""
    autoscaling: Autoscaling | None = None
    """Scale the pool with the load, in place of `replicas`."""
    max_ongoing_requests: Positive = 256
    """The most prompts that a replica is given at once. Most of them wait in its queue."""
    cpus: Amount | None = None
    """The CPUs that each worker reserves. By default, the entry's."""
    gpus: Amount | None = None
    """The GPUs that each worker reserves. By default, the entry's."""
    memory: Size | None = None
    """The memory that each worker reserves. By default, the entry's."""
    resources: dict[Text, Amount] | None = None
    """Custom Ray resources that each worker reserves. By default, the entry's."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        refuse_two_scales(self.replicas, self.autoscaling)
        return self


def refuse_two_scales(replicas: int | None, autoscaling: Autoscaling | None) -> None:
    if replicas is not None and autoscaling is not None:
        raise ValueError("Give replicas or autoscaling, not both")


class OpeningMessage(Section):
    """One turn of the conversation with which each chat begins."""

    role: Literal["system", "user", "assistant"]
    """Who speaks."""
    content: str
    """The text of the turn."""


class Prediction(Section):
    """The settings of llm-inference's routes."""

    app: Annotated[Name, Field(pattern="^[^/]+$")] = "default"
    """The value of APP in the routes /api/v1/APP/..."""
    prompt_format: Annotated[str, AfterValidator(_has_instruction)] | None = None
    """Text or a JSON list of messages, in which `{instruction}` stands for the prompt. By default,
    the prompt is a user's message."""
    max_input_words: Positive | None = None
    """The most words in a prompt."""
    metadata: dict[str, Any] = Field(default_factory=dict)
    """Values that the metadata route shows."""
