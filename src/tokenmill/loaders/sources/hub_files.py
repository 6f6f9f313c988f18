"""Downloads single files into the hub's cache, and knows which of its files are ours.

huggingface_hub starts a broken download again from the first byte, so files come by range
requests of our own. A repository's `.tokenmill` folder holds those that are unfinished, and an
empty marker for each blob that tokenmill has downloaded. Only such a blob is ever deleted.
"""

import contextlib
import hashlib
import os
import re
import shutil
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.loaders.files import read_blocks
from tokenmill.loaders.sources.downloads import RESUMABLE_SECONDS
from tokenmill.loaders.sources.hub_ranges import RangeDownload
from tokenmill.system import files
from tokenmill.system.progress import download_progress, readable_size

WEIGHT_SUFFIXES = (".safetensors", ".gguf", ".bin")
_OWN_FOLDER = ".tokenmill"
_PARTIAL = ".partial"
_SHA256 = re.compile(r"[0-9a-f]{64}")


def download_file(
    repository: str, name: str, revision: str | None, cache: Path, again: bool = False
) -> Path:
    """`cache` is the repository's folder. The caller holds its `download_lock`."""
    from huggingface_hub import hf_hub_download

    is_small = name == "config.json"  # The hub's client fetches it, and so records the commit.
    file = cache / "snapshots" / str(revision) / name
    is_wanted = not is_small and (again or not file.exists())
    if is_wanted and (blob := _download_blob(repository, name, revision, cache, again)):
        again = False
        _link_unless_symbolic(blob, file)
    earlier_configs = set(cache.glob("snapshots/*/config.json"))
    earlier = {blob.name for blob in cache.glob("blobs/*")}
    # Where the blob is there already, this only links it into the snapshot.
    path = Path(hf_hub_download(repository, name, revision=revision, force_download=again))
    if path.is_symlink():
        if (blob := _target_of(path)).name not in earlier:
            _mark(blob)
    elif is_small and cache / "snapshots" / path.parent.name / name not in earlier_configs:
        _give_blob(path, cache)
    return path


def _link_unless_symbolic(blob: Path, file: Path) -> None:
    """Windows allows symbolic links only in its developer mode, and the hub's client would then
    copy the blob. A hard link takes no space."""
    from huggingface_hub.file_download import are_symlinks_supported

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It says that files will take more space.
        if are_symlinks_supported(blob.parents[1]):
            return
    with contextlib.suppress(OSError):  # exFAT has no links at all.
        file.parent.mkdir(parents=True, exist_ok=True)
        file.unlink(missing_ok=True)
        os.link(blob, file)


def _give_blob(file: Path, cache: Path) -> None:
    """Without symbolic links, the hub's client moves a new blob into the snapshot."""
    content = file.read_bytes()
    blob = cache / "blobs" / hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()
    with contextlib.suppress(OSError):
        os.link(file, blob)
        _mark(blob)


def _download_blob(
    repository: str, name: str, revision: str | None, cache: Path, again: bool
) -> Path | None:
    """None if the hub names no size or ETag. The hub's own client then reports the problem."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url
    from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

    url = hf_hub_url(repository, name, revision=revision)
    metadata = get_hf_file_metadata(url)
    etag, size = metadata.etag or "", metadata.size
    if size is None or not re.fullmatch(r"[\w-]+", etag):
        return None
    blob, partial = cache / "blobs" / etag, cache / _OWN_FOLDER / f"{etag}{_PARTIAL}"
    if blob.exists() and not again:
        return blob
    # The hub's client takes this lock too. It covers users and containers that share the cache.
    lock = cache.parent / ".locks" / cache.name / f"{etag}.lock"
    for folder in (blob.parent, partial.parent, lock.parent):
        folder.mkdir(parents=True, exist_ok=True)
    with WeakFileLock(lock):
        if blob.exists() and not again:
            return blob
        download = RangeDownload(url, partial, size)
        _require_room(partial, size - download.done, name)
        with download_progress(name, size, download.done) as report:
            download.complete(report)
        if _SHA256.fullmatch(etag) and _sha256(partial) != etag:
            partial.unlink()
            raise ModelLoadError(f"{repository}/{name} arrived with a wrong checksum. Try again.")
        if not blob.exists() or is_ours(blob):
            _mark(blob)
        files.replace(partial, blob)
    return blob


def _require_room(partial: Path, missing: int, name: str) -> None:
    free = shutil.disk_usage(partial).free
    if missing > free:
        raise ModelLoadError(
            f"{name} needs {readable_size(missing)} in {partial.parents[2]}, where "
            f"{readable_size(free)} are free. `tokenmill rm` makes room. HF_HOME moves the cache."
        )


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    for block in read_blocks(path):
        digest.update(block)
    return digest.hexdigest()


def blob_of(file: Path, cache: Path) -> Path | None:
    """The blob that a snapshot's file links to. It may itself be a link into a shared store."""
    if file.is_symlink():
        return _target_of(file)
    return next((blob for blob in cache.glob("blobs/*") if _is_hard_link(file, blob)), None)


def _is_hard_link(one: Path, other: Path) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samestat(one.lstat(), other.lstat())
    return False


def _target_of(link: Path) -> Path:
    return Path(os.path.normpath(link.parent / link.readlink()))


def _marker(blob: Path) -> Path:
    return blob.parents[1] / _OWN_FOLDER / blob.name


def _mark(blob: Path) -> None:
    _marker(blob).parent.mkdir(exist_ok=True)
    _marker(blob).touch()


def is_ours(blob: Path) -> bool:
    """A blob that is newer than its marker was deleted, and another program fetched it again."""
    try:
        return blob.lstat().st_mtime_ns <= _marker(blob).stat().st_mtime_ns
    except OSError:
        return False


def remove_blob(blob: Path) -> None:
    blob.unlink()
    _marker(blob).unlink()


def unfinished_downloads(root: Path, resumable_too: bool) -> Iterator[Path]:
    """Those in the cache at `root` that nobody has resumed for a week, or all."""
    for partial in root.glob(f"models--*/{_OWN_FOLDER}/*{_PARTIAL}"):
        with contextlib.suppress(FileNotFoundError):
            if resumable_too or time.time() - partial.stat().st_mtime > RESUMABLE_SECONDS:
                yield partial
