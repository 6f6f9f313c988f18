"""`tokenmill.system` means the same on every system. These tests need only the base package."""

import contextlib
import mmap
import os
import socket
import subprocess
import sys
import time

import pytest

from tokenmill.batch.results import ResultsFile
from tokenmill.batch.rows import BatchFileError
from tokenmill.contracts.errors import ConfigError
from tokenmill.loaders.files import stamp_of
from tokenmill.system import files, host, processes, server_sockets, sockets, storage

ECHO = """
from tokenmill.system.processes import link_to_parent
parent = link_to_parent()
parent.send(parent.recv() * 2)
"""


@contextlib.contextmanager
def opened(path):
    descriptor = files.open_movable(path, os.O_RDWR | os.O_CREAT)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def test_a_lock_stops_other_locks_and_no_reader(tmp_path):
    path = tmp_path / "模型"
    path.write_bytes(b"text")
    with opened(path) as first, opened(path) as second:
        files.lock(first)
        with pytest.raises(BlockingIOError):
            files.lock(second, is_shared=True)
        assert path.read_bytes() == b"text"
        assert storage.locked_bytes(path) == 4
    assert storage.locked_bytes(path) == 0


def test_a_shared_lock_lasts_as_long_as_the_mapping(tmp_path):
    path = tmp_path / "weights"
    path.write_bytes(b"text")
    with opened(path) as first, opened(path) as second:
        files.lock(first, is_shared=True)
        files.lock(second, is_shared=True)
        mapping = mmap.mmap(first, 0, access=mmap.ACCESS_READ)
    with mapping:
        assert storage.locked_bytes(path) == 4
    assert storage.locked_bytes(path) == 0


def test_a_folder_has_one_lock(tmp_path):
    first, second = (files.open_folder_to_lock(tmp_path) for _ in range(2))
    files.lock(first)
    with pytest.raises(BlockingIOError):
        files.lock(second)
    os.close(first)
    files.lock(second)
    os.close(second)


def test_a_file_is_replaced_whole_and_only_an_abandoned_one_is_removed(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    (tmp_path / f"tokenmill-{storage.host_tag()}-{'0' * 16}.partial").touch()
    with storage.write_atomically(path) as file:
        file.write(b"new\n\x1a")
        storage.remove_abandoned(tmp_path)
        assert files.read_replaceable(path) == b"old"
    assert files.read_replaceable(path) == b"new\n\x1a"
    assert list(tmp_path.iterdir()) == [path]


def test_results_are_rewritten_under_their_lock(tmp_path):
    path = tmp_path / "results.jsonl"
    with contextlib.closing(ResultsFile(path)) as results:
        results.append(b"one\ntwo\n")
        results.keep_only([(4, 4), (0, 4)])
        results.append(b"three\n")
        with pytest.raises(BatchFileError, match="another process"):
            ResultsFile(path)
    assert path.read_bytes() == b"two\none\nthree\n"


def test_a_stamp_is_the_same_by_name_and_by_descriptor(tmp_path):
    path = tmp_path / "file"
    path.touch()
    time.sleep(0.02)
    path.write_bytes(b"text")
    with path.open("rb") as file:
        assert stamp_of(file.fileno()) == stamp_of(path)
    assert abs(files.status_of(path).st_ctime - time.time()) < 600


def test_a_private_folder_takes_its_owners_files(tmp_path):
    folder = tmp_path / "private"
    for _ in range(2):
        files.make_private_folder(folder)
    (folder / "page").write_bytes(b"text")
    (folder / "page").chmod(0o400)
    files.remove_tree(folder)
    assert not folder.exists()


@pytest.mark.parametrize("name", ["C:x", "..\\x", "a/b:stream", "nul", "a/Com1.txt", "x.", "x "])
def test_names_that_windows_reads_otherwise(name, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        assert not files.stays_inside(name)
        assert files.stays_inside("./console/model-00001.null.gguf")
        assert files.path_of_url("file:///C:/my%20models") == "C:/my models"


def test_the_host_has_cores_and_memory():
    assert 1 <= host.thread_budget().count <= os.cpu_count()
    assert host.available_memory() > 0


def test_a_mac_does_without_its_efficiency_cores(monkeypatch):
    values = {"hw.nperflevels": b"\2\0\0\0"}
    for level, (name, cores) in enumerate([(b"Performance\0", 4), (b"Efficiency\0", 6)]):
        values[f"hw.perflevel{level}.name"] = name
        values[f"hw.perflevel{level}.physicalcpu"] = cores.to_bytes(4, "little")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        patch.setattr(host, "_sysctl", values.get)
        patch.setattr(host.psutil, "cpu_count", lambda logical: 10)
        assert host.thread_budget().count == 4


def test_a_port_that_is_listened_on_is_refused():
    from tokenmill.server.runner import bind

    with bind("127.0.0.1", 0) as first:
        first.listen()
        with pytest.raises(ConfigError, match="Cannot listen"):
            bind(*first.getsockname())


def test_waiting_for_a_socket():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        theirs = socket.create_connection(listener.getsockname())
        ours, _ = listener.accept()
    with ours, theirs:
        ours.setblocking(False)
        sockets.notice_silent_peer(ours)
        assert sockets.wait_until_ready(ours, to_send=True, seconds=10)
        assert not sockets.wait_until_ready(ours, to_send=False, seconds=0.01)
        assert sockets.is_connected(ours)
        sockets.reset_on_close(theirs)
        theirs.close()
        assert sockets.wait_until_ready(ours, to_send=False, seconds=10)
        assert not sockets.is_connected(ours)


def test_a_secret_is_sent_only_while_its_server_holds_the_port(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENMILL_HOME", str(tmp_path))
    monkeypatch.setattr(server_sockets, "_uses_loopback", lambda: True)
    with server_sockets.published_socket() as server:
        (path,) = server_sockets.socket_paths()
        client = server_sockets.connect(path, 10)
        with client.socket:
            assert client.socket.getpeername() == server.socket.getsockname()
        assert client.secret == server.secret
        address, content = server.socket.getsockname(), path.read_bytes()
    path.write_bytes(content)  # As a killed server leaves it.
    with socket.create_server(address), pytest.raises(ConnectionRefusedError):
        server_sockets.connect(path, 10)
    with server_sockets.published_socket():
        assert not path.exists()


def test_a_linked_child_answers(tmp_path, monkeypatch):
    (tmp_path / "echo.py").write_text(ECHO)
    monkeypatch.syspath_prepend(tmp_path)
    process, link = processes.start_linked("echo")
    with process, link:
        link.send(b"ab" * 100_000)
        assert link.poll(60)
        assert link.recv() == b"ab" * 200_000


def test_redirected_output_has_no_carriage_returns():
    program = "from tokenmill.system.terminal import *; prepare_output(); print('\\u6a21')"
    environment = os.environ | {"LC_ALL": "C.UTF-8"}
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, env=environment)
    assert result.stdout == "模\n".encode()
