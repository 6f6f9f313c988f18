"""Serves the library, or a folder of GGUF files, and follows the changes to it."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from tokenmill.catalog.library import LocalModel
from tokenmill.catalog.schema import ModelEntry
from tokenmill.config.models import IdleTime
from tokenmill.contracts.errors import BadRequestError, TokenmillError
from tokenmill.server.errors import ApiError
from tokenmill.server.registry.base import ServedName
from tokenmill.server.registry.budget import Budget
from tokenmill.server.registry.local import LocalModels

logger = logging.getLogger(__name__)

# `change_mark` misses other programs' changes to a model, so requests start a scan this often.
_SECONDS_BETWEEN_SCANS = 10.0


class ModelSource(Protocol):
    is_library: bool

    def list_models(self) -> list[LocalModel]: ...

    def change_mark(self) -> object:
        """A value that is quick to get, and differs after most changes."""

    def find(self, name: str, models: Sequence[LocalModel], exact: bool) -> LocalModel | None:
        """The model that an alias, another spelling or (unless `exact`) a part of a name means."""


class WatchedModels(LocalModels):
    """It looks at the disk only when a request comes, so an idle server does nothing."""

    follows_disk = True

    def __init__(
        self,
        source: ModelSource,
        entry_for: Callable[[LocalModel], ModelEntry],
        budget: Budget,
        idle_seconds: IdleTime,
        enable_tracing: bool = False,
    ) -> None:
        super().__init__([], budget, idle_seconds, enable_tracing, is_editable=True)
        self.serves_library = source.is_library
        self._source = source
        self._entry_for = entry_for
        self._found: dict[str, LocalModel] = {}
        self._own_entries: dict[str, ModelEntry] = {}
        """The entries that were made from `_found`. The admin routes may replace them."""
        self._mark: object = None
        self._scanned_at = -math.inf
        self._scan_lock = asyncio.Lock()
        self._background_scan: asyncio.Task[None] | None = None

    def find(self, name: object) -> ServedName:
        try:
            return super().find(name)
        except ApiError:
            if (served := self._find_in_source(str(name), exact=True)) is None:
                raise
            return served

    def find_by_part(self, name: str) -> ServedName | None:
        return self._find_in_source(name, exact=False)

    def stored_model(self, name: str) -> LocalModel | None:
        return self._found.get(name) if self._is_own(name) else super().stored_model(name)

    async def start(self) -> None:
        await self.rescan()
        logger.info("Serving %d models, each from its first request.", len(self.entries))
        await super().start()

    async def remove(self, name: str) -> None:
        if self._is_own(name):
            raise BadRequestError(
                f"{name} cannot be removed from this server while its files are on the disk. "
                "Delete the files, or only unload the model."
            )
        await super().remove(name)
        self._found.pop(name, None)  # The next scan lists a model that this one has hidden.

    async def notice_changes(self) -> None:
        await super().notice_changes()
        if self._source.change_mark() != self._mark:
            await self.rescan()
        elif time.monotonic() > self._scanned_at + _SECONDS_BETWEEN_SCANS and (
            self._background_scan is None or self._background_scan.done()
        ):
            self._background_scan = asyncio.create_task(self.rescan())

    async def rescan(self) -> None:
        asked_at = time.monotonic()
        async with self._scan_lock:
            if self._scanned_at > asked_at:  # All callers that waited share one scan.
                return
            self._scanned_at, mark = time.monotonic(), self._source.change_mark()
            try:
                found, entries = await asyncio.to_thread(self._scan)
            except (TokenmillError, OSError) as error:
                logger.warning("The list of models could not be refreshed: %s", error)
            else:
                self._update(found, entries)
            self._mark = mark

    def _scan(self) -> tuple[dict[str, LocalModel], list[ModelEntry]]:
        """All models by name, and the entries of those that are new or have changed."""
        found = {model.name: model for model in self._source.list_models()}
        entries = []
        for name, model in found.items():
            if not _is_same(self._found.get(name), model):
                try:
                    entries.append(self._entry_for(model))
                except (TokenmillError, OSError) as error:
                    logger.warning("%s is not served: %s", name, error)
        return found, entries

    def _update(self, found: dict[str, LocalModel], entries: Sequence[ModelEntry]) -> None:
        for name, model in self._found.items():
            if not _is_same(found.get(name), model):
                if self._is_own(name):
                    self._drop(name)
                self._own_entries.pop(name, None)
        self._found = found
        for entry in entries:
            if not any(name in self.served_names for name in entry.names()):
                self._own_entries[entry.name] = entry
                self._list(entry)

    def _is_own(self, name: str) -> bool:
        return (own := self._own_entries.get(name)) is not None and self.entries.get(name) is own

    def _find_in_source(self, name: str, exact: bool) -> ServedName | None:
        model = self._source.find(name, list(self._found.values()), exact)
        return None if model is None else self.served_names.get(model.name)


def _is_same(earlier: LocalModel | None, model: LocalModel) -> bool:
    return earlier is not None and earlier.digest == model.digest
