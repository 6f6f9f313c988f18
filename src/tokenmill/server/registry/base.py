"""The models of a server by name, wherever they run."""

import difflib
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable
from dataclasses import dataclass
from typing import Any

from tokenmill.api.facts import ModelFacts
from tokenmill.api.metrics import LabelledMetrics
from tokenmill.catalog.schema import ModelEntry
from tokenmill.contracts.errors import BadRequestError
from tokenmill.loaders.sources.local_model import LocalModel
from tokenmill.server.errors import ApiError
from tokenmill.server.registry.jobs import Job
from tokenmill.server.registry.status import Status

_MOST_NAMES_SHOWN = 10


@dataclass(frozen=True)
class ServedName:
    """A name that requests may use: a model's own, an alias or an adapter's."""

    name: str
    entry: ModelEntry
    created: int

    @property
    def adapter(self) -> str | None:
        return self.name if self.name in self.entry.lora else None


class ModelRegistry(ABC):
    """A server's models. The methods take an entry's own name, and run on one event loop."""

    has_idle_times = True
    follows_disk = False
    """Whether models come and go with their files."""
    serves_library = False

    def __init__(self, entries: Iterable[ModelEntry]) -> None:
        self.entries: dict[str, ModelEntry] = {}
        self.served_names: dict[str, ServedName] = {}
        self.facts: dict[str, ModelFacts] = {}
        """The facts of the models that have been loaded or described."""
        for entry in entries:
            self._list(entry)

    def find(self, name: object) -> ServedName:
        if (name is None or name == "") and len(self.entries) == 1:
            name = next(iter(self.entries))
        if name is None or name == "":
            raise BadRequestError(f"model is needed. {self._choices('')}", "model")
        if not isinstance(name, str):
            raise BadRequestError("model: Input should be a valid string.", "model")
        # MLC LLM's clients put a prefix before a name, and Ollama's a tag after it.
        bare = name.removeprefix("HF://").removesuffix(":latest")
        for spelling in (name, bare, f"HF://{bare}"):
            if spelling in self.served_names:
                return self.served_names[spelling]
        # Ollama's names have no letter case.
        folded = name.lower().removesuffix(":latest")
        alike = [
            served
            for own, served in self.served_names.items()
            if own.lower().removesuffix(":latest") == folded
        ]
        if len(alike) == 1:
            return alike[0]
        message = f"The model {name[:200]!r} does not exist. {self._choices(name[:200])}"
        raise ApiError(404, message, param="model", code="model_not_found")

    def find_by_part(self, name: str) -> ServedName | None:
        """The library's model that a part of its name means on the command line."""
        return None

    @property
    def usable_bytes(self) -> int | None:
        """The memory that the models may take together, if there is a budget."""
        return None

    def stored_model(self, name: str) -> LocalModel | None:
        """A model's files, if they are on this machine. It may read the disk, from any thread."""
        return None

    def is_outdated(self, name: str) -> bool:
        """Whether the model in memory is no longer the one on the disk. It reads the disk."""
        return False

    async def notice_changes(self) -> None:  # noqa: B027 - most registries have none
        """Follow the changes to the disk that are quick to see."""

    async def rescan(self) -> None:  # noqa: B027 - most registries have nothing to scan
        """Follow all changes to the disk."""

    def is_loaded(self, name: str) -> bool:
        """Whether a request is known to start without a load."""
        return False

    @property
    @abstractmethod
    def batch_size(self) -> int:
        """How many requests can run at once."""

    @abstractmethod
    def run(self, name: str, job: Job) -> AsyncGenerator[Any]:
        """Yields what `jobs.perform` does, once the model is loaded."""

    @abstractmethod
    async def describe(self, name: str) -> ModelFacts: ...

    @abstractmethod
    async def status(self) -> Status: ...

    @abstractmethod
    async def metrics(self) -> LabelledMetrics:
        """The metrics of each loaded model, or of each replica in a cluster."""

    @abstractmethod
    async def logs(self, name: str, lines: int) -> str: ...

    @abstractmethod
    async def submit(self, entry: ModelEntry) -> None:
        """As `put`, without waiting to see whether it loads."""

    @abstractmethod
    async def put(self, entry: ModelEntry) -> None:
        """Add a model, or replace the one of that name. If it fails to load, nothing changes."""

    @abstractmethod
    async def remove(self, name: str) -> None: ...

    @abstractmethod
    async def unload(self, name: str) -> None:
        """Returns when the model's requests have finished and its memory is free."""

    @abstractmethod
    async def start(self) -> None: ...

    @abstractmethod
    def check(self) -> None:
        """Raise EngineDeadError if the process cannot go on."""

    def check_loadable(self) -> None:
        """Raise the error of the server's only model, from a failed load until one succeeds."""
        return

    @abstractmethod
    async def close(self) -> None:
        """Stop serving. Requests that are still open get an error."""

    def _refuse_taken_names(self, entry: ModelEntry) -> None:
        for name in entry.names():
            if name in self.served_names and self.served_names[name].entry.name != entry.name:
                owner = self.served_names[name].entry.name
                raise ApiError(409, f"The name {name!r} belongs to {owner}.", code="name_taken")

    def _list(self, entry: ModelEntry) -> None:
        if entry.name in self.entries:
            self._unlist(entry.name)
        self.entries[entry.name] = entry
        self.served_names |= {
            name: ServedName(name, entry, int(time.time())) for name in entry.names()
        }

    def _unlist(self, name: str) -> None:
        self.facts.pop(name, None)
        for served in self.entries.pop(name).names():
            self.served_names.pop(served, None)

    def _choices(self, wanted: str) -> str:
        if len(self.served_names) <= _MOST_NAMES_SHOWN:
            return f"This server has: {', '.join(self.served_names) or 'no model'}."
        nearest = difflib.get_close_matches(wanted, self.served_names, _MOST_NAMES_SHOWN, 0)
        return f"This server has {len(self.served_names)}, such as: {', '.join(nearest)}."
