"""Weights that run from their file: shared, paged, and safe from what happens to that file."""

import ctypes
import errno
import mmap
import os
import re
import shutil
import subprocess
import sys
import threading
from dataclasses import replace
from mmap import PAGESIZE
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.backends.test_cpu_experts import BEST, CAPACITY, batch_of, mixture, normal
from tests.support.executors import load_executor, logits_in_chunks
from tests.support.random_weights import RandomWeights
from tokenmill import ConfigError, Engine, EngineConfig, ModelLoadError
from tokenmill.backends.cpu import packed_cache, parallel_packing
from tokenmill.backends.cpu.executor import CpuExecutor
from tokenmill.backends.cpu.footprint import footprint
from tokenmill.backends.cpu.huge_pages import should_copy
from tokenmill.backends.cpu.weights import PackedWeights
from tokenmill.loading.load import prepare_model
from tokenmill.loading.options import LoadOptions
from tokenmill.native import _native
from tokenmill.system import host, huge_pages, storage

EXPERTS = 16
PLAN = mixture(256, 64, EXPERTS, 2)
SOURCE = RandomWeights(PLAN, digest="values")
EXPERT_BYTES = 3 * 64 * 256 * 4
BATCH = batch_of(x=normal(256)[:40], logits=normal(EXPERTS)[:40])


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENMILL_HOME", str(tmp_path / "home"))


def executor_of(weights):
    return CpuExecutor(_native.Device(BEST, 2), PLAN, weights, CAPACITY)


def choosing(*experts):
    logits = np.zeros((1, EXPERTS), np.float32)
    logits[0, experts] = 1
    return batch_of(x=normal(256)[:1], logits=logits)


def mappings_of(path):
    return [one for one in psutil.Process().memory_maps(grouped=False) if one.path == str(path)]


@pytest.fixture(scope="module")
def expected():
    return executor_of(PackedWeights(PLAN, RandomWeights(PLAN))).forward(BATCH).copy()


def test_two_engines_share_their_weights_and_the_second_counts_on_that(expected):
    def shared():
        return footprint(PLAN, SOURCE, CAPACITY, 1).shared

    both = [PackedWeights(PLAN, SOURCE), PackedWeights(PLAN, SOURCE)]
    np.testing.assert_array_equal(executor_of(both[1]).forward(BATCH), expected)
    shares = [one.pss / one.rss for one in mappings_of(both[0].entry)]
    assert shares == pytest.approx([0.5, 0.5], abs=0.02)
    assert shared() == EXPERTS * EXPERT_BYTES
    del both
    assert shared() == 0


def truncate(path):
    os.truncate(path, 4096)


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(1000)
        file.write(b"junk")


@pytest.mark.parametrize("resident", [None, 4 * EXPERT_BYTES])
@pytest.mark.parametrize("damage", [truncate, overwrite])
def test_a_file_that_changes_in_use_gives_an_error_and_is_rebuilt(expected, damage, resident):
    weights = PackedWeights(PLAN, SOURCE, resident_experts=resident)
    executor = executor_of(weights)
    executor.forward(BATCH)
    damage(weights.entry)
    with pytest.raises(RuntimeError, match="was changed.*Load the model again"):
        executor.forward(BATCH)
    np.testing.assert_array_equal(executor_of(PackedWeights(PLAN, SOURCE)).forward(BATCH), expected)


def test_an_entry_may_be_loaded_again_replaced_and_pruned_in_use(expected, tmp_path):
    weights = PackedWeights(PLAN, SOURCE)
    executor = executor_of(weights)
    PackedWeights(PLAN, SOURCE)
    (tmp_path / "other").write_bytes(b"junk")
    os.replace(tmp_path / "other", weights.entry)
    packed_cache.remove(weights.entry)
    np.testing.assert_array_equal(executor.forward(BATCH), expected)


def test_two_loads_at_once_pack_once(monkeypatch):
    write, writes, second = packed_cache.write, [], threading.Thread()

    def write_slowly(*arguments):
        nonlocal second
        writes.append(arguments[0])
        if len(writes) == 1:
            second = threading.Thread(target=PackedWeights, args=(PLAN, SOURCE))
            second.start()
            second.join(0.2)
        write(*arguments)

    monkeypatch.setattr(packed_cache, "write", write_slowly)
    PackedWeights(PLAN, SOURCE)
    second.join()
    assert len(writes) == 1


def test_a_stalled_packer_is_not_awaited_for_ever(monkeypatch):
    entry = PackedWeights(PLAN, SOURCE).entry
    monkeypatch.setattr(storage, "_STALLED_AFTER_SECONDS", 0.1)
    with packed_cache.using(entry, "stalled"):
        assert PackedWeights(PLAN, SOURCE).entry == entry


def test_a_disk_that_fills_up_costs_only_the_sharing_or_the_paging(expected, monkeypatch, caplog):
    def fill_up(pieces):
        yield next(pieces)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(packed_cache, "_in_huge_pages", fill_up)
    np.testing.assert_array_equal(executor_of(PackedWeights(PLAN, SOURCE)).forward(BATCH), expected)
    assert "No space left" in caplog.text
    with pytest.raises(ModelLoadError, match="larger than the memory.*No space left"):
        PackedWeights(PLAN, SOURCE, resident_experts=EXPERT_BYTES)
    assert not any(packed_cache.folder().iterdir())


def test_paged_experts_give_the_same_bits_and_stay_within_their_memory(expected):
    weights = PackedWeights(PLAN, SOURCE, resident_experts=4 * EXPERT_BYTES)
    executor = executor_of(weights)
    np.testing.assert_array_equal(executor.forward(BATCH), expected)
    for expert in range(EXPERTS - 1):
        executor.forward(choosing(expert, expert + 1))
    assert 3 * EXPERT_BYTES < weights.pager.resident_bytes <= 4 * EXPERT_BYTES
    (mapping,) = mappings_of(weights.entry)
    assert mapping.rss < 8 * EXPERT_BYTES  # The kernel maps some pages around each.


@pytest.mark.parametrize("is_memory_free", [False, True])
def test_evicted_experts_stay_cached_only_in_free_memory(monkeypatch, is_memory_free):
    monkeypatch.setattr(host, "available_memory", lambda: is_memory_free << 30)
    weights = PackedWeights(PLAN, SOURCE, resident_experts=4 * EXPERT_BYTES)
    executor = executor_of(weights)
    for expert in range(0, EXPERTS, 2):
        executor.forward(choosing(expert, expert + 1))
    start, size = weights.blocks[0].ctypes.data // PAGESIZE * PAGESIZE, len(weights.blocks[0])
    pages = ctypes.create_string_buffer(size // PAGESIZE)
    assert ctypes.CDLL(None).mincore(ctypes.c_void_p(start), ctypes.c_size_t(size), pages) == 0
    cached = sum(flags & 1 for flags in pages.raw) * PAGESIZE / EXPERT_BYTES
    assert cached >= EXPERTS if is_memory_free else cached < 8


def test_a_much_used_expert_outlasts_those_that_were_used_later():
    weights = PackedWeights(PLAN, SOURCE, resident_experts=4 * EXPERT_BYTES)
    executor = executor_of(weights)
    for pair in [(0, 1)] * 5 + [(2, 3), (4, 5), (6, 7), (0, 1)]:
        executor.forward(choosing(*pair))
    assert weights.pager.fetched_bytes == 8 * EXPERT_BYTES


def test_a_damaged_expert_is_found_at_its_first_use(expected):
    overwrite(PackedWeights(PLAN, SOURCE).entry)
    executor = executor_of(PackedWeights(PLAN, SOURCE, resident_experts=4 * EXPERT_BYTES))
    executor.forward(choosing(1, 2))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="is damaged"):
            executor.forward(choosing(0, 1))
    again = PackedWeights(PLAN, SOURCE, resident_experts=4 * EXPERT_BYTES)
    np.testing.assert_array_equal(executor_of(again).forward(BATCH), expected)


def test_an_engine_pages_a_mixture_that_does_not_fit(checkpoint_of, monkeypatch, caplog):
    folder = str(checkpoint_of("qwen3_moe"))
    config = EngineConfig(verbose=False, max_total_sequence_length=64, gpu_memory_utilization=1.0)

    def reply():
        with Engine(folder, threads=1, engine_config=config) as engine:
            done = engine.completions.create(prompt=[5, 6], max_tokens=8, temperature=0, logprobs=1)
            return done.choices[0].logprobs.token_logprobs

    whole = reply()
    assert "paged" not in caplog.text
    sizing = prepare_model(LoadOptions(config=replace(config, model=folder), threads=1)).sizing
    limit = sizing.total_bytes - sizing.footprint.experts // 4
    monkeypatch.setattr(host, "available_memory", lambda: limit)
    monkeypatch.setattr(packed_cache, "is_mapped", lambda *_: False)
    pagers, pager = [], packed_cache.MappedEntry.pager
    monkeypatch.setattr(
        packed_cache.MappedEntry, "pager", lambda *own: pagers.append(pager(*own)) or pagers[0]
    )
    assert reply() == whole
    assert "its experts are paged" in caplog.text
    assert 0 < pagers[0].resident_bytes <= 0.76 * sizing.footprint.experts


@pytest.mark.parametrize(("quantization", "entries"), [(None, 0), ("q4", 1)])
def test_a_copy_keeps_an_entry_only_if_packing_is_costly(tiny, monkeypatch, quantization, entries):
    def logits():
        return logits_in_chunks(load_executor(tiny, quantization=quantization), [5, 6, 7])

    mapped = logits()
    shutil.rmtree(packed_cache.folder())
    monkeypatch.setenv("TOKENMILL_WEIGHTS", "copy")
    for _ in range(2):
        np.testing.assert_array_equal(logits(), mapped)
    assert len(packed_cache.list_entries()) == entries


@pytest.mark.parametrize(
    ("files_are_huge", "free", "nodes", "copies"),
    [(True, 10, [], False), (False, 10, [], True), (False, 2, [], False), (True, 10, [0, 1], True)],
)
def test_weights_are_copied_where_that_pays_and_the_memory_is_there(
    monkeypatch, tmp_path, files_are_huge, free, nodes, copies
):
    monkeypatch.setattr(huge_pages, "exist_in_memory", lambda: True)
    monkeypatch.setattr(huge_pages, "exist_in_files", lambda _: files_are_huge)
    monkeypatch.setattr(host, "available_memory", lambda: free << 30)
    assert should_copy(1 << 30, nodes, tmp_path) == copies


def test_the_probe_foretells_whether_an_entry_gets_huge_pages():
    """It runs in a new process, as at a start, where memory is still untouched."""
    weights = PackedWeights(PLAN, SOURCE)
    own = Path("/proc/self/smaps").read_text().partition(str(weights.entry))[2]
    is_huge = any(map(int, re.findall(r"PmdMapped: +(\d+)", own)[:2]))
    probe = "from tokenmill.backends.cpu import packed_cache as p; "
    probe += "from tokenmill.system import huge_pages as h; "
    probe += "print(h.exist_in_files(p.folder()))"
    assert subprocess.check_output([sys.executable, "-c", probe], text=True) == f"{is_huge}\n"


def test_the_probe_is_not_upset_by_the_names_of_mapped_files(tmp_path):
    expected = huge_pages.exist_in_files(tmp_path)
    path = tmp_path / os.fsdecode(b"caf\xe9")
    path.write_bytes(b".")
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0):
        assert huge_pages.exist_in_files(tmp_path) == expected


def test_an_unknown_way_to_hold_weights_is_refused(monkeypatch):
    monkeypatch.setenv("TOKENMILL_WEIGHTS", "mmap")
    with pytest.raises(ConfigError, match="auto, map or copy"):
        PackedWeights(PLAN, SOURCE)


@pytest.mark.parametrize("quantization", [None, "q4"])
def test_any_threads_and_slabs_pack_the_same_file(tiny, monkeypatch, quantization):
    def packed(threads):
        load_executor(tiny, quantization=quantization, threads=threads)
        (entry,) = packed_cache.list_entries()
        content = entry.path.read_bytes()
        packed_cache.remove(entry.path)
        return content

    whole = packed(1)
    monkeypatch.setattr(parallel_packing, "_STORED_SLAB_BYTES", 1)
    monkeypatch.setattr(parallel_packing, "_DECODED_SLAB_VALUES", 1)
    assert packed(3) == whole


@pytest.mark.parametrize("is_complete", [True, False])
def test_pages_that_a_second_thread_allocates_change_no_byte(tmp_path, monkeypatch, is_complete):
    monkeypatch.setattr(huge_pages, "SMALLEST_GAINING", 0)
    monkeypatch.setattr(huge_pages, "exist_in_files", lambda folder: True)
    monkeypatch.setattr(host, "thread_budget", lambda: host.ThreadBudget(2, ""))
    data = np.random.default_rng(0).integers(1, 256, (9 << 20) + 64, np.uint8)
    path, ends, threads = tmp_path / "own" / "entry.bin", [len(data)], set(threading.enumerate())

    def pieces():
        (partial,) = path.parent.iterdir()
        assert partial.stat().st_size > len(data), "the file has its whole size from the start"
        yield data[:100]
        if not is_complete:
            raise KeyboardInterrupt
        yield data[100:]

    if is_complete:
        packed_cache.write(path, pieces(), ends)
        back = np.zeros_like(data)
        assert packed_cache.read(path, back, ends)
        np.testing.assert_array_equal(back, data)
    else:
        with pytest.raises(KeyboardInterrupt):
            packed_cache.write(path, pieces(), ends)
        assert not list(path.parent.iterdir())
    assert set(threading.enumerate()) <= threads
