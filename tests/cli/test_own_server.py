"""`run`, `chat`, `ps`, `status` and `stop` with a server of the same user."""

import json
import os
import plistlib
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from tests.cli.test_help import HEAVY
from tests.support.commands import tokenmill
from tests.support.servers import bearer, running
from tokenmill import BadRequestError, ServerError
from tokenmill.catalog import library
from tokenmill.cli.chat_model import open_chat_model
from tokenmill.cli.chat_session import ChatSession
from tokenmill.cli.own_server import _events_of, own_servers
from tokenmill.contracts.errors import ClusterError
from tokenmill.server.settings import ServerSettings
from tokenmill.system.server_sockets import published_socket, socket_paths

EXAMPLES = Path(__file__).parents[2] / "examples"
GREEDY = ["--temperature", "0", "--max-tokens", "6"]
USED = "runs on the server"


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    """It has a key, which the commands are never given, and a home too long for an address."""
    home = tmp_path_factory.mktemp("home" * 30)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOKENMILL_HOME", str(home))
        patch.setenv("TOKENMILL_DATA_HOME", str(home))
        patch.delenv("TOKENMILL_NO_SERVER")
        library.create("helper", tiny, {"system": "Be brief."})
        entries = [
            {"name": "helper", "model": "helper"},
            {"name": "copy", "model": str(shutil.copytree(tiny, home / "copy"))},
            {"name": "terse", "model": str(tiny), "defaults": {"max_tokens": 1}},
            {"name": "narrow", "model": "helper", "engine": {"sliding_window_size": 32}},
            {"name": "tiny", "model": str(tiny), "threads": 1},
            {"name": "broken", "model": f"{home}/nothing"},
        ]
        file = Path(home, "models.yaml")
        file.write_text(json.dumps({"version": 1, "models": entries}))
        flags = ["--port", 0, "--api-key", "key", "--admin-key", "admin"]
        with running([sys.executable, "-m", "tokenmill", "serve", file, *flags]) as server:
            yield server


@pytest.fixture
def no_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)


@pytest.fixture
def empty_home(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        monkeypatch.setenv("TOKENMILL_HOME", home)
        yield Path(home)


def test_run_gives_the_same_answer_and_imports_nothing_heavy(server, tiny, no_input):
    command = [sys.executable, "-X", "importtime", "-m", "tokenmill", "run", "TINY", "Hi", *GREEDY]
    result = subprocess.run(command, input="there", capture_output=True, text=True, check=True)
    assert result.stdout == tokenmill("run", tiny, "Hi\n\nthere", *GREEDY, "--no-server")
    assert f"tiny {USED} at {server.url}." in result.stderr
    assert "cut off at max_tokens" in result.stderr
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "http.client" in imported
    assert not imported & (HEAVY | {"asyncio"})


def test_a_path_means_its_files_from_any_folder(server, tiny, no_input, capsys, monkeypatch):
    monkeypatch.chdir(tiny.parent)
    tokenmill("run", tiny.name, "Hi", *GREEDY)
    assert f"[tiny {USED}" in capsys.readouterr().err  # Not `terse`, which has the same files.


def test_a_path_is_not_taken_for_a_served_name(server, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (found,) = own_servers()
    assert found.match("tiny")["name"] == "tiny"
    shutil.copytree(tiny, "tiny")
    assert found.match("tiny")["name"] is None


@pytest.mark.parametrize(
    ("flags", "told"),
    [
        (["--threads", 1], USED),
        (["--threads", 2], "differs in --threads. So the model is loaded here"),
        (["-q", "q8"], "differs in --quantization."),
        (["--overrides", "context_window_size=99"], "differs in --max-single-sequence-length."),
    ],
)
def test_an_option_of_loading_is_never_dropped(server, tiny, no_input, capsys, flags, told):
    tokenmill("run", tiny, "Hi", *GREEDY, *flags)
    notices = capsys.readouterr().err
    assert told in notices
    assert (USED in notices) == (told == USED)


def test_an_option_of_a_request_is_never_dropped(server):
    with (
        open_chat_model("tiny", {}, {}, "", no_server=False) as model,
        pytest.raises(ServerError, match="would ignore of_a_later_release"),
        model.reply([{"role": "user", "content": "Hi"}], of_a_later_release=1),
    ):
        pass


def test_the_servers_own_settings_are_named(server, no_input, capsys):
    tokenmill("run", "terse", "Hi")
    notices = capsys.readouterr().err
    assert "with its own defaults" in notices
    assert "the model's own max_tokens" in notices
    tokenmill("run", "narrow", "Hi", *GREEDY)
    assert "with its own sliding_window_size, system" in capsys.readouterr().err


def test_weights_that_were_saved_again_are_not_answered_from_memory(server, no_input, capsys):
    folder = Path(os.environ["TOKENMILL_HOME"], "copy")
    before = tokenmill("run", folder, "Hi", *GREEDY)
    assert USED in capsys.readouterr().err
    weights = load_file(folder / "model.safetensors")
    save_file({name: -array for name, array in weights.items()}, folder / "model.safetensors")
    after = tokenmill("run", folder, "Hi", *GREEDY)
    assert "differs in the model's files." in capsys.readouterr().err
    assert before != after == tokenmill("run", folder, "Hi", *GREEDY, "--no-server")


def test_a_model_that_create_has_replaced_is_served_anew(server, no_input, capsys):
    before = tokenmill("run", "helper", "Hi", *GREEDY)
    assert USED in capsys.readouterr().err
    library.create("helper", library.find("helper"), {"system": "Answer in French."})
    after = tokenmill("run", "helper", "Hi", *GREEDY)
    assert USED in capsys.readouterr().err
    assert before != after == tokenmill("run", "helper", "Hi", *GREEDY, "--no-server")

    # This entry has settings of its own, and was not loaded when its old files were deleted.
    tokenmill("stop", "narrow")
    body = {"model": "narrow", "messages": [{"role": "user", "content": "Hi"}]}
    tokens = server.http.post("/tokenize", json=body, headers=bearer("key")).json()["tokens"]
    text = server.http.post("/detokenize", json=body | {"tokens": tokens}, headers=bearer("key"))
    assert "Answer in French." in text.json()["prompt"]
    tokenmill("run", "narrow", "Hi", *GREEDY)
    assert "with its own sliding_window_size, system" in capsys.readouterr().err


def test_a_model_that_was_replaced_without_a_mark_recovers(server, monkeypatch):
    """Ollama replaces its models in this way."""
    tokenmill("stop", "helper")
    monkeypatch.setattr(library, "_mark_file", lambda: Path(os.devnull))
    library.create("helper", library.find("helper"), {"system": "Answer in Dutch."})
    body = {"model": "helper", "messages": [{"role": "user", "content": "Hi"}]}
    replies = [server.http.post("/apply-template", json=body, headers=bearer("key")) for _ in "12"]
    assert "Answer in Dutch." in replies[-1].json()["prompt"]


def test_the_librarys_server_hides_no_other_servers_model(server, no_input, capsys):
    with running([sys.executable, "-m", "tokenmill", "serve", "--port", 0]):
        tokenmill("run", "terse", "Hi")
    assert f"terse {USED} at {server.url}" in capsys.readouterr().err


def test_errors_name_their_cause(server, no_input):
    with pytest.raises(ServerError, match=r"No file or folder .*nothing"):
        tokenmill("run", "broken", "Hi")
    with pytest.raises(BadRequestError, match="maximum context length"):
        tokenmill("run", "tiny", "word " * 2000)
    with pytest.raises(ServerError, match="stopped in the middle"):
        list(_events_of([b'data: {"choices": []}\n']))


def test_a_chat(server, capsys):
    with open_chat_model("tiny", {}, {}, "", no_server=False) as model:
        session = ChatSession(model, "Be brief.", {"max_tokens": 4, "temperature": 0})
        for line in ("Hello " * 9, "Again", "/stats", "/metrics", *["word " * 100] * 12):
            session.handle(line)
    output, notices = capsys.readouterr()
    assert "N/A" not in output
    assert int(output.split(" from the cache")[0].split()[-1]) > 15
    assert "kv_cache_capacity_tokens" in output
    assert "forgetting" in notices


def test_ps_status_and_stop(server, no_input):
    def loaded():
        return {model["name"]: model for model in json.loads(tokenmill("ps", "--json"))}

    tokenmill("run", "tiny", "Hi", *GREEDY)
    assert loaded()["tiny"]["context_window"] == 1024
    (row,) = (line for line in tokenmill("ps").splitlines() if line.startswith("tiny"))
    assert row.split()[1] == "ready"
    assert row.endswith(f"in 5 min  {server.url}")
    assert f"process {server.process.pid})" in tokenmill("status")
    assert json.loads(tokenmill("status", "--json"))["url"] == server.url
    tokenmill("stop", "tiny")
    assert "tiny" not in loaded()
    with pytest.raises(ServerError, match="No server of yours has the model 'other'"):
        tokenmill("stop", "other")


def test_the_port_gives_none_of_the_sockets_rights(server):
    assert server.http.get("/status").status_code == 401
    assert server.http.get("/admin/server", headers=bearer("admin")).status_code == 403


def test_without_a_server(empty_home, capsys):
    assert tokenmill("ps") == ""
    assert "No server is running" in capsys.readouterr().err
    with pytest.raises(ClusterError, match="no server"):
        tokenmill("status")


def test_a_folder_that_others_can_enter_is_not_used(empty_home, caplog):
    with published_socket():
        assert len(socket_paths()) == 1
        (empty_home / "servers").chmod(0o770)
        assert socket_paths() == []
        with published_socket() as second:
            assert second is None
    assert caplog.text.count("must be yours alone") == 2


def test_the_socket_of_a_killed_server_is_passed_over_and_removed(empty_home, capsys):
    with published_socket() as listener:
        listener.socket.close()
        (abandoned,) = socket_paths()
        assert list(own_servers()) == []
        assert capsys.readouterr().err == ""
        with published_socket():
            assert not abandoned.exists()
    assert socket_paths() == []


def test_a_server_that_hangs_is_passed_over_with_a_notice(empty_home, capsys, monkeypatch):
    monkeypatch.setattr("tokenmill.cli.own_server._SECONDS_TO_ANSWER", 0.05)
    with published_socket():
        assert list(own_servers()) == []
    assert "does not answer: timed out" in capsys.readouterr().err


def test_the_service_files_start_the_librarys_server():
    unit = (EXAMPLES / "tokenmill.service").read_text()
    (command,) = (line for line in unit.splitlines() if line.startswith("ExecStart="))
    agent = plistlib.loads((EXAMPLES / "tokenmill.plist").read_bytes())
    assert command.split()[1:] == ["serve"]
    assert shlex.split(agent["ProgramArguments"][-1])[2] == "serve"
    assert agent["ExitTimeOut"] > ServerSettings().drain_seconds
    assert f"TimeoutStopSec={agent['ExitTimeOut']}\n" in unit
