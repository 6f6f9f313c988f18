"""Models that MLC LLM has downloaded. They are used where they lie, and never changed."""

import os
from collections.abc import Iterator
from pathlib import Path

from tokenmill.loaders.mlc.shards import MLC_CONFIG_FILE
from tokenmill.loaders.sources.policy import Policy, download_policy
from tokenmill.system import variables
from tokenmill.system.storage import system_caches


def find_in_mlc_cache(repository: str) -> Path | None:
    roots = _read_only_roots()
    if download_policy() is not Policy.REDO:
        roots.append(_own_root())
    folders = (root / "hf" / repository for root in roots)
    return next((folder for folder in folders if os.path.isfile(folder / MLC_CONFIG_FILE)), None)


def list_mlc_cache() -> Iterator[tuple[str, Path]]:
    for root in (*_read_only_roots(), _own_root()):
        for config in sorted(root.glob(f"hf/*/*/{MLC_CONFIG_FILE}")):
            yield config.parent.relative_to(root / "hf").as_posix(), config.parent


def _read_only_roots() -> list[Path]:
    listed = variables.MLC_READONLY_CACHE.read().split(os.pathsep)
    return [Path(folder).absolute() for folder in listed if folder]


def _own_root() -> Path:
    mlc_home = Path(variables.MLC_HOME.read() or system_caches() / "mlc_llm")
    return mlc_home.absolute() / "model_weights"
