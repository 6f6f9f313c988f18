"""What the hub said of a repository. Its own cache does not tell a part from the whole."""

import contextlib
import hashlib
import json
from pathlib import Path

from tokenmill.contracts.storage import home, write_atomically

_VERSION = 1


class HubRecord:
    """For each commit, its files and the revisions that have led to it. It may be rebuilt."""

    def __init__(self, snapshots: Path) -> None:
        name = hashlib.sha256(bytes(snapshots)).hexdigest()[:32]
        self._path = home() / "listings" / f"v{_VERSION}-{name}.json"
        self._snapshots = snapshots
        self._files: dict[str, list[str]] = {}
        self._history: list[tuple[str, str]] = []
        with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
            files, history = json.loads(self._path.read_text())
            self._files = {commit: list(map(str, names)) for commit, names in files.items()}
            self._history = [(str(revision), str(commit)) for revision, commit in history]

    def files_of(self, commit: str) -> list[str] | None:
        return self._files.get(commit)

    def snapshots_of(self, revision: str | None) -> list[Path]:
        """The latest first."""
        wanted = revision or "main"
        return [
            self._snapshots / commit for own, commit in reversed(self._history) if own == wanted
        ]

    def add(self, revision: str | None, commit: str, files: list[str]) -> None:
        entry = (revision or "main", commit)
        self._files[commit] = files
        self._history = [*(other for other in self._history if other != entry), entry]
        # Without the record, a later start only asks the hub again.
        with contextlib.suppress(OSError), write_atomically(self._path) as file:
            file.write(json.dumps([self._files, self._history]).encode())
