"""Models behind a URL that fsspec can read, such as s3://."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.loaders.gguf.parts import part_names
from tokenmill.loaders.sources import selection
from tokenmill.loaders.sources.downloads import downloaded, without_secrets
from tokenmill.loaders.sources.outline import copy_outline
from tokenmill.loaders.sources.policy import Policy, refuse_under
from tokenmill.system.progress import progress_bar


def download(
    url: str,
    tag: str | None,
    outline_in: Path | None = None,
    check: selection.ArchitectureCheck | None = None,
) -> Path:
    source = without_secrets(url)
    if tag is not None and source.lower().endswith(".gguf"):
        raise ModelLoadError(
            f"{source} is one file, so :{tag} has no choice to make. Leave it out."
        )
    if outline_in is not None:
        refuse_under(Policy.READONLY, source)
        return _download(url, tag, None, copy_outline, outline_in)
    return downloaded(url, tag, partial(_download, url, tag, check, _copy))


def _download(
    url: str,
    tag: str | None,
    check: selection.ArchitectureCheck | None,
    copy: Callable[[Any, str, Path], None],
    folder: Path,
) -> Path:
    from fsspec.core import url_to_fs

    source = without_secrets(url)
    try:
        system, root = url_to_fs(url)
        if source.lower().endswith(".gguf"):
            name = source.rpartition("/")[2]
            if check is not None:
                check.gguf_start(_start_of(system, root), source)
            for part in part_names(name):
                copy(system, part.join(root.rsplit(name, 1)), folder / part)
            return folder / part_names(name)[0]
        root = root.rstrip("/")
        names = [path.removeprefix(root).lstrip("/") for path in system.find(root, maxdepth=2)]
        if not any(names):
            raise FileNotFoundError("it is neither a folder with files nor a .gguf file")
        prefix = f"{root}/" if root else ""

        def fetch(name: str) -> None:
            copy(system, prefix + name, folder / name)

        return selection.gather(
            source, names, tag, folder, fetch, check, lambda name: _start_of(system, prefix + name)
        )
    except ModelLoadError:
        raise
    except ImportError as error:
        remedy = (
            "Run `pip install 'tokenmill[s3]'`" if url.startswith("s3") else str(error).rstrip(".")
        )
        raise ModelLoadError(f"{source} needs another package. {remedy}.") from None
    except Exception as error:  # Each file system has errors of its own.
        reason = without_secrets(" ".join(f"{type(error).__name__}: {error}".split()))
        raise ModelLoadError(
            f"{source} cannot be downloaded ({reason}). Check the URL and the credentials."
        ) from error


def _start_of(system: Any, path: str) -> bytes:
    """Over HTTP this streams, since a server may answer a range with the whole file."""
    is_http = "http" in system.protocol
    with system.open(path, "rb", block_size=0 if is_http else selection.GGUF_PEEK_BYTES) as file:
        return bytes(file.read(selection.GGUF_PEEK_BYTES))


def _copy(system: Any, path: str, target: Path) -> None:
    from fsspec.callbacks import Callback

    size = system.size(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    with progress_bar(target.name, size or 0, "B") as bar:
        callback = Callback(hooks={"bar": lambda _, done, **details: bar.update(done - bar.n)})
        system.get_file(path, str(target), callback=callback)
    if size is not None and target.stat().st_size != size:
        raise OSError(f"{target.name} arrived with {target.stat().st_size} of its {size} bytes")
