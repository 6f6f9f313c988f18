"""What a model file may say. docs/model-file.md describes it."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import (
    BeforeValidator,
    Field,
    PrivateAttr,
    StrictBool,
    field_validator,
    model_validator,
)
from typing_extensions import Self

from tokenmill.catalog.sections import (
    Amount,
    Autoscaling,
    Name,
    OpeningMessage,
    Positive,
    PositiveAmount,
    Prediction,
    PrefillPool,
    Section,
    Size,
    Text,
    refuse_two_scales,
)
from tokenmill.config.engine import EngineConfig, merge_arguments
from tokenmill.config.models import Adapters, IdleTime, ModelOptions, RegistryOptions, idle_option
from tokenmill.config.option import options_of, read_size
from tokenmill.contracts.options import ServedDefaults
from tokenmill.loaders.sources.downloads import without_secrets
from tokenmill.loading.options import LoadOptions
from tokenmill.loading.sizing import batch_size_of

VERSION = 1
SERVER_KEYS = (*options_of(RegistryOptions), "preload")
CLUSTER_KEYS = (
    *("replicas", "autoscaling", "max_ongoing_requests", "routing", "num_workers"),
    *("placement_strategy", "cpus", "gpus", "memory", "resources", "runtime_env"),
    *("start_timeout_s", "prefill"),
)

Pool = Literal["decode", "prefill"]
"""A model without a prefill pool has only the first, whose replicas then do all of the work."""


def _maps_to_text(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(text, str) for text in value.values())


class LibraryOrigin(NamedTuple):
    """The library's model from which an entry has its files and settings."""

    name: str
    digest: str
    as_written: "ModelEntry"
    """The entry before they were filled in."""


class ModelEntry(Section, ModelOptions):
    """One model, and how a server or a cluster runs it."""

    model: Text
    """A name in the library, a folder, a GGUF file, org/name[@revision][:tag] or a URL. A relative
    path starts at the model file's folder."""
    name: Name = ""
    """The name by which requests call the model. By default, `model` as written."""
    aliases: list[Name] = Field(default_factory=list)
    """More names by which requests may call the model."""
    # pydantic inherits a dataclass's plain defaults, but not its factories.
    lora: Adapters = Field(default_factory=dict)
    engine: EngineConfig = Field(default_factory=EngineConfig)
    """Engine options for this model."""
    defaults: ServedDefaults = Field(default_factory=ServedDefaults)
    """Request options that apply unless a request sets them."""
    messages: list[OpeningMessage] = Field(default_factory=list)
    """Turns that are put between the system prompt and each chat's own messages, such as
    examples."""
    license: str | None = None
    """License text that is shown with the model."""
    preload: StrictBool = False
    """Load the model before the server listens, instead of on its first request."""
    idle_seconds: Annotated[
        IdleTime | None,
        idle_option(
            "Unload this model after this many seconds without a request, or never. By "
            "default, the file's value."
        ),
    ] = None
    predict: Prediction = Field(default_factory=Prediction)
    """Settings for llm-inference's routes."""

    replicas: Positive | None = None
    """A fixed number of replicas. By default, 1, unless `autoscaling` is set."""
    autoscaling: Autoscaling | None = None
    """Scale the number of replicas with the load, in place of `replicas`."""
    max_ongoing_requests: Positive | None = None
    """The most requests that a replica is given at once. Further requests wait in the ingress. By
    default, twice the batch size."""
    routing: Literal["prefix", "random"] = "prefix"
    """With prefix, a conversation returns to the replica that has its prefix cached. With random,
    prefixes are ignored."""
    num_workers: Positive | None = None
    """The number of Ray workers over which a replica is split. By default, 1, or with pipeline
    stages one for each rank."""
    placement_strategy: Literal["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"] = "PACK"
    """How Ray spreads the workers of a replica over nodes."""
    cpus: Amount | None = None
    """The CPUs that each worker reserves. A worker runs one thread for each whole CPU. By default,
    `threads`, or 1."""
    gpus: Amount = 0
    """The GPUs that each worker reserves."""
    memory: Size | None = None
    """The memory that each worker reserves, such as 16GB. Its KV cache is sized to fit."""
    resources: dict[Text, Amount] = Field(default_factory=dict)
    """Custom Ray resources that each worker reserves."""
    runtime_env: dict[str, Any] = Field(default_factory=dict)
    """Ray's runtime environment for the processes that load the model, with keys such as `env_vars`
    and `pip`."""
    start_timeout_s: PositiveAmount = 600
    """How many seconds a deployment or a request waits for a replica to start."""
    prefill: PrefillPool | None = None
    """A separate pool of replicas that computes long prompts."""

    _origin: LibraryOrigin | None = PrivateAttr(None)

    @model_validator(mode="after")
    def _complete(self) -> Self:
        self.name = without_secrets(self.name or self.model)
        merge_arguments(self.engine, model=self.model)
        if self.engine.tensor_parallel_address is not None:
            # Ranks on other hosts wait only so long to join, and they end when the model unloads.
            self.preload = self.preload or "preload" not in self.model_fields_set
            self.idle_seconds = "never" if self.idle_seconds is None else self.idle_seconds
        if repeated := first_repeated(self.names()):
            raise ValueError(f"The name {repeated!r} is taken")
        refuse_two_scales(self.replicas, self.autoscaling)
        if self.threads not in (None, self.worker_threads):
            raise ValueError("threads must equal the cpus that are reserved")
        if self.workers not in (1, self.shards * self.stages):
            raise ValueError(
                "num_workers must equal tensor_parallel_shards times pipeline_parallel_stages"
            )
        if any(pool.uses_gpu != self.uses_gpu for pool in self.pools.values()):
            raise ValueError("Either both the model and its prefill pool have gpus, or neither has")
        if not _maps_to_text(self.runtime_env.get("env_vars", {})):
            raise ValueError("runtime_env.env_vars must map names to text. Put numbers in quotes")
        return self

    @property
    def pools(self) -> dict[Pool, "ModelEntry"]:
        """Each pool as an entry whose replicas and resources are the pool's own."""
        if self.prefill is None:
            return {"decode": self}
        own = dict(self.prefill)
        del own["min_prompt_tokens"]
        for key in ("cpus", "gpus", "memory", "resources"):
            if own[key] is None:
                del own[key]
        if "cpus" in own:
            own["threads"] = None
        return {"decode": self, "prefill": self.model_copy(update=own | {"prefill": None})}

    @property
    def stages(self) -> int:
        return self.engine.pipeline_parallel_stages or 1

    @property
    def shards(self) -> int:
        """The tensor-parallel ranks of each stage."""
        return self.engine.tensor_parallel_shards or max(1, (self.num_workers or 1) // self.stages)

    @property
    def workers(self) -> int:
        """The workers of a replica. A lone worker starts any further ranks as its own children."""
        return self.num_workers or (self.shards * self.stages if self.stages > 1 else 1)

    @property
    def batch_size(self) -> int:
        return batch_size_of(self.engine)

    @property
    def most_ongoing(self) -> int:
        return self.max_ongoing_requests or 2 * self.batch_size

    @property
    def first_replicas(self) -> int:
        return self.autoscaling.first_replicas if self.autoscaling else self.replicas or 1

    @property
    def replica_range(self) -> tuple[int, int]:
        if self.autoscaling is None:
            return self.first_replicas, self.first_replicas
        return self.autoscaling.min_replicas, self.autoscaling.max_replicas

    @property
    def worker_cpus(self) -> float:
        return (self.threads or 1) if self.cpus is None else self.cpus

    @property
    def worker_threads(self) -> int:
        return max(1, int(self.worker_cpus))

    @property
    def uses_gpu(self) -> bool:
        if self.device == "auto":
            return self.gpus > 0
        return self.device.partition(":")[0] not in ("cpu", "torch-cpu")

    @property
    def worker_resources(self) -> dict[str, float]:
        """The resources of one worker, under Ray's names."""
        usual = {"CPU": self.worker_cpus, "GPU": self.gpus, "memory": self.memory or 0}
        return {name: amount for name, amount in (usual | self.resources).items() if amount}

    def names(self) -> Iterator[str]:
        """Every name by which a request may call the model or its adapters."""
        yield from (self.name, *self.aliases, *self.lora)

    def load_options(self, enable_tracing: bool = False) -> LoadOptions:
        return LoadOptions(
            config=merge_arguments(self.engine, model=self.model),
            enable_tracing=enable_tracing,
            defaults=self.defaults,
            messages=[message.model_dump() for message in self.messages],
            **{name: getattr(self, name) for name in options_of(ModelOptions)},
        )


def _entry_of_text(value: object) -> object:
    return {"model": value} if isinstance(value, str) else value


def _refuse_quoted_version(value: object) -> object:
    if value == "1":
        raise ValueError("Input should be the number 1, without quotes")
    return value


class ModelFile(Section, RegistryOptions):
    """The models of a server or a cluster."""

    version: Annotated[Literal[1], BeforeValidator(_refuse_quoted_version)]
    """The version of the file format."""
    models: list[
        Annotated[
            ModelEntry, BeforeValidator(_entry_of_text, json_schema_input_type=ModelEntry | Text)
        ]
    ]
    """The models. An entry may be plain text, which is short for its `model` key."""

    _in_bytes = field_validator("memory_budget")(lambda size: read_size(size))


def first_repeated(names: Iterable[str]) -> str | None:
    seen = set()
    for name in names:
        if name in seen:
            return name
        seen.add(name)
    return None


def json_schema() -> dict[str, Any]:
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return dialect | ModelFile.model_json_schema() | {"title": "tokenmill model file"}
