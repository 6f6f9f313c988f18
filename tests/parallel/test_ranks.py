"""Engines whose ranks are real processes."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import transformers

from tests.api.test_lora import make_adapter
from tests.invariance.test_speculation import TIGHT, replies, varied_requests
from tests.support.checkpoints import quiet_engine
from tests.support.faults import wait_until
from tests.support.heads import KINDS
from tests.support.images import about, noise
from tests.support.namespaces import HEAD_ADDRESS, ip, isolated, other_host
from tests.support.servers import running_server
from tokenmill import ConfigError, Engine, EngineConfig, EngineDeadError, ModelLoadError
from tokenmill.loading import rank_main
from tokenmill.parallel import link
from tokenmill.parallel.messages import Message, receive_message, send_message
from tokenmill.system import sockets

TWO = {"tensor_parallel_shards": 2}
GREEDY = {"prompt": "The capital of France is", "temperature": 0, "max_tokens": 4}
LEADER, TOKEN = f"{HEAD_ADDRESS}:7000", "a secret of some length"


def ranks_of(pid=None):
    children = psutil.Process(pid).children()
    commands = {child: child.as_dict(["cmdline"])["cmdline"] or [] for child in children}
    return [child for child, command in commands.items() if "rank_main" in " ".join(command)]


def text_of(engine):
    return engine.completions.create(**GREEDY).choices[0].text


@pytest.fixture(scope="module")
def smol_text(smol_folder):
    with quiet_engine(smol_folder, device="cpu") as engine:
        text = text_of(engine)
    assert text.startswith(" Paris")
    return text


@pytest.mark.parametrize(
    ("device", "config"),
    [
        ("cpu", TWO),
        pytest.param("torch-cpu", {}, marks=pytest.mark.slow),
        pytest.param("torch-cpu", TWO, id="gloo", marks=pytest.mark.slow),
        pytest.param("vulkan", {}, marks=pytest.mark.slow),
    ],
)
def test_a_real_model_gives_the_cpus_text(smol_folder, smol_text, device, config):
    with quiet_engine(smol_folder, device=device, **config) as engine:
        assert text_of(engine) == smol_text
    assert not ranks_of()


@pytest.fixture(scope="module")
def plain(tiny):
    with quiet_engine(tiny, speculative_mode="disable", **TWO) as engine:
        return replies(engine, varied_requests(8), 1)


@pytest.mark.parametrize(
    ("kind", "is_sharded"),
    [
        ("small", False),
        ("eagle", True),
        pytest.param("small", True, marks=pytest.mark.slow),
        pytest.param("eagle", False, marks=pytest.mark.slow),
    ],
)
def test_load_drafts_and_tiers_change_no_reply(tiny, plain, tmp_path, kind, is_sharded):
    draft = tiny
    if kind != "small":
        target = transformers.AutoModelForCausalLM.from_pretrained(tiny)
        draft = KINDS[kind](target).save(tmp_path / "head")
    options = {
        "additional_models": [draft],
        "spec_draft_length": 3,
        "spec_tree_width": 2,
        "shard_draft_model": is_sharded,
    }
    with quiet_engine(tiny, kv_cache_host_size="8MB", **options, **TWO, **TIGHT) as engine:
        assert replies(engine, varied_requests(8)) == plain
        assert engine.metrics()["draft_tokens_sum"] > 0
        engine.reset()
        assert replies(engine, varied_requests(8)) == plain
        assert engine.metrics()["restored_pages_sum"] > 0


def test_adapters_and_images_reach_every_rank(family_folder, tmp_path):
    folder, scores = family_folder("llava"), []
    make_adapter(folder, tmp_path, "llava", target_modules=r".*language_model.*\.(v|down)_proj")
    options = {"temperature": 0, "max_tokens": 4, "logprobs": True}
    for ranks in ({}, TWO):
        config = EngineConfig(verbose=False, **ranks)
        with Engine(folder, engine_config=config, lora={"tuned": tmp_path}) as engine:
            for model in (None, "tuned"):
                messages = about(noise(0), "this")
                reply = engine.chat.completions.create(messages=messages, model=model, **options)
                scores.append([entry.logprob for entry in reply.choices[0].logprobs.content])
    np.testing.assert_allclose(scores[2:], scores[:2], atol=0.01)
    assert scores[1] != pytest.approx(scores[0], abs=0.01)


def test_an_encoder_decoder_is_refused(family_folder):
    with pytest.raises(ConfigError, match="does not support encoder-decoder models"):
        quiet_engine(family_folder("t5"), **TWO)


@pytest.mark.parametrize("is_busy", [False, True])
def test_a_dead_rank_fails_the_engine_and_takes_the_others_along(tiny, is_busy):
    def is_dead():
        try:
            engine.check()
        except EngineDeadError as error:
            return "is lost" in str(error)

    with quiet_engine(tiny, tensor_parallel_shards=3) as engine:
        stream = is_busy and engine.completions.create(
            prompt="a", n=32, ignore_eos=True, stream=True
        )
        ranks_of()[0].kill()
        wait_until(is_dead, 10)
        if stream:
            with pytest.raises(EngineDeadError):
                list(stream)
        wait_until(lambda: not ranks_of(), 10)


def test_a_killed_server_leaves_no_orphan(tiny):
    with running_server(tiny, "--tensor-parallel", 2) as server:
        (rank,) = ranks_of(server.process.pid)
        server.process.send_signal(signal.SIGKILL)
        wait_until(lambda: not rank.is_running() or rank.status() == psutil.STATUS_ZOMBIE, 10)


def join(there, token=TOKEN, *flags):
    command = [*there, sys.executable, "-m", "tokenmill", "rank", LEADER, *map(str, flags)]
    variables = os.environ | {"TOKENMILL_RANK_TOKEN": token}
    return subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, text=True)


@pytest.mark.slow
def test_ranks_on_two_hosts_and_a_cut_wire(smol_folder, smol_text, monkeypatch):
    monkeypatch.setenv("TOKENMILL_RANK_TOKEN", TOKEN)
    with isolated(), other_host() as there, ThreadPoolExecutor() as pool:
        loading = pool.submit(
            quiet_engine, smol_folder, threads=1, tensor_parallel_address=LEADER, **TWO
        )
        assert "has another TOKENMILL_RANK_TOKEN" in join(there, TOKEN[::-1]).communicate()[1]
        with join(there) as rank, loading.result() as engine:
            assert text_of(engine) == smol_text
            stream = engine.completions.create(prompt="a", ignore_eos=True, stream=True)
            next(stream)
            ip("link set far down", there)
            with pytest.raises(EngineDeadError, match="Rank 1 is lost"):
                pool.submit(list, stream).result(20)
            rank.wait(20)


def test_a_rank_with_another_model_is_refused(tiny, checkpoint_of, monkeypatch):
    monkeypatch.setenv("TOKENMILL_RANK_TOKEN", TOKEN)
    with isolated(), join([], TOKEN, "--model", checkpoint_of("qwen2")) as rank:
        assert f"Waiting for the leader at {LEADER}" in rank.stderr.readline()
        with pytest.raises(ModelLoadError, match="differs from the leader in its model"):
            quiet_engine(tiny, tensor_parallel_address=LEADER, **TWO)
        assert "Joined the leader" in rank.stderr.readline()


@contextlib.contextmanager
def linked():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        writer = link.Link(socket.create_connection(listener.getsockname()), "The reader")
        reader = link.Link(listener.accept()[0], "The writer")
    with contextlib.closing(writer), contextlib.closing(reader):
        yield writer, reader


def test_a_busy_reader_is_not_taken_for_lost(monkeypatch):
    monkeypatch.setitem(sockets._SILENCE_OPTIONS, "TCP_USER_TIMEOUT", 300)
    array = np.arange(4_000_000, dtype=np.float32)
    with linked() as (writer, reader), ThreadPoolExecutor() as pool:
        sending = pool.submit(send_message, writer, Message({}, {"array": array}))
        time.sleep(1.5)
        assert not sending.done()
        np.testing.assert_array_equal(receive_message(reader).arrays["array"], array)


def test_a_rank_that_has_reported_a_failure_does_not_look_alive():
    with linked() as (writer, reader):
        writer.send_failure("no memory")
        assert reader.is_open
        writer.close()
        wait_until(lambda: not reader.is_open, 5)
        with pytest.raises(EngineDeadError, match="no memory"):
            reader.receive()


def test_ranks_import_nothing_from_the_working_folder(tiny, tmp_path, monkeypatch):
    (tmp_path / "secrets.py").write_text("raise SystemExit")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(filter(None, sys.path)))
    with quiet_engine(tiny, **TWO) as engine:
        assert engine.completions.create(**GREEDY).usage.completion_tokens


def test_a_started_rank_does_not_wait_for_a_leader_that_is_gone():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    with pytest.raises(ConfigError, match="No leader has answered"):
        rank_main.join(address, TOKEN)


def test_a_rank_names_the_address_of_a_leader_whose_host_is_unknown(monkeypatch):
    def unknown(*args, **kwargs):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "create_connection", unknown)
    with pytest.raises(ConfigError, match="reached at localhost:9: Name or service not known"):
        rank_main.join("localhost:9", TOKEN)
