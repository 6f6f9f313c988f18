"""The real modelscope_hub against a small ModelScope on loopback."""

import hashlib
import json
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest
from huggingface_hub import constants
from modelscope_hub import HubApi, HubConfig

from tests.support.checkpoints import make_checkpoint, quiet_engine
from tokenmill import ConfigError, ModelLoadError
from tokenmill.loaders.sources import hub
from tokenmill.loaders.sources.locate import locate
from tokenmill.loaders.sources.names import list_models

NAME = "org/name-1.5"
MODEL = f"modelscope://{NAME}"
UNNEEDED = ["README.md", "configuration.json", "pytorch_model.bin", "onnx/config.json"]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        site, url = self.server, urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        site.requests.append(query)
        files = site.revisions.get(query.get("Revision"))
        if not url.path.startswith(f"/api/v1/models/{NAME}/repo"):
            self.answer(404, {"Code": 10010205001, "Message": "record not found"})
        elif site.token and self.headers.get("Authorization") != f"Bearer {site.token}":
            self.answer(403, {"Code": 10010202007, "Message": "no permission"})
        elif url.path.endswith("/files"):
            self.answer(200, {"Code": 200, "Data": {"Files": files and listing(files)}})
        elif query["FilePath"] in site.broken:
            self.answer(404, {"Code": 10010202008, "Message": "file not found"})
        else:
            self.answer(200, site.damaged.get(query["FilePath"]) or files[query["FilePath"]])

    def answer(self, status, body):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def listing(files):
    blobs = [
        {"Path": name, "Type": "blob", "Size": len(x), "Sha256": hashlib.sha256(x).hexdigest()}
        for name, x in files.items()
    ]
    return [{"Path": "onnx", "Type": "tree", "Size": 0, "Sha256": ""}, *blobs]


@pytest.fixture(scope="module")
def needed(tmp_path_factory):
    folder = make_checkpoint(tmp_path_factory.mktemp("source"), shard_size="200KB")
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def site(needed, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files = needed | dict.fromkeys(UNNEEDED, b"unneeded")
    server.revisions = {"master": server.files}
    server.requests, server.broken, server.damaged, server.token = [], set(), {}, None
    monkeypatch.setenv("MODELSCOPE_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("MODELSCOPE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("MODELSCOPE_HOME", str(tmp_path / "settings"))
    # The library would otherwise ask which region of Alibaba's cloud it runs in.
    monkeypatch.setenv("MODELSCOPE_DOWNLOAD_INTRA_CLOUD", "false")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def downloads_of(site):
    fetched = {query["FilePath"] for query in site.requests if "FilePath" in query}
    site.requests.clear()
    return fetched


def cached_names():
    return {model.name for model in list_models() if model.name.startswith("modelscope://")}


def test_only_what_is_needed_is_fetched_and_only_once(site, needed, monkeypatch):
    with quiet_engine(MODEL) as engine:
        reply = engine.completions.create(prompt="Hi", max_tokens=2)
    assert reply.usage.completion_tokens > 0
    assert downloads_of(site) == set(needed)
    folder = locate(MODEL)
    own = HubApi(HubConfig()).download_file(NAME, "model", "config.json", local_files_only=True)
    assert own.parent == folder

    monkeypatch.setitem(sys.modules, "modelscope_hub", None)
    for name in (
        f"ModelScope://{NAME}@master",
        f"https://www.modelscope.cn/models/{NAME}/summary",
        f"modelscope.ai/models/{NAME}/files",
    ):
        assert locate(name) == folder
    assert site.requests == []
    assert cached_names() == {MODEL}


@pytest.mark.parametrize("variable", ["WDE_USE_MODELSCOPE", "TOKENMILL_USE_MODELSCOPE"])
def test_a_variable_sends_bare_names_there(site, monkeypatch, variable):
    monkeypatch.setattr(hub, "locate_on_hub", lambda *arguments: "the hub")
    monkeypatch.setenv(variable, "False")
    assert locate(NAME) == "the hub"
    monkeypatch.setenv(variable, "True")
    assert locate(NAME) == locate(MODEL)
    assert locate(f"HF://{NAME}") == "the hub"
    monkeypatch.setenv(variable, "maybe")
    with pytest.raises(ConfigError, match=f"{variable} must be true or false"):
        locate(NAME)


def test_revisions_are_kept_apart(site):
    site.revisions["v2"] = site.files | {"chat_template.json": b"{}"}
    assert (locate(f"{MODEL}@v2") / "chat_template.json").exists()
    assert not (locate(MODEL) / "chat_template.json").exists()
    assert cached_names() == {MODEL, f"{MODEL}@v2"}


def test_a_tag_picks_a_gguf_file(site):
    parts = {f"big/a-F16-0000{n}-of-00002.gguf": b"part" for n in (1, 2)}
    site.revisions["master"] = {"a-Q4_K_M.gguf": b"q4", "README.md": b"a", **parts}
    assert locate(f"{MODEL}:f16").name == "a-F16-00001-of-00002.gguf"
    assert downloads_of(site) == set(parts)
    assert locate(f"{MODEL}:Q4_K_M").read_bytes() == b"q4"
    assert downloads_of(site) == {"a-Q4_K_M.gguf"}
    assert locate(MODEL).name == "a-Q4_K_M.gguf"
    assert site.requests == []
    assert cached_names() == {f"{MODEL}:a-F16", f"{MODEL}:a-Q4_K_M"}
    with pytest.raises(ModelLoadError, match="one of: a-Q4_K_M, a-F16"):
        locate(f"{MODEL}:Q2_K")


def test_a_cached_gguf_file_does_not_stand_in_for_the_safetensors(site):
    site.files["a-Q8_0.gguf"] = b"q8"
    assert locate(f"{MODEL}:Q8_0").is_file()
    assert locate(MODEL).is_dir()


def test_a_broken_download_is_finished_later(site, needed):
    site.broken = last = {max(name for name in needed if name.startswith("model-"))}
    with pytest.raises(ModelLoadError, match="a file that the model needs is missing"):
        locate(MODEL)
    site.broken, site.requests = set(), []
    locate(MODEL)
    assert downloads_of(site) == last


def test_a_branch_that_has_moved_is_never_half_updated(site, needed, monkeypatch):
    site.files["chat_template.json"] = b"{}"
    locate(MODEL)
    del site.files["chat_template.json"]
    site.files["config.json"] += b"\n"
    site.broken = {max(name for name in needed if name.startswith("model-"))}
    with monkeypatch.context() as patch:
        patch.setenv("TOKENMILL_DOWNLOAD_POLICY", "REDO")
        with pytest.raises(ModelLoadError, match="missing there"):
            locate(MODEL)
        patch.setenv("TOKENMILL_DOWNLOAD_POLICY", "READONLY")
        with pytest.raises(ModelLoadError, match="not wholly in the cache"):
            locate(MODEL)
    site.broken = set()
    folder = locate(MODEL)
    assert (folder / "config.json").read_bytes() == site.files["config.json"]
    assert not (folder / "chat_template.json").exists()


@pytest.mark.slow  # The library waits between its tries.
def test_a_damaged_file_is_refused(site):
    site.damaged = {"config.json": site.files["config.json"].upper()}
    with pytest.raises(ModelLoadError, match="(?i)hash|sha256"):
        locate(MODEL)


@pytest.mark.parametrize("is_flat", [False, True])
def test_another_programs_copy_is_checked_once(site, tmp_path, monkeypatch, caplog, is_flat):
    folder = HubApi(HubConfig()).download_repo(NAME, "model")
    if is_flat:
        folder = shutil.copytree(folder, tmp_path / "cache/hub/models/org/name-1___5")
        shutil.rmtree(tmp_path / "cache/models")
    site.requests.clear()
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert locate(MODEL) == folder
        (folder / "generation_config.json").unlink()
        with pytest.raises(ModelLoadError, match="has no generation_config.json.*give its path"):
            locate(MODEL)
    assert "without a check" in caplog.text
    assert locate(MODEL) == folder
    assert downloads_of(site) == {"generation_config.json"}
    assert cached_names() == {MODEL}


def test_offline_mode_and_the_policies_send_nothing(site, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelLoadError, match="offline mode is on"):
        locate(MODEL)
    for policy in ("READONLY", "OFF"):
        monkeypatch.setenv("TOKENMILL_DOWNLOAD_POLICY", policy)
        with pytest.raises(ModelLoadError, match=policy):
            locate(MODEL)
    assert site.requests == []


def test_a_private_model_needs_the_token(site, monkeypatch):
    site.token = "ms-secret"
    with pytest.raises(ModelLoadError, match="denied.*MODELSCOPE_API_TOKEN"):
        locate(MODEL)
    monkeypatch.setenv("MODELSCOPE_API_TOKEN", site.token)
    assert locate(MODEL).is_dir()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("modelscope://org/other", "no such model"),
        (f"{MODEL}@v9", "no such revision"),
        (f"{MODEL}@../../x", "outside"),
        ("modelscope://name", "neither a URL nor a Hub name"),
    ],
)
def test_a_wrong_name_gets_one_line(site, name, message):
    with pytest.raises(ModelLoadError, match=message) as refusal:
        locate(name)
    assert "\n" not in str(refusal.value)


def test_a_listed_file_cannot_leave_the_folder(site, tmp_path):
    site.revisions["master"] = {"../a.gguf": b"a"}
    with pytest.raises(ModelLoadError, match="outside"):
        locate(MODEL)
    assert downloads_of(site) == set()


def test_the_missing_extra_is_named(site, monkeypatch):
    monkeypatch.setitem(sys.modules, "modelscope_hub", None)
    with pytest.raises(ModelLoadError, match=r"tokenmill\[modelscope\]"):
        locate(MODEL)
