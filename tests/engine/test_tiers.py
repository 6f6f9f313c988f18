"""Pages from host memory, disk and Redis give what a cold run gives."""

import contextlib
import errno
import shutil
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest
import redis

from tests.api.test_lora import make_adapter
from tests.invariance.test_replies import random_requests
from tests.support.checkpoints import VOCABULARY, edit_json, edit_tensors, quiet_engine
from tests.support.faults import wait_until
from tests.support.peers import redis_server
from tests.support.servers import running_server
from tokenmill import ConfigError, Engine, EngineConfig
from tokenmill.engine.tiers import disk_store, tier
from tokenmill.engine.tiers.disk_store import DiskStore
from tokenmill.native import _native


def prompt(seed, length=100):
    return Random(seed).choices(range(3, VOCABULARY), k=length)


def complete(engine, tokens=None, **options):
    """The choices, and how many tokens were cached."""
    reply = engine.completions.create(
        prompt=tokens or prompt(0), max_tokens=4, temperature=0, logprobs=2, **options
    )
    return reply.choices, reply.usage.prompt_tokens_details.cached_tokens


def once(model, tokens=None, **config):
    with quiet_engine(model, **config) as engine:
        return complete(engine, tokens)


def entries(folder):
    return sorted(folder.rglob("*.page"))


@pytest.fixture
def cold(tiny):
    return once(tiny)[0]


@pytest.fixture
def store(tmp_path):
    """A real server, with its URL."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--bind", "127.0.0.1", "--port", str(port), "--save", "", "--requirepass", "hush"]
    with subprocess.Popen(
        [redis_server(), *options], cwd=tmp_path, stdout=subprocess.DEVNULL
    ) as process:
        process.url = f"redis://:hush@127.0.0.1:{port}"

        def answers():
            with contextlib.suppress(redis.ConnectionError):
                return redis.Redis.from_url(process.url).ping()

        try:
            wait_until(answers)
            yield process
        finally:
            process.kill()


# The kind of state and the kind of store know nothing of each other.
@pytest.mark.parametrize(
    ("family", "kind"),
    [
        *[("llama", kind) for kind in ("host", "disk", "redis")],
        *[(family, "disk") for family in ("mistral", "gemma3", "rwkv6", "qwen3_next", "t5")],
    ],
)
def test_random_traffic_from_a_tier_equals_a_cold_run(
    family_folder, tmp_path, request, family, kind
):
    folder = family_folder(family)
    requests = [own | {"echo": False} for own in random_requests(Random(2), 14)]
    with quiet_engine(folder, prefix_cache_mode="disable") as engine:
        expected = [engine.completions.create(**own).choices for own in requests]
    config = {"max_total_sequence_length": 1024 if "rwkv" in family or "next" in family else 160}
    config |= {"kv_cache_host_size": "1GB"} if kind == "host" else {}
    config |= {"kv_cache_dir": tmp_path} if kind == "disk" else {}
    config |= {"kv_cache_url": request.getfixturevalue("store").url} if kind == "redis" else {}
    with (
        quiet_engine(folder, prefill_chunk_size=21, **config) as engine,
        ThreadPoolExecutor(6) as pool,
    ):
        for _ in range(2):
            engine.reset() if kind == "host" else engine.reload()
            replies = pool.map(lambda own: engine.completions.create(**own).choices, requests)
            assert list(replies) == expected
        assert engine.metrics()["restored_pages_sum"] > 0
        assert engine.metrics()["kv_cache_used_tokens"] == 0


@pytest.mark.parametrize(
    ("family", "cached"),
    [("llama", 96), ("mistral", 96), ("gemma3", 96), ("rwkv6", 99), ("qwen3_next", 99)],
)
def test_a_normal_stop_loses_nothing(family_folder, tmp_path, family, cached):
    first, second = (once(family_folder(family), kv_cache_dir=tmp_path) for _ in range(2))
    assert (first[1], second) == (0, (first[0], cached))


def test_the_reference_device_restores_its_pages_too(tiny, tmp_path):
    first, second = (once(tiny, device="reference", kv_cache_dir=tmp_path) for _ in range(2))
    assert (second[0][0].text, second[1]) == (first[0][0].text, 96)


def test_whatever_changes_a_page_changes_its_key(tiny_copy, tmp_path, monkeypatch):
    def cached(lora=None, quantization=None, request=None, **config):
        config = EngineConfig(verbose=False, kv_cache_dir=tmp_path / "kv", **config)
        with Engine(
            tiny_copy, engine_config=config, lora=lora, quantization=quantization
        ) as engine:
            return complete(engine, **request or {})[1]

    assert [cached(), cached(max_num_sequence=2, prefill_chunk_size=7)] == [0, 96]
    assert cached(quantization="q8") == 0
    assert cached(kv_cache_dtype="q8") == 0
    assert cached(sliding_window_size=64) == 0
    assert cached(request={"cache_salt": "pepper"}) == 0
    for seed, expected in ((0, 0), (1, 0), (0, 96)):
        make_adapter(tiny_copy, tmp_path / "lora", seed=seed)
        assert cached({"a": tmp_path / "lora"}, request={"model": "a"}) == expected
    edit_json(tiny_copy / "config.json", rms_norm_eps=0.01)
    assert cached() == 0
    edit_tensors(tiny_copy, lambda tensors: tensors["model.embed_tokens.weight"].mul_(2))
    assert [cached(), cached()] == [0, 96]
    monkeypatch.setenv("TOKENMILL_ISA", "portable")
    assert cached() == (96 if _native.supported_instruction_sets() == ["portable"] else 0)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data, other: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
        lambda data, other: data[: len(data) // 2],
        lambda data, other: b"",
        lambda data, other: other,
        lambda data, other: data[:8] + b"\x07" + data[9:],
    ],
    ids=["a bit", "cut short", "empty", "another page", "another version"],
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(tiny, tmp_path, cold, caplog, damage):
    once(tiny, kv_cache_dir=tmp_path)
    latest_first = sorted(entries(tmp_path), key=lambda path: -path.stat().st_mtime_ns)
    latest_first[3].write_bytes(damage(latest_first[3].read_bytes(), latest_first[0].read_bytes()))
    assert once(tiny, kv_cache_dir=tmp_path) == (cold, 48)
    assert "an entry is damaged" in caplog.text
    assert once(tiny, kv_cache_dir=tmp_path) == (cold, 96)


def test_a_full_disk_is_a_log_line(tiny, tmp_path, cold, caplog, monkeypatch):
    def refuse(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(disk_store, "write_atomically", refuse)
    assert once(tiny, kv_cache_dir=tmp_path) == (cold, 0)
    assert caplog.text.count("No space left") == 1


def test_a_disk_that_hangs_holds_up_nobody_else(tiny, tmp_path, cold, caplog, monkeypatch):
    freed = threading.Event()
    monkeypatch.setattr(DiskStore, "has", lambda self, keys: freed.wait(60) and [False] * len(keys))
    monkeypatch.setattr(tier, "SILENT_SECONDS", 1000)
    engine = quiet_engine(tiny, kv_cache_dir=tmp_path, max_num_sequence=1)
    with engine, ThreadPoolExecutor() as pool:
        held = pool.submit(complete, engine, n=2)
        wait_until(lambda: engine.metrics()["waiting_sequences"])
        complete(engine, [5, 6])
        assert not held.done()
        monkeypatch.setattr(tier, "SILENT_SECONDS", 0)
        assert held.result()[0][:1] == cold
        complete(engine, prompt(1))
        wait_until(lambda: [t.name for t in threading.enumerate()].count("tokenmill-fetch") == 1)
        freed.set()
    assert "does not answer" in caplog.text


def test_the_least_recently_used_entries_leave_a_full_folder(tiny, tmp_path):
    once(tiny, kv_cache_dir=tmp_path)
    size = entries(tmp_path)[0].stat().st_size

    def cached(seed):
        count = once(tiny, prompt(seed), kv_cache_dir=tmp_path, kv_cache_dir_size=16 * size)[1]
        assert len(entries(tmp_path)) <= 16
        return count

    assert [cached(seed) for seed in (1, 0, 2, 0, 2, 1)] == [0, 96, 0, 96, 96, 64]


def test_a_folder_keeps_the_start_of_a_longer_conversation(tiny, tmp_path):
    once(tiny, kv_cache_dir=tmp_path / "probe")
    size = 12 * entries(tmp_path)[0].stat().st_size
    options = {"kv_cache_dir": tmp_path / "kv", "kv_cache_dir_size": size}
    assert [once(tiny, prompt(0, 300), **options)[1] for _ in range(3)] == [0, 160, 160]


def test_pages_that_a_tier_has_lost_are_written_again(tiny, tmp_path):
    with quiet_engine(tiny, kv_cache_dir=tmp_path / "kv") as engine:
        complete(engine)
        wait_until(lambda: len(entries(tmp_path)) == 6)
        shutil.rmtree(tmp_path / "kv")
        complete(engine, prompt(0, 200))
    assert once(tiny, prompt(0, 200), kv_cache_dir=tmp_path / "kv")[1] == 192


def test_a_snapshot_that_is_read_counts_as_used(family_folder, tmp_path):
    once(family_folder("rwkv6"), kv_cache_dir=tmp_path)
    times = {path: path.stat().st_mtime_ns for path in entries(tmp_path)}
    once(family_folder("rwkv6"), [*prompt(0), 9], kv_cache_dir=tmp_path)
    assert sum(path.stat().st_mtime_ns > time for path, time in times.items()) == 1


def test_the_settings_for_images_are_part_of_the_key(family_folder, tmp_path):
    folder = shutil.copytree(family_folder("llava"), tmp_path / "model")
    assert [once(folder, kv_cache_dir=tmp_path / "kv")[1] for _ in range(2)] == [0, 96]
    edit_json(folder / "preprocessor_config.json", image_mean=[0.1, 0.2, 0.3])
    assert once(folder, kv_cache_dir=tmp_path / "kv")[1] == 0


def test_entries_are_private(tiny, tmp_path):
    once(tiny, kv_cache_dir=tmp_path)
    (own,) = tmp_path.iterdir()
    assert not any(path.stat().st_mode & 0o077 for path in [own, *entries(tmp_path)])
    own.rename(tmp_path / "elsewhere")
    own.symlink_to(tmp_path / "elsewhere")
    with pytest.raises(ConfigError, match="is a link"):
        once(tiny, kv_cache_dir=tmp_path)


def test_processes_share_a_folder_and_survive_a_kill(tiny, tmp_path, cold):
    def ask(server, seed):
        reply = server.client.completions.create(model=str(tiny), prompt=prompt(seed), max_tokens=1)
        return reply.usage.prompt_tokens_details.cached_tokens

    with running_server(tiny, "--kv-cache-dir", tmp_path, "--share", "prefix-cache") as server:
        ask(server, 0)
        wait_until(lambda: len(entries(tmp_path)) == 6)
        once(tiny, prompt(1), kv_cache_dir=tmp_path)
        assert ask(server, 1) == 96
        assert server.metric("tokenmill_restored_pages_total") == 6
        ask(server, 2)
    # What a kill in the middle of a write leaves.
    (entries(tmp_path)[0].parent / "half.partial").write_bytes(b"TMKV")
    assert once(tiny, kv_cache_dir=tmp_path) == (cold, 96)
    assert once(tiny, prompt(2), kv_cache_dir=tmp_path)[0] == once(tiny, prompt(2))[0]


def test_a_page_from_redis_reaches_the_disk(tiny, tmp_path, store, cold):
    once(tiny, kv_cache_url=store.url)
    assert once(tiny, kv_cache_url=store.url, kv_cache_dir=tmp_path / "kv") == (cold, 96)
    assert once(tiny, kv_cache_dir=tmp_path / "kv") == (cold, 96)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_store_is_a_miss(tiny, store, cold, caplog, fault):
    with quiet_engine(tiny, kv_cache_url=store.url) as engine:
        complete(engine, prompt(1))
        store.send_signal(fault)
        assert complete(engine) == (cold, 0)
    assert "redis://127.0.0.1" in caplog.text
    assert "hush" not in caplog.text


@pytest.mark.parametrize("family", ["llama", "mistral", "rwkv6", "qwen3_next"])
@pytest.mark.parametrize("has_tier", [False, True])
def test_concurrent_requests_compute_their_prefix_once(family_folder, tmp_path, family, has_tier):
    config = {"kv_cache_dir": tmp_path} if has_tier else {}
    with quiet_engine(family_folder(family), mode="server", **config) as engine:
        prompts = [prompt(0, 160) + [n + 3] * 5 for n in range(6)]
        engine.completions.create(prompt=prompts, max_tokens=1)
        assert engine.metrics()["prefill_tokens_sum"] == 160 + 6 * 5


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"kv_cache_dir_size": "1GB"}, "needs kv_cache_dir"),
        ({"kv_cache_host_size": "plenty"}, "should be a size"),
        ({"kv_cache_host_size": 0}, "should be a size"),
        ({"kv_cache_host_size": "4"}, "no room for a page"),
        ({"kv_cache_dir": ""}, "not empty"),
        ({"kv_cache_dir": "/dev/null/kv"}, "cannot be used"),
        ({"kv_cache_url": "localhost:6379"}, "must be like redis://"),
        ({"kv_cache_host_size": 9, "prefix_cache_mode": "disable"}, "needs the prefix cache"),
    ],
)
def test_bad_settings_are_refused(tiny, config, message):
    with pytest.raises(ConfigError, match=message):
        quiet_engine(tiny, **config)
