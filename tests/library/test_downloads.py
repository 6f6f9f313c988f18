"""`pull` and `rm`, with the real huggingface_hub and fsspec."""

import contextlib
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import hf_hub_download, scan_cache_dir

from tests.support.commands import tokenmill
from tests.support.stored import answer
from tokenmill import ModelLoadError
from tokenmill.catalog import library
from tokenmill.contracts.errors import LibraryError, ModelNotFoundError
from tokenmill.loaders.sources import hub as hub_source
from tokenmill.loaders.sources import hub_ranges, remote

NAME = "org/Tiny-GGUF:Q4_K_M"
KILLED = """
import os, signal, sys
from tokenmill.catalog import library
library.pull(sys.argv[1], lambda name, done, size: done > size / 2 and os.kill(os.getpid(), 9))
"""


def names():
    return [model.name for model in library.list_models()]


def stop_halfway(name, done, size):
    if size > 50_000 and done > size / 2:
        raise InterruptedError


def disk_bytes(folder):
    return sum(path.lstat().st_size for path in folder.rglob("*") if not path.is_dir())


def test_pull_list_run_and_remove(q4, user):
    assert f"{NAME} is in the library" in tokenmill("pull", "hf.co/org/Tiny-GGUF:latest")
    (listed,) = json.loads(tokenmill("list", "--json"))["models"]
    (packed,) = user.glob(".cache/tokenmill/packed/*")
    assert (listed["name"], listed["bytes"]) == (NAME, q4.stat().st_size)
    assert listed["packed_bytes"] == packed.stat().st_size
    scanned = scan_cache_dir(user / ".cache/huggingface/hub")
    assert (scanned.size_on_disk, scanned.warnings) == (listed["bytes"], [])
    assert answer("tiny") == answer(q4)

    assert library.remove(NAME.lower()).freed == listed["bytes"] + listed["packed_bytes"]
    assert not names()
    assert not packed.exists()
    assert not any(user.glob(".cache/huggingface/hub/models--*"))


def test_a_cancelled_download_goes_on_within_its_file(hub, q4, monkeypatch):
    monkeypatch.setattr(hub_ranges, "_RANGE_BYTES", 200_000)
    with pytest.raises(InterruptedError):
        library.pull(NAME, stop_halfway)
    assert not names()
    seen = []
    model = library.pull(NAME, lambda *progress: seen.append(progress))
    size = q4.stat().st_size
    assert model.path.read_bytes() == q4.read_bytes()
    assert seen[0][1] > size / 2
    assert seen[-1] == (q4.name, size, size)


@pytest.mark.slow
def test_a_killed_download_goes_on_within_its_file(hub, q4):
    hub.most_bytes = 20_000
    assert subprocess.run([sys.executable, "-c", KILLED, NAME]).returncode == -9
    hub.most_bytes, hub.sent = None, []
    assert library.pull(NAME).path.read_bytes() == q4.read_bytes()
    assert hub.sent[-1][1] > q4.stat().st_size / 3


def test_a_connection_that_keeps_breaking_costs_no_byte_twice(hub, q4):
    hub.most_bytes = 70_000
    assert library.pull(NAME).path.read_bytes() == q4.read_bytes()
    assert hub.bytes_sent(".gguf") == q4.stat().st_size + 2**16  # The architecture is read first.


def test_the_parts_of_a_large_file_come_together_and_each_goes_on(hub, q4, monkeypatch):
    monkeypatch.setattr(hub_ranges, "_LEAST_PART_BYTES", 150_000)
    size = q4.stat().st_size
    starts = [size * index // 5 for index in range(1, 5)]
    all_asked = threading.Barrier(len(starts), timeout=30)
    hub.most_bytes, hub.on_range = 20_000, lambda start: start in starts and all_asked.wait()
    with pytest.raises(InterruptedError):
        library.pull(NAME, stop_halfway)
    assert not all_asked.broken
    assert set(starts) <= {start for _, start, _ in hub.sent}
    hub.most_bytes, hub.on_range, hub.sent = None, lambda start: None, []
    assert library.pull(NAME).path.read_bytes() == q4.read_bytes()
    assert hub.bytes_sent(".gguf") < size / 2 + 2**16


def test_two_users_of_one_cache_download_a_file_once(hub, q4, monkeypatch):
    # Each has a home of its own, and so a lock of its own there.
    monkeypatch.setattr(hub_source, "repository_lock", lambda name: contextlib.nullcontext())
    both_started = threading.Barrier(2, timeout=30)
    monkeypatch.setattr(hub_source, "_start_of", lambda *where: b"%d" % both_started.wait())
    hub.most_bytes = 50_000
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(library.pull, [NAME, NAME])
    assert first.path.read_bytes() == second.path.read_bytes() == q4.read_bytes()
    assert hub.bytes_sent(".gguf") == q4.stat().st_size


@pytest.mark.parametrize("part_bytes", [150_000, 2**26])
def test_a_mirror_without_ranges(hub, q4, part_bytes, monkeypatch):
    monkeypatch.setattr(hub_ranges, "_LEAST_PART_BYTES", part_bytes)
    hub.most_bytes = 20_000
    with pytest.raises(InterruptedError):
        library.pull(NAME, stop_halfway)
    hub.has_ranges, hub.most_bytes = False, None
    assert library.pull(NAME).path.read_bytes() == q4.read_bytes()


def test_a_download_that_gets_nowhere_ends(hub, monkeypatch):
    monkeypatch.setattr(hub_ranges, "_PAUSE_SECONDS", 0)
    hub.has_ranges, hub.most_bytes = False, 1000
    with pytest.raises(ModelLoadError, match="cannot be downloaded"):
        library.pull(NAME)


def test_wrong_bytes_never_enter_the_cache(hub, q4):
    hub.tamper = lambda content: content[:-4] + b"junk"
    with pytest.raises(ModelLoadError, match="wrong checksum"):
        library.pull(NAME)
    assert not names()
    hub.tamper = lambda content: content
    assert library.pull(NAME).path.read_bytes() == q4.read_bytes()


def test_unfinished_downloads_are_kept_for_a_week(user):
    with pytest.raises(InterruptedError):
        library.pull(NAME, stop_halfway)
    (partial,) = user.glob(".cache/huggingface/**/*.partial")
    assert "nothing to remove" in tokenmill("models", "prune")
    os.utime(partial, (0, 0))
    assert "unfinished download of org/Tiny-GGUF" in tokenmill("models", "prune")
    assert not partial.exists()


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_download_from_a_url_goes_on_too(hub, q4, has_ranges, monkeypatch):
    monkeypatch.setattr(remote, "_BLOCK_BYTES", 200_000)
    url = f"{hub.url}/org/Tiny-GGUF/resolve/main/{q4.name}"
    with pytest.raises(InterruptedError):
        library.pull(url, stop_halfway)
    hub.has_ranges, seen = has_ranges, []
    model = library.pull(url, lambda name, done, size: seen.append(done / size))
    assert model.path.read_bytes() == q4.read_bytes()
    assert (min(seen) > 0.5) == has_ranges
    assert library.remove(url).freed >= model.size
    assert not names()


def test_the_next_download_removes_those_that_cannot_go_on(hub, q4, user):
    folder = user / ".cache/tokenmill/downloads"
    stale, recent = (folder / f"{name}-{'0' * 16}.partial" for name in ("stale", "recent"))
    for partial in (stale, recent):
        (partial / "pieces").mkdir(parents=True)
        (partial / "pieces/a").touch()
    os.utime(stale / "pieces/a", (0, 0))
    library.pull(f"{hub.url}/org/Tiny-GGUF/resolve/main/{q4.name}")
    assert list(folder.glob("*.partial")) == [recent]


def test_a_file_that_has_changed_at_its_url_starts_again(hub, q4, monkeypatch):
    monkeypatch.setattr(remote, "_BLOCK_BYTES", 200_000)
    url = f"{hub.url}/org/Tiny-GGUF/resolve/main/{q4.name}"
    with pytest.raises(InterruptedError):
        library.pull(url, stop_halfway)
    changed = bytearray(q4.read_bytes())
    changed[len(changed) // 3] ^= 1
    hub.repositories["org/Tiny-GGUF"][q4.name] = bytes(changed)
    assert library.pull(url).path.read_bytes() == changed


def test_a_file_that_changes_during_its_download_is_refused(hub, q4, monkeypatch):
    def change(name, done, size):
        hub.repositories["org/Tiny-GGUF"][q4.name] = q4.read_bytes()[:-4] + b"next"

    monkeypatch.setattr(remote, "_BLOCK_BYTES", 200_000)
    url = f"{hub.url}/org/Tiny-GGUF/resolve/main/{q4.name}"
    with pytest.raises(InterruptedError):
        library.pull(url, stop_halfway)
    with pytest.raises(ModelLoadError, match="has changed during its download"):
        library.pull(url, change)
    assert library.pull(url).path.read_bytes().endswith(b"next")


def test_pull_updates_and_the_old_commit_can_be_removed(hub, wide):
    old = library.pull("org/Wide")
    hub.repositories["org/Wide"]["generation_config.json"] = b'{"temperature": 0.5}'
    hub.sent.clear()
    assert library.pull("ORG/wide").path != old.path
    assert [name for name, _, _ in hub.sent] == ["generation_config.json"]
    assert names() == ["org/Wide", f"org/Wide@{old.path.name}"]
    removal = library.remove(names()[1])
    assert removal.freed < 1000
    assert "stay on the disk" in removal.note
    assert answer("org/Wide") == answer(wide)


def test_a_cached_model_stays_in_use_when_the_hub_has_lost_it(hub, caplog):
    model = library.pull(NAME)
    hub.repositories.clear()
    assert library.pull(NAME) == model
    assert "may not be the newest" in caplog.text


def test_only_our_own_downloads_leave_the_hubs_cache(user):
    theirs = hf_hub_download("org/Tiny-GGUF", "Tiny-Q8_0.gguf")
    library.pull("org/Tiny-GGUF:Q8_0")
    before = disk_bytes(user / ".cache/huggingface")
    ours = library.pull(NAME)
    with pytest.raises(LibraryError, match="hf cache rm model/org/Tiny-GGUF"):
        library.remove("org/Tiny-GGUF:Q8_0")
    assert library.remove(NAME).freed == ours.size
    assert disk_bytes(user / ".cache/huggingface") == before
    assert os.path.exists(theirs)


def test_a_server_pulls_only_from_the_hub(hub, q4):
    with pytest.raises(LibraryError, match="not the name of a model on the Hub"):
        library.pull(f"{hub.url}/org/Tiny-GGUF/resolve/main/{q4.name}", hub_only=True)
    for name in (str(q4), f"file://{q4.parent}", str(q4.parent), "../x"):
        with pytest.raises((LibraryError, ModelNotFoundError)):
            library.pull(name, hub_only=True)
    assert not hub.sent
    assert not names()


def test_without_symbolic_links_a_file_is_stored_once_and_can_be_removed(hub, user, monkeypatch):
    """As on Windows outside its developer mode."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_SYMLINKS", True)
    theirs = hf_hub_download("org/Tiny-GGUF", "Tiny-Q8_0.gguf")
    ours, folder = library.pull(NAME), library.pull("org/Wide")
    assert (ours.path.is_symlink(), ours.path.stat().st_nlink) == (False, 2)
    with pytest.raises(LibraryError, match="not recorded as a download"):
        library.remove("org/Tiny-GGUF:Q8_0")
    size = ours.path.stat().st_size
    assert library.remove(NAME).freed >= size
    library.remove(folder.name)
    assert os.path.exists(theirs)
    assert not any(user.glob(".cache/huggingface/hub/models--org--Wide"))


@pytest.mark.parametrize("original", [NAME, "org/Wide"])
def test_copies_share_the_packed_weights_until_the_last_is_removed(hub, q4, wide, user, original):
    def packed_sizes():
        listed = json.loads(tokenmill("list", "--json"))["models"]
        return [model["packed_bytes"] for model in listed]

    tokenmill("pull", original)
    (packed,) = user.glob(".cache/tokenmill/packed/*")
    tokenmill("cp", original, "first")
    tokenmill("cp", original, "second")
    assert packed_sizes() == [packed.stat().st_size] * 3
    assert tokenmill("rm", "first").startswith("Removed first. Its weights stay")
    tokenmill("rm", original)
    assert packed_sizes() == [packed.stat().st_size]
    assert "which freed" in tokenmill("rm", "second")
    assert not packed.exists()
