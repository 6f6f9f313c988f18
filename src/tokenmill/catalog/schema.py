"""What a model file may say. docs/model-file.md describes it."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    StrictBool,
    StrictInt,
    model_validator,
)
from typing_extensions import Self

from tokenmill.api.config import EngineConfig, merge_arguments
from tokenmill.api.opening import find_recipe
from tokenmill.api.options import ServedDefaults
from tokenmill.api.runnable import LoadOptions
from tokenmill.loaders.sources.downloads import without_secrets

VERSION = 1


def _known_quantization(name: str) -> str:
    find_recipe(name)
    return name


def _printable(name: str) -> str:
    if not name.isprintable():
        raise ValueError("A name must be printable")
    return name


Text = Annotated[str, Field(min_length=1)]
Name = Annotated[Text, AfterValidator(_printable)]
Positive = Annotated[StrictInt, Field(ge=1)]
Seconds = Annotated[float, Field(ge=0, le=1e9, strict=True)]
IdleTime = Seconds | Literal["never"]
Size = Annotated[ByteSize, Field(gt=0)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True, use_attribute_docstrings=True)


class ModelEntry(Section):
    model: Text
    """A folder, a GGUF file, org/name[@revision][:tag] or a URL."""
    name: Name = ""
    """What requests call it. By default, `model` as written."""
    aliases: list[Name] = []
    quantization: Annotated[str, AfterValidator(_known_quantization)] | None = None
    device: Text = "auto"
    threads: Positive | None = None
    lora: dict[Name, Text] = {}
    """PEFT adapters, by the names that requests call them."""
    allowed_media_hosts: list[Text] = []
    engine: EngineConfig = Field(default_factory=EngineConfig)
    defaults: ServedDefaults = Field(default_factory=ServedDefaults)
    """Sampling values that a request may override."""
    preload: StrictBool = False
    """Load it at the start, not on first use."""
    idle_seconds: IdleTime | None = None
    """How long it stays loaded without a request. By default, as the file says."""

    @model_validator(mode="after")
    def _complete(self) -> Self:
        self.name = self.name or without_secrets(self.model)
        merge_arguments(self.engine, model=self.model)
        if repeated := first_repeated(list(self.names())):
            raise ValueError(f"The name {repeated!r} is taken")
        return self

    def names(self) -> Iterator[str]:
        """All that a request may call it or its adapters."""
        yield from (self.name, *self.aliases, *self.lora)

    def load_options(self, enable_tracing: bool = False) -> LoadOptions:
        return LoadOptions(
            merge_arguments(self.engine, model=self.model),
            self.device,
            self.quantization,
            self.threads,
            enable_tracing,
            self.lora,
            self.allowed_media_hosts,
            self.defaults,
        )


def _entry_of_text(value: object) -> object:
    return {"model": value} if isinstance(value, str) else value


class ModelFile(Section):
    version: Literal[1]
    models: list[
        Annotated[
            ModelEntry, BeforeValidator(_entry_of_text, json_schema_input_type=ModelEntry | Text)
        ]
    ]
    memory_budget: Size | None = None
    """The most that a server's process holds. By default, 85% of the available memory."""
    idle_seconds: IdleTime | None = None
    """How long a model stays loaded without a request. By default, 300."""


def first_repeated(names: list[str]) -> str | None:
    seen = set()
    for name in names:
        if name in seen:
            return name
        seen.add(name)
    return None


def json_schema() -> dict[str, Any]:
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return dialect | ModelFile.model_json_schema() | {"title": "tokenmill model file"}
