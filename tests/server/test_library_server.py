"""`tokenmill serve` on the library, with Ollama's real command line, where no route leads out."""

import contextlib
import hashlib
import json
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from datetime import datetime
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from tests.api.test_lora import make_adapter
from tests.support import peers
from tests.support.commands import tokenmill
from tests.support.faults import wait_until
from tests.support.hubs import local_hub
from tests.support.namespaces import isolated
from tests.support.servers import bearer, running, serving_in_thread
from tokenmill import ConfigError
from tokenmill.catalog import library
from tokenmill.cli.served_models import served_models
from tokenmill.server.ollama import uploads
from tokenmill.server.registry.sources import is_collection
from tokenmill.server.settings import ServerSettings

GREEDY = {"temperature": 0, "num_predict": 6}
GREEDY_LINES = "PARAMETER temperature 0\nPARAMETER num_predict 6\n"
CHANGES = [
    ("POST", "/api/pull", {"model": "org/absent", "stream": False}),
    ("POST", "/api/create", {"model": "new", "from": "absent", "stream": False}),
    ("POST", "/api/copy", {"source": "absent", "destination": "new"}),
    ("DELETE", "/api/delete", {"model": "absent"}),
    ("HEAD", f"/api/blobs/sha256:{'0' * 64}", None),
    ("POST", f"/api/blobs/sha256:{'0' * 64}", {}),
]


@pytest.fixture(scope="module")
def gguf_file(tiny, tmp_path_factory):
    file = tmp_path_factory.mktemp("gguf") / "tiny-Q8_0.gguf"
    tokenmill("convert", tiny, "-q", "q8", "-o", file)
    return file


@pytest.fixture(scope="module")
def hub(tiny, gguf_file):
    """An empty library, and a hub with two models. A socket's path must be short."""
    peers.ollama()
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as home,
        pytest.MonkeyPatch.context() as patch,
        isolated(),
        local_hub(Path(home, "hub"), patch) as hub,
    ):
        for name in ("HOME", "TOKENMILL_HOME", "TOKENMILL_DATA_HOME", "XDG_CACHE_HOME"):
            patch.setenv(name, home)
        for name in ("OLLAMA_MODELS", "LLAMA_CACHE"):
            patch.setenv(name, f"{home}/{name}")
        patch.delenv("TOKENMILL_NO_SERVER")
        hub.add_folder("org/plain", tiny)
        hub.add_folder("org/tiny-GGUF", gguf_file.parent)
        yield hub


@pytest.fixture(scope="module")
def server(hub):
    with running([sys.executable, "-m", "tokenmill", "serve", "--port", 0]) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def ollama(server, monkeypatch, tmp_path):
    """Runs the real command, and gives its standard output, or with `fails` its error."""
    monkeypatch.setenv("OLLAMA_HOST", server.url)

    def run(*arguments, fails=False):
        command = [peers.ollama(), *arguments]
        result = subprocess.run(
            command, cwd=tmp_path, input="", capture_output=True, text=True, timeout=120
        )
        assert (result.returncode != 0) == fails, result.stderr
        run.messages = result.stderr
        return result.stderr if fails else result.stdout

    return run


@pytest.fixture(autouse=True)
def emptied_library(hub):
    yield
    for model in sorted(library.list_models(), key=lambda model: model.store != "created"):
        library.remove(model.name, exact=True)


@contextlib.contextmanager
def another_server(*arguments, registry=None, flags=None, **settings):
    fields = {"engine": {"verbose": False}, **(flags or {})}
    models = served_models(arguments, fields, registry or {}, ServerSettings(**settings))
    with serving_in_thread(models, **settings) as server:
        yield server


def cards(server, path="/api/tags"):
    return {card["name"]: card for card in server.http.get(path).json()["models"]}


def generate(server, model, **fields):
    body = {"model": model, "prompt": "Hi", "stream": False, "options": GREEDY, **fields}
    return server.http.post("/api/generate", json=body)


def answer(server, model, **fields):
    return generate(server, model, **fields).raise_for_status().json()["response"]


def create(server, **fields):
    return server.http.post("/api/create", json={"model": "new", "stream": False, **fields})


def upload(server, content):
    digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
    server.http.post(f"/api/blobs/{digest}", content=content).raise_for_status()
    return digest


def test_a_day_with_ollamas_command_line(server, ollama, gguf_file, tmp_path):
    name = "org/tiny-GGUF:Q8_0"
    assert ollama("list").splitlines()[1:] == []
    ollama("pull", f"hf.co/{name}")
    assert "100%" in ollama.messages
    (row,) = ollama("list").splitlines()[1:]
    assert row.split()[0] == name
    assert f"{gguf_file.stat().st_size // 1000} KB" in row
    assert ["quantization", "Q8_0"] in [line.split() for line in ollama("show", name).splitlines()]
    assert ollama("ps").splitlines()[1:] == []

    (tmp_path / "Modelfile").write_text(f"FROM hf.co/{name}\nSYSTEM Be brief.\n{GREEDY_LINES}")
    ollama("create", "brief")
    assert ollama("show", "brief", "--system").strip() == "Be brief."
    parameters = ollama("show", "brief", "--parameters").split()
    assert parameters == ["temperature", "0.0", "num_predict", "6"]
    expected = answer(server, name, system="Be brief.")
    assert expected != answer(server, name)
    assert ollama("run", "brief", "Hi").strip() == expected.strip()

    ollama("cp", "brief", "team/copy:v2")
    assert ollama("run", "team/copy:v2", "Hi").strip() == expected.strip()
    assert "team/copy:v2" in ollama("ps")
    ollama("stop", "team/copy:v2")
    assert "team/copy:v2" not in ollama("ps")

    assert ollama("rm", "brief", f"hf.co/{name}").count("deleted") == 2
    assert [row.split()[0] for row in ollama("list").splitlines()[1:]] == ["team/copy:v2"]
    assert ollama("run", "team/copy:v2", "Hi").strip() == expected.strip()
    assert "no model 'copy'" in ollama("rm", "copy", fails=True)
    assert "Warning" not in ollama.messages
    assert "couldn't find model" in ollama("stop", "brief", fails=True)
    assert "org/absent" in ollama("run", "org/absent", "Hi", fails=True)


def test_ollama_uploads_a_file_once_and_rm_frees_it(server, ollama, gguf_file, tmp_path):
    shutil.copy(gguf_file, tmp_path / "weights")
    modelfile = f'FROM ./weights\nTEMPLATE "{{{{ .Prompt }}}}"\n{GREEDY_LINES}'
    (tmp_path / "Modelfile").write_text(modelfile)
    ollama("create", "first")
    assert "Go's language" in ollama.messages
    ollama("create", "second")
    paths = [library.find(name).path for name in ("first", "second")]
    assert paths[0].samefile(paths[1])
    assert paths[0].read_bytes() == gguf_file.read_bytes()
    ollama("rm", "first")
    assert ollama("run", "second", "Hi").strip() == answer(server, "second").strip() != ""
    assert paths[1].stat().st_nlink == 1


def test_ollama_creates_from_safetensors(server, ollama, tiny, tmp_path):
    shutil.copytree(tiny, tmp_path / "folder")
    (tmp_path / "Modelfile").write_text("FROM ./folder\n")
    ollama("create", "whole", "--quantize", "q8_0")
    assert cards(server)["whole"]["details"]["quantization_level"] == "Q8"
    assert answer(server, "whole", raw=True)


def test_an_uploaded_adapter_changes_the_answer(server, tiny, tmp_path):
    make_adapter(tiny, tmp_path)
    files = {path.name: upload(server, path.read_bytes()) for path in tmp_path.glob("adapter_*")}
    assert "belongs in adapters" in create(server, files=files).json()["error"]
    create(server, adapters=files, **{"from": "org/plain"}).raise_for_status()  # It is pulled.
    assert answer(server, "new") != answer(server, "org/plain")


def test_listings_are_true_without_a_load(server, gguf_file):
    model = library.pull("org/tiny-GGUF")
    card = cards(server)[model.name]
    assert card["size"] == gguf_file.stat().st_size
    modified = datetime.fromisoformat(card["modified_at"]).timestamp()
    assert modified == pytest.approx(model.path.stat().st_mtime, abs=1)
    shown = server.http.post("/api/show", json={"model": model.name}).json()
    count = shown["model_info"]["general.parameter_count"]
    assert card["details"]["parameter_size"] == f"{count / 1e6:.2f}M"
    assert card["details"] == shown["details"]
    assert (card["details"]["format"], card["details"]["family"]) == ("gguf", "llama")
    assert str(model.path.parent) not in json.dumps(shown)
    assert cards(server, "/api/ps") == {}


def test_a_model_that_cannot_load_is_shown_and_removed(ollama):
    settings = {"engine": {"max_total_sequence_length": 10**12}}
    library.create("huge", library.pull("org/plain"), settings)
    assert "cannot be loaded" in ollama("run", "huge", "Hi", fails=True)
    assert "llama" in ollama("show", "huge")
    ollama("rm", "huge")
    assert "Warning" not in ollama.messages


def test_it_follows_the_library_while_it_runs(server):
    assert generate(server, "org/plain").status_code == 404
    base = library.pull("org/plain")
    plain = answer(server, "ORG/plain:latest")
    assert generate(server, "plain").status_code == 404  # A program gives a whole name.
    library.create("mine", base, {})
    assert answer(server, "mine") == plain
    library.create("mine", base, {"system": "Be brief."})
    assert answer(server, "mine") == answer(server, "org/plain", system="Be brief.") != plain
    library.remove("mine")
    assert generate(server, "mine").status_code == 404
    assert list(cards(server, "/api/ps")) == ["org/plain"]


def test_run_pulls_a_model_and_the_server_loads_it(server, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(sys, "stdin", None)
    flags = ["--temperature", 0, "--max-tokens", 6]
    assert tokenmill("run", "org/plain", "Hi", *flags) == answer(server, "org/plain") + "\n"
    tokenmill("run", "plai", "Hi", *flags)
    library.create("mine", library.find("plain"), {})
    (tmp_path / "mine").mkdir()  # Such as the folder of its Modelfile.
    monkeypatch.chdir(tmp_path)
    tokenmill("run", "mine", "Hi", *flags)
    assert capsys.readouterr().err.count("runs on the server") == 3


def test_no_field_names_a_path_or_another_host(server, hub, tiny, gguf_file):
    names = [str(tiny), str(gguf_file), f"file://{gguf_file}", f"{hub.url}/org/plain", "../hub"]
    sent = len(hub.sent)
    for name in names:
        replies = [
            server.http.post("/api/pull", json={"model": name, "stream": False}),
            create(server, **{"from": name}),
            create(server, model=name, files={"a.gguf": upload(server, b"a")}),
            create(server, files={name: upload(server, b"a"), "config.json": upload(server, b"a")}),
            create(server, files={"a.gguf": name}),
            server.http.post("/api/copy", json={"source": name, "destination": "new"}),
            server.http.request("DELETE", "/api/delete", json={"model": name}),
        ]
        assert {reply.status_code for reply in replies} <= {400, 404}, name
    assert (library.list_models(), len(hub.sent)) == ([], sent)
    assert gguf_file.exists()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"modelfile": "FROM org/plain"}, "either from or files"),
        ({"from": "org/plain", "parameters": {"top_k": "x"}}, "parameters.top_k"),
        ({"from": "org/plain", "quantize": "q2_K"}, "4, 5, 6 or 8 bits"),
        ({"from": "org/plain", "adapters": {"a.gguf": "0"}}, "GGUF adapters are not read"),
        ({"from": "org/plain", "remote_host": "elsewhere"}, "remote_host is not supported"),
        ({"files": {"a.gguf": f"sha256:{'1' * 64}"}}, "was not uploaded"),
        ({"files": {"a.gguf": "0", "b.gguf": "0"}}, "holds 2 models"),
        ({"files": {"a/b": "0", "a": "0"}}, "both a file and a folder"),
    ],
)
def test_a_bad_create_names_its_cause_and_changes_nothing(server, fields, message):
    reply = create(server, **fields)
    assert reply.status_code == 400
    assert message in reply.json()["error"]
    assert library.list_models() == []


def test_uploads_are_checked_and_may_exceed_the_limit_of_a_body(server):
    path = f"/api/blobs/sha256:{'2' * 64}"
    assert "does not match" in server.http.post(path, content=b"other").json()["error"]
    assert server.http.head(path).status_code == 404
    digest = upload(server, bytes(33 << 20))
    assert server.http.head(f"/api/blobs/{digest}").status_code == 200
    assert create(server, files={"a.gguf": digest}).status_code == 400
    assert library.list_models() == []


def test_uploads_that_no_model_takes_are_removed_after_a_day(server, monkeypatch):
    path = uploads.upload_path(upload(server, b"forgotten"))
    uploads.remove_unused()
    assert path.exists()
    monkeypatch.setattr(time, "time", lambda: path.parent.stat().st_mtime + 25 * 3600)
    uploads.remove_unused()
    assert not path.exists()


@pytest.mark.parametrize(
    ("settings", "headers", "status"),
    [
        ({}, {}, None),
        ({}, {"Origin": "http://localhost:3000"}, None),
        ({"allow_origins": ["https://a.example"]}, {"Origin": "https://a.example"}, None),
        ({}, {"Origin": "https://a.example", "Content-Type": "text/plain"}, 403),
        ({"allow_origins": ["*"]}, {"Origin": "https://a.example"}, 403),
        ({"allow_origins": ["*"]}, {"Origin": "null"}, 403),
        ({"allow_hosts": ["*"]}, {"Origin": "http://a.example", "Host": "a.example"}, 403),
        ({}, {"X-Forwarded-For": "10.9.0.2"}, 403),
        ({"host": "0.0.0.0", "allow_no_key": True}, {}, 403),
        ({"api_key": "key"}, bearer("key"), 403),
        ({"admin_key": "admin"}, {}, 401),
        ({"api_key": "key", "admin_key": "admin"}, bearer("key"), 401),
        ({"api_key": "key", "admin_key": "admin"}, bearer("admin"), None),
    ],
)
def test_who_may_change_the_library(settings, headers, status):
    with another_server(**settings) as server:
        for method, path, body in CHANGES:
            reply = server.http.request(method, path, json=body, headers=headers)
            assert reply.status_code in ((400, 404) if status is None else (status,)), path


def test_any_caller_may_pull_what_is_served_and_a_fixed_server_changes_nothing(hub):
    library.pull("org/plain")
    asked = len(hub.sent)
    with another_server(api_key="key") as server:
        reply = server.http.post("/api/pull", json={"model": "org/plain"}, headers=bearer("key"))
        assert (reply.json(), len(hub.sent)) == ({"status": "success"}, asked)
    with another_server("org/plain", "org/later") as server:
        reply = server.http.request("DELETE", "/api/delete", json={"model": "org/plain"})
        assert "with no model serves the library" in reply.json()["error"]
        assert cards(server)["org/plain"]["size"] == library.find("org/plain").size
        assert cards(server)["org/later"]["size"] == 0


def test_a_pull_stops_when_its_client_leaves(monkeypatch):
    stopped = threading.Event()

    def endless(name, on_progress, hub_only):
        with contextlib.ExitStack() as stack:
            stack.callback(stopped.set)
            for done in range(6000):
                on_progress("model.gguf", done, 6000)
                time.sleep(0.01)

    monkeypatch.setattr(library, "pull", endless)
    with another_server() as server:
        with server.http.stream("POST", "/api/pull", json={"model": "org/any"}) as reply:
            records = map(json.loads, reply.iter_lines())
            assert next(records) == {"status": "pulling manifest"}
            assert next(records)["completed"] < next(records)["completed"]
        assert stopped.wait(30)


def test_a_folder_of_gguf_files(gguf_file, tmp_path):
    for name in ("one.gguf", "two-Q8_0.GGUF", "mmproj-two.gguf"):
        shutil.copy(gguf_file, tmp_path / name)
    (tmp_path / "broken.gguf").write_text("text")
    (tmp_path / "more").mkdir()
    flags = {"engine": {"max_single_sequence_length": 300, "verbose": False}}
    with another_server(str(tmp_path), flags=flags) as server:
        assert list(cards(server)) == ["broken", "one", "two-Q8_0"]
        assert generate(server, "broken").status_code == 503
        shutil.copy(gguf_file, tmp_path / "more" / "three.gguf")  # Only a scan shows this.
        assert answer(server, "more/three") == answer(server, "ONE.gguf")
        assert cards(server, "/api/ps")["one"]["context_length"] == 300
        (tmp_path / "one.gguf").unlink()
        assert generate(server, "one").status_code == 404
        wait_until(lambda: list(cards(server, "/api/ps")) == ["more/three"])
        assert create(server, **{"from": "one"}).status_code == 400


def test_run_gets_a_file_of_the_folder_as_it_is_now(gguf_file, tiny_copy, tmp_path, monkeypatch):
    folder, flags = tmp_path / "models", ["Hi", "--temperature", 0, "--max-tokens", 6]
    folder.mkdir()
    for name in ("one.gguf", "two.gguf"):
        shutil.copy(gguf_file, folder / name)
    weights = tiny_copy / "model.safetensors"
    save_file({name: -array for name, array in load_file(weights).items()}, weights)
    tokenmill("convert", tiny_copy, "-q", "q8", "-o", tmp_path / "trained.gguf")
    monkeypatch.setattr(sys, "stdin", None)
    with running([sys.executable, "-m", "tokenmill", "serve", folder, "--port", 0]):
        before = tokenmill("run", "one", *flags)
        shutil.copy(tmp_path / "trained.gguf", folder / "one.gguf")
        after = tokenmill("run", "one", *flags)
    assert before != after == tokenmill("run", folder / "one.gguf", *flags, "--no-server")


def test_the_library_is_served_within_the_memory_budget():
    base = library.pull("org/plain")
    library.create("other", base, {})
    with another_server() as server:
        answer(server, "org/plain")
        size = cards(server, "/api/ps")["org/plain"]["size"]
        server.service.models._budget.for_models = size * 3 // 2
        answer(server, "other")
        assert list(cards(server, "/api/ps")) == ["other"]


@pytest.mark.parametrize(
    ("files", "is_many"),
    [
        ([], True),
        (["a.gguf", "b.gguf"], True),
        (["a-Q4_K_M.gguf", "b-Q4_K_M.gguf"], True),
        (["a.gguf", "mmproj-a.gguf"], False),
        (["a-Q4_K_M.gguf", "a-Q8_0.gguf", "a-f16.gguf"], False),
        (["a-00001-of-00002.gguf", "a-00002-of-00002.gguf"], False),
        (["config.json", "model.safetensors", "a.gguf", "b.gguf"], False),
    ],
)
def test_a_folder_of_one_model_is_served_as_that_model(tmp_path, files, is_many):
    for name in files:
        (tmp_path / name).touch()
    assert is_collection(tmp_path) == is_many


def test_flags_of_one_model_are_refused():
    with pytest.raises(ConfigError, match="need one MODEL"):
        served_models([], {"name": "x", "engine": {}}, {}, ServerSettings())
