"""Saves a command's results without losing earlier ones."""

import contextlib
import itertools
import json
import shutil
import sys
from pathlib import Path

from tokenmill.contracts.errors import ConfigError
from tokenmill.system.storage import naming_full_disk


class ResultFile:
    """A file for results. It is checked first, so that a bad path wastes no work."""

    def __init__(self, path: Path, force: bool, *, is_default: bool = False) -> None:
        self._path = path
        self._force = force
        self._is_stream = path.is_char_device() or path.is_fifo()
        if path.is_dir():
            raise ConfigError(f"{path} is a folder. Name a file, such as {path / 'results.json'}.")
        if path.is_file() and not (force or is_default):
            raise ConfigError(f"{path} exists. --force replaces it.")
        if path.is_symlink() and not self._is_stream:
            self._path = path.resolve()
        if not self._is_stream:
            import tempfile  # It would slow down `--help`.

            try:
                tempfile.TemporaryFile(dir=self._path.parent).close()
            except OSError as error:
                raise ConfigError(f"{path} cannot be written: {error.strerror}.") from None

    def save(self, results: object, has_failures: bool) -> None:
        """Only a run without failures replaces a file. Any other takes a numbered name."""
        text = json.dumps(results, indent=2) + "\n"
        if self._is_stream:
            self._path.write_text(text, "utf-8")
            return
        saved = self._create_unused()
        with naming_full_disk(saved):
            saved.write_text(text, "utf-8")
        if self._force and not has_failures and saved != self._path:
            shutil.copymode(self._path, saved)
            saved = saved.replace(self._path)
        print(f"Saved in {saved}", file=sys.stderr)

    def _create_unused(self) -> Path:
        path, numbers = self._path, itertools.count(2)
        while True:
            with contextlib.suppress(FileExistsError):
                path.touch(exist_ok=False)
                return path
            path = self._path.with_stem(f"{self._path.stem}-{next(numbers)}")
