"""The real huggingface_hub, in a child process, against a small hub on loopback."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import gguf
import pytest

from tests.api.test_lora import make_adapter
from tests.support.checkpoints import make_checkpoint
from tests.support.commands import tokenmill
from tests.support.mlc import to_mlc
from tokenmill import ModelLoadError
from tokenmill.loaders.sources.locate import locate
from tokenmill.system.storage import home

UNNEEDED = ["README.md", "pytorch_model.bin", "onnx/config.json", "consolidated.safetensors"]
NEWER = "f" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append((self.command, path, self.headers.get("Authorization")))
        # A lagging mirror lists a branch at a newer commit, none of whose files it has yet.
        is_ahead = hub.ahead is not None and hub.commit not in path
        commit, listed = (NEWER, hub.ahead) if is_ahead else (hub.commit, hub.files)
        if "/org/name" not in path:
            self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif "/resolve/" in path:
            name = path.split("/", 5)[5]
            if name in hub.files and name not in hub.broken and NEWER not in path:
                etag = f'"{hashlib.sha1(hub.files[name]).hexdigest()}"'
                self.answer(200, hub.files[name], {"ETag": etag, "X-Repo-Commit": hub.commit})
            else:
                self.answer(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        elif "/tree/" in path:
            listing = [
                {"type": "file", "path": name, "size": len(x), "oid": hashlib.sha1(x).hexdigest()}
                for name, x in listed.items()
            ]
            self.answer(200, json.dumps(listing).encode(), {})
        else:
            siblings = [{"rfilename": name} for name in listed]
            info = {"id": "org/name", "sha": commit, "siblings": siblings}
            self.answer(200, json.dumps(info).encode(), {})

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path):
    source = make_checkpoint(tmp_path / "source", shard_size="200KB")
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.needed = {path.name for path in source.iterdir()}
    server.files = {path.name: path.read_bytes() for path in source.iterdir()}
    server.files |= dict.fromkeys(UNNEEDED, b"unneeded")
    server.requests, server.broken, server.commit = [], set(), "a" * 40
    server.ahead = None

    def python(*arguments, **variables):
        variables |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "cache"),
            "HF_HUB_CACHE": str(tmp_path / "cache" / "hub"),
        }
        command = [sys.executable, *arguments]
        return subprocess.run(
            command, input="Hi", env=os.environ | variables, capture_output=True, text=True
        )

    def run(model, **variables):
        return python("-m", "tokenmill", "run", model, "--max-tokens", "2", **variables)

    server.run, server.python = run, python
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_only_what_is_needed_is_fetched_and_only_once(hub):
    result = hub.run("HF://org/name@v2", HF_TOKEN="hf_secret")
    assert result.returncode == 0, result.stderr
    downloads = [entry for entry in hub.requests if entry[0] == "GET" and "/resolve/" in entry[1]]
    assert {path.split("/", 5)[5] for _, path, _ in downloads} == hub.needed
    assert {token for _, _, token in downloads} == {"Bearer hf_secret"}
    assert any("/resolve/v2/" in path for _, path, _ in hub.requests)

    hub.requests.clear()
    cached = hub.run("org/name@v2", PYTHONPROFILEIMPORTTIME="1")
    assert cached.returncode == 0
    assert "huggingface_hub.constants" in cached.stderr
    assert "huggingface_hub.file_download" not in cached.stderr
    assert hub.run("org/name@v2", HF_HUB_OFFLINE="1").returncode == 0
    assert hub.run(f"org/name@{hub.commit}", HF_HUB_OFFLINE="1").returncode == 0
    assert hub.requests == []


def test_a_mirror_whose_listing_is_ahead_of_its_files(hub):
    hub.ahead = hub.files | {"chat_template.json": b"{}"}
    result = hub.run("org/name")
    assert result.returncode == 0, result.stderr
    assert downloads_of(hub) == hub.needed


def test_a_mirror_whose_listing_of_gguf_files_is_ahead(hub, tiny, tmp_path):
    tokenmill("convert", tiny, "-q", "f16", "-o", tmp_path / "a.gguf")
    hub.files = {"a-F16.gguf": (tmp_path / "a.gguf").read_bytes(), "README.md": b"a"}
    hub.ahead = {"a-BF16.gguf": b"new", "a-Q4_K_M.gguf": b"new", "README.md": b"b"}
    result = hub.run("org/name")
    assert result.returncode == 0, result.stderr
    assert downloads_of(hub) == {"a-F16.gguf"}
    assert (tmp_path / "cache/hub/models--org--name/refs/main").read_text() == hub.commit


@pytest.mark.slow
def test_an_unknown_architecture_is_refused_before_its_weights(hub, tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "falcon-h9")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    folder, hub.files = hub.files, {"a.gguf": (tmp_path / "a.gguf").read_bytes()}
    message = hub.run("org/name").stderr
    assert "'falcon-h9', which is not supported in GGUF. llama.cpp may run" in message
    assert not list((tmp_path / "cache").rglob("*.gguf"))

    config = {"model_type": "falcon_h9", "architectures": ["FalconH9ForCausalLM"]}
    hub.files, hub.commit = folder | {"config.json": json.dumps(config).encode()}, "b" * 40
    hub.requests.clear()
    message = hub.run("org/name@v2").stderr
    assert "FalconH9ForCausalLM (model_type 'falcon_h9') has no native kernels" in message
    assert "pip install" in message
    assert downloads_of(hub) == {"config.json"}


def test_a_broken_download_is_finished_later(hub):
    hub.broken = {max(name for name in hub.files if name.startswith("model-"))}
    assert "cannot be downloaded" in hub.run("org/name").stderr
    hub.broken = set()
    assert hub.run("org/name").returncode == 0


@pytest.mark.slow
def test_files_that_another_program_left_out_are_fetched(hub, tmp_path):
    assert hub.run("org/name").returncode == 0
    (settings,) = tmp_path.glob("cache/hub/*/snapshots/*/tokenizer_config.json")
    settings.unlink()
    # A program that fetches file by file leaves no listing of the repository.
    shutil.rmtree(settings.parents[2] / "trees", ignore_errors=True)
    shutil.rmtree(home() / "listings")
    offline = hub.run("org/name", HF_HUB_OFFLINE="1")
    assert offline.returncode == 1
    assert "tokenizer_config.json, so it may answer wrongly" in offline.stderr
    assert hub.run("org/name").returncode == 0
    assert settings.exists()


def located_offline(hub):
    code = "from tokenmill.loaders.sources.locate import locate; locate('org/name')"
    return hub.python("-c", code, HF_HUB_OFFLINE="1").returncode == 0


@pytest.mark.parametrize(
    "download",
    [
        "from tokenmill.loaders.sources.locate import locate; locate('org/name')",
        "from huggingface_hub import snapshot_download; snapshot_download('org/name')",
    ],
)
def test_a_whole_download_opens_offline_without_our_record(hub, download):
    del hub.files["generation_config.json"]
    assert hub.python("-c", download).returncode == 0
    shutil.rmtree(home() / "listings", ignore_errors=True)
    assert located_offline(hub)


@pytest.mark.parametrize(
    ("architecture", "modules", "missing"),
    [
        ("BertModel", ["Transformer", "Pooling"], None),
        ("Qwen3ForCausalLM", ["Transformer", "Pooling"], None),
        ("BertForSequenceClassification", [], None),
        ("BertForQuestionAnswering", [], None),
        ("MPNetForMaskedLM", [], "no modules.json, so"),
        ("Qwen3ForCausalLM", ["Transformer", "LogitScore"], "no chat_template.jinja, so"),
        ("GPT2LMHeadModel", [], "no chat_template.jinja or generation_config.json, so"),
    ],
)
def test_a_cached_model_needs_only_the_files_of_its_task(
    tmp_path, monkeypatch, architecture, modules, missing
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("TOKENMILL_DOWNLOAD_POLICY", "READONLY")
    snapshot = tmp_path / "models--org--name" / "snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    files = {"tokenizer.json": {}, "tokenizer_config.json": {}, "model.safetensors": {}}
    files["config.json"] = {"architectures": [architecture]}
    if modules:
        files["modules.json"] = [{"type": kind, "path": ""} for kind in modules]
    for name, content in files.items():
        (snapshot / name).write_text(json.dumps(content))
    if missing is None:
        assert locate(f"org/name@{snapshot.name}") == snapshot
    else:
        with pytest.raises(ModelLoadError, match=missing):
            locate(f"org/name@{snapshot.name}")


def downloads_of(hub):
    fetched = [path for method, path, _ in hub.requests if method == "GET" and "/resolve/" in path]
    hub.requests.clear()
    return {path.split("/", 5)[5] for path in fetched}


def test_a_tag_picks_a_gguf_file(hub, tiny, tmp_path):
    tokenmill("convert", tiny, "-q", "f16", "-o", tmp_path / "a.gguf")
    content = (tmp_path / "a.gguf").read_bytes()
    hub.files = {"a-Q4_K_M.gguf": content, "big/a-F16.gguf": content + bytes(32), "README.md": b"a"}
    assert hub.run("org/name:f16").returncode == 0
    assert downloads_of(hub) == {"big/a-F16.gguf"}
    assert hub.run("hf.co/org/name:Q4_K_M").returncode == 0
    assert downloads_of(hub) == {"a-Q4_K_M.gguf"}
    assert hub.run("org/name").returncode == 0
    assert hub.requests == []
    assert "one of: a-Q4_K_M, a-F16" in hub.run("org/name:Q2_K").stderr


@pytest.mark.slow
def test_a_cached_gguf_file_does_not_stand_in_for_the_safetensors(hub, tiny, tmp_path):
    tokenmill("convert", tiny, "-q", "q8", "-o", tmp_path / "a.gguf")
    hub.files["a-Q8_0.gguf"] = (tmp_path / "a.gguf").read_bytes()
    assert hub.run("org/name:Q8_0").returncode == 0
    assert "not wholly in the cache" in hub.run("org/name", HF_HUB_OFFLINE="1").stderr
    shutil.rmtree(home() / "listings")  # As if another program had fetched it.
    assert "(f32)" in hub.run("https://huggingface.co/org/name/tree/main").stderr


@pytest.mark.slow
def test_a_branch_that_moves_hides_no_cached_file(hub, tiny, tmp_path):
    tokenmill("convert", tiny, "-q", "q8", "-o", tmp_path / "a.gguf")
    hub.files = dict.fromkeys(["a-Q4_K_M.gguf", "a-Q8_0.gguf"], (tmp_path / "a.gguf").read_bytes())
    assert "No files matched" not in hub.run("org/name:Q4_K_M").stderr
    hub.commit = "b" * 40
    assert hub.run("org/name:Q8_0").returncode == 0
    assert hub.run("org/name:Q4_K_M", HF_HUB_OFFLINE="1").returncode == 0


@pytest.mark.slow
def test_an_mlc_repository_and_mlcs_policies(hub, tiny, tmp_path):
    to_mlc(tiny, tmp_path / "mlc", "q4f16_1")
    needed = {path.name: path.read_bytes() for path in (tmp_path / "mlc").iterdir()}
    hub.files = needed | {"logs.txt": b"unneeded"}
    assert "READONLY" in hub.run("HF://org/name", MLC_DOWNLOAD_CACHE_POLICY="READONLY").stderr
    for policy, fetched in (("ON", set(needed)), ("READONLY", set()), ("REDO", set(needed))):
        assert hub.run("HF://org/name", MLC_DOWNLOAD_CACHE_POLICY=policy).returncode == 0
        assert downloads_of(hub) == fetched


def test_offline_mode_sends_nothing(hub):
    assert "offline mode is on" in hub.run("org/name", HF_HUB_OFFLINE="1").stderr
    assert hub.requests == []


def test_an_unknown_model_gets_one_line(hub):
    result = hub.run("org/other")
    assert result.returncode == 1
    assert "no such model" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("name", ["", "llama", "/no/such/folder", "./missing", "HF://a/b/c"])
def test_what_is_neither_a_folder_nor_a_hub_name(name):
    with pytest.raises(ModelLoadError, match="neither a URL nor a Hub name"):
        locate(name)


def test_an_adapters_template_and_settings_are_fetched(hub, tiny, tmp_path):
    folder = tmp_path / "adapter"
    make_adapter(tiny, folder)
    (folder / "chat_template.jinja").write_text("Q: {{ messages[0].content }} A:")
    (folder / "generation_config.json").write_text('{"max_new_tokens": 3, "min_new_tokens": 3}')
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()} | {"README.md": b"a"}
    # The cache begins as peft leaves it, with only the adapter's own two files.
    script = f"""
from huggingface_hub import hf_hub_download
from tokenmill import Engine
for name in ("adapter_config.json", "adapter_model.safetensors"):
    hf_hub_download("org/name", name)
with Engine({str(tiny)!r}, lora={{"tuned": "org/name"}}) as engine:
    messages = [{{"role": "user", "content": "Hello"}}]
    print(engine.tokenizer.decode(engine.conv_template.encode(messages, model="tuned")))
    print(engine.chat.completions.create(model="tuned", messages=messages).usage.completion_tokens)
"""
    result = hub.python("-c", script)
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines()[-2:] == ["Q: Hello A:", "3"]
    assert downloads_of(hub) == hub.files.keys() - {"README.md"}
