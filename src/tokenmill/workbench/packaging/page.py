"""Adds the chat page and the browser runtime to a package, which any static host can then serve."""

from collections.abc import Iterator
from pathlib import Path

from tokenmill.workbench.packaging.folder import PackageFolder

_PACKAGE = Path(__file__).parents[2]
# Each folder of the package, with its place in the site. `assets` has the server page's parts.
_FOLDERS = {"workbench/packaging/site": "", "server/page/assets": "assets/"}
_SERVERS_OWN = ("assets/index.html", "assets/app.js")


def write_page(folder: PackageFolder) -> None:
    for name, path in _files():
        if name not in _SERVERS_OWN:
            folder.write(name, path.read_bytes())


def _files() -> Iterator[tuple[str, Path]]:
    for source, place in _FOLDERS.items():
        root = _PACKAGE / source
        for path in sorted(root.rglob("*")):
            if path.is_file():
                yield place + path.relative_to(root).as_posix(), path
