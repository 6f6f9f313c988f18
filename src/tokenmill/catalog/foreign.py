"""Reading another program's file into entries, with an account of what is left over."""

from collections.abc import Iterator, Mapping
from typing import Any

from tokenmill.catalog.document import Document, Steps
from tokenmill.catalog.mistakes import parse
from tokenmill.catalog.schema import ModelEntry


class Conversion:
    """Takes values out of one part of a document, and builds one entry. Paths have dots."""

    def __init__(self, document: Document, place: Steps, content: Any) -> None:
        self._document = document
        self._place = place
        self._content = content
        self._taken: set[str] = set()
        self._fields: dict[str, Any] = {}
        self._sources: dict[str, str] = {}

    def take(self, path: str, kind: type | tuple[type, ...] = object) -> Any:
        """The value at `path`, or None if it is missing. It then counts as used."""
        value, steps = self._content, path.split(".")
        for depth, step in enumerate(steps):
            if not isinstance(value, dict):
                raise self.error(".".join(steps[:depth]), "Input should be a mapping.")
            if (value := value.get(step)) is None:
                return None
        if not isinstance(value, kind):
            name = (kind if isinstance(kind, type) else kind[0]).__name__
            raise self.error(path, f"Input should be of the type {name}.")
        self._taken.add(path)
        return value

    def put(self, own_path: str, value: object, source: str = "") -> None:
        if value is None:
            return
        *sections, key = own_path.split(".")
        fields = self._fields
        for section in sections:
            fields = fields.setdefault(section, {})
        fields[key], self._sources[own_path] = value, source

    def move(self, section: str, own_paths: Mapping[str, str]) -> None:
        for key, own_path in own_paths.items():
            self.put(own_path, self.take(f"{section}.{key}"), f"{section}.{key}")

    def error(self, path: str, problem: str) -> Exception:
        steps = [*self._place, *filter(None, path.split("."))]
        return self._document.error(steps, f"{path}: {problem}" if path else problem)

    def entry(self) -> ModelEntry:
        def fail(steps: Steps, problem: str) -> Exception:
            own = ".".join(map(str, steps))
            near = (path for path in self._sources if own.startswith(path) or path.startswith(own))
            source = self._sources.get(next(near, ""), "")
            return self.error(source, problem.partition(": ")[2])

        return parse(ModelEntry, self._fields, fail)

    def left_over(self) -> list[str]:
        return list(self._untaken(self._content, ""))

    def _untaken(self, value: Any, path: str) -> Iterator[str]:
        if path in self._taken or value is None:
            return
        if not isinstance(value, dict):
            yield path
            return
        for key, inner in value.items():
            yield from self._untaken(inner, f"{path}.{key}".lstrip("."))
