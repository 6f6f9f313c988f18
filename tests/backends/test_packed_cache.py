import hashlib
import math
import os
import shutil

import numpy as np
import pytest

from tests.support.checkpoints import edit_tensors
from tests.support.executors import load_executor, logits_in_chunks
from tokenmill import ModelLoadError
from tokenmill.backends.cpu import packed_cache
from tokenmill.backends.cpu.packing import packed_size
from tokenmill.loaders import digest
from tokenmill.quant.recipes import RECIPES
from tokenmill.system.host import ThreadBudget
from tokenmill.system.storage import home, write_atomically


@pytest.fixture
def entries(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENMILL_HOME", str(tmp_path / "home"))
    return lambda: sorted((tmp_path / "home" / "packed").iterdir())


def logits(folder, quantization="q4"):
    return logits_in_chunks(load_executor(folder, quantization=quantization), [5, 6, 7])


def test_equal_content_in_another_folder_reuses_the_entry(tiny, tmp_path, entries):
    cold = logits(tiny)
    (entry,) = entries()
    written = entry.stat()
    np.testing.assert_array_equal(logits(shutil.copytree(tiny, tmp_path / "other")), cold)
    assert entries() == [entry]
    assert entry.stat().st_ino == written.st_ino


@pytest.mark.parametrize("settled_after", [0, 2], ids=["digest remembered", "digest not yet"])
def test_changed_weights_get_a_new_entry(tiny_copy, entries, monkeypatch, settled_after):
    monkeypatch.setattr(digest, "_SETTLED_AFTER_SECONDS", settled_after)
    before = logits(tiny_copy)
    edit_tensors(tiny_copy, lambda tensors: tensors["lm_head.weight"].mul_(2))
    np.testing.assert_allclose(logits(tiny_copy), 2 * before, rtol=1e-5)
    assert len(entries()) == 2


def test_a_host_with_the_memo_of_an_older_release_agrees_on_a_digest(tiny, entries, monkeypatch):
    file = tiny / "model.safetensors"
    monkeypatch.setattr(digest, "_SETTLED_AFTER_SECONDS", 0)
    elsewhere = digest.digest_files([file])
    shutil.rmtree(home() / "digests")
    digest.remembered([file], "sha256", hashlib.sha256(file.read_bytes()).hexdigest)
    assert digest.digest_files([file]) == elsewhere


@pytest.fixture
def segmented(tmp_path, entries, monkeypatch):
    """A file of 5.5 segments, its digest, and the starts of the segments that are hashed later."""
    monkeypatch.setattr(digest, "_SEGMENT_BYTES", 1 << 18)
    monkeypatch.setattr(digest, "_head_starts", [])
    monkeypatch.setattr(digest.host, "thread_budget", lambda: ThreadBudget(2, ""))
    file, starts, real = tmp_path / "model.gguf", [], digest._digest_segment
    file.write_bytes(np.random.default_rng(0).bytes(11 << 17))
    monkeypatch.setattr(digest, "_SETTLED_AFTER_SECONDS", math.inf)
    expected = digest.digest_files([file])

    def hash_segment(path, start, *block):
        starts.append(start >> 18)
        if len(starts) == 4:
            digest.pause_digests()
        return real(path, start, *block)

    monkeypatch.setattr(digest, "_digest_segment", hash_segment)
    monkeypatch.setattr(digest, "_SETTLED_AFTER_SECONDS", -1)
    return file, expected, starts


def start_digest(file):
    digest.start_digest(file)
    for thread in digest._head_starts:
        thread.join()


def test_a_digest_that_was_begun_early_is_finished_and_then_remembered(segmented):
    file, expected, starts = segmented
    start_digest(file)
    assert starts == [0, 1, 2, 3]
    assert digest.digest_files([file]) == expected
    start_digest(file)
    assert sorted(starts) == list(range(6))


def test_an_early_digest_of_a_file_that_then_changes_is_dropped(segmented):
    file, before, starts = segmented
    start_digest(file)
    with file.open("r+b") as opened:
        opened.write(b"other")
    os.utime(file, (0, 0))
    assert digest.digest_files([file]) != before
    assert sorted(starts[4:]) == list(range(6))


def test_no_digest_is_begun_early_of_a_file_that_could_change_unseen(segmented, monkeypatch):
    file, _, starts = segmented
    monkeypatch.setattr(digest, "_SETTLED_AFTER_SECONDS", math.inf)
    for path in (file, file.with_name("absent.gguf")):
        start_digest(path)
    assert starts == []


def test_each_quantization_and_version_has_its_own_entry(tiny, entries, monkeypatch):
    for quantization in (None, "q8", "q4"):
        logits(tiny, quantization)
    monkeypatch.setattr(packed_cache, "VERSION", packed_cache.VERSION + 1)
    logits(tiny)
    assert len(entries()) == 4


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-1000], lambda data: b"", lambda data: data[:999] + b"junk" + data[1003:]],
)
def test_a_damaged_entry_is_rebuilt(tiny, entries, caplog, damage):
    cold = logits(tiny)
    (entry,) = entries()
    sound = entry.read_bytes()
    entry.write_bytes(damage(sound))
    np.testing.assert_array_equal(logits(tiny), cold)
    assert "is damaged" in caplog.text
    assert entry.read_bytes() == sound


def test_a_home_that_cannot_be_written_costs_only_a_warning(tiny, tmp_path, monkeypatch, caplog):
    expected = logits(tiny)
    (tmp_path / "file").touch()
    monkeypatch.setenv("TOKENMILL_HOME", str(tmp_path / "file"))
    np.testing.assert_array_equal(logits(tiny), expected)
    assert "TOKENMILL_HOME" in caplog.text


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    def interrupted():
        with write_atomically(tmp_path / "entry") as file:
            file.write(b"new")
            raise KeyboardInterrupt

    (tmp_path / "entry").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize(("name", "bits"), [("q4", 4.5), ("q5", 5.5), ("q8", 8.5)])
def test_bits_a_weight(name, bits):
    assert packed_size(RECIPES[name].layers, 49152, 960) * 8 / (49152 * 960) == bits


@pytest.mark.parametrize("in_place", [False, True])
def test_weights_that_change_after_hashing_are_not_cached(
    tiny, tiny_copy, tmp_path, entries, monkeypatch, in_place
):
    other = shutil.copytree(tiny, tmp_path / "other")
    content = (other / "model.safetensors").read_bytes()
    (other / "model.safetensors").write_bytes(content[:-400] + bytes(400))
    path, read = tiny_copy / "model.safetensors", packed_cache.open_mapped

    def swap_then_read(*arguments):
        (shutil.copyfile if in_place else shutil.move)(other / path.name, path)
        return read(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(packed_cache, "open_mapped", swap_then_read)
        with pytest.raises(ModelLoadError, match="model.safetensors changed while"):
            logits(tiny_copy)
    shutil.copyfile(tiny / path.name, path)
    restored = logits(tiny_copy)
    (entry,) = entries()
    entry.unlink()
    np.testing.assert_array_equal(restored, logits(tiny))
