"""A user's day with the real commands. The release workflow runs it on each wheel.

It needs only the base package, so the model is made here, and the NumPy back end is the oracle.
"""

import json
import os
import re
import subprocess
import sys
import time

import httpx
import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.commands import tokenmill
from tests.support.hubs import local_hub
from tokenmill import Engine, EngineConfig
from tokenmill.server.child_process import PopenServer
from tokenmill.system import server_sockets

pytestmark = pytest.mark.slow

PROMPT = "Grüße, 世界"
MESSAGES = [{"role": "user", "content": PROMPT}]
GREEDY = ["--temperature", "0", "--max-tokens", "12"]
THREADS = ["--threads", "2"]
COMMAND = [sys.executable, "-m", "tokenmill"]
CONFIG = {
    "model_type": "llama",
    "vocab_size": 288,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "max_position_embeddings": 256,
    "tie_word_embeddings": False,
    "eos_token_id": 257,
}


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    home = tmp_path_factory.mktemp("user") / "Zoë 模型"
    home.mkdir()
    with pytest.MonkeyPatch.context() as patch:
        for name in ("TOKENMILL_HOME", "TOKENMILL_DATA_HOME", "OLLAMA_MODELS", "LLAMA_CACHE"):
            patch.setenv(name, str(home / name.lower()))
        patch.setenv("HF_HUB_CACHE", str(home / "hub"))
        patch.setenv("TOKENMILL_WEIGHTS", "map")
        patch.delenv("TOKENMILL_NO_SERVER", raising=False)
        patch.setattr(sys, "stdin", None)
        yield home


@pytest.fixture(scope="module")
def model(user):
    folder, random = user / "tiny", np.random.default_rng(0)
    folder.mkdir()
    layer = [f"self_attn.{name}_proj" for name in "qkvo"]
    layer += [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
    shapes = {f"model.layers.0.{name}": (256, 256) for name in layer}
    shapes |= dict.fromkeys(("model.embed_tokens", "lm_head"), (288, 256))
    weights = {name: random.normal(0, 0.1, shape) for name, shape in shapes.items()}
    for name in ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"):
        weights[f"model.{name}"] = np.ones(256)
    stored = {f"{name}.weight": value.astype(np.float32) for name, value in weights.items()}
    save_file(stored, folder / "model.safetensors")

    symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {symbol: index for index, symbol in enumerate([*symbols, "Gr"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("G", "r")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([f"<{number}>" for number in range(31)])
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for m in messages %}«{{ m.content }}»{% endfor %}"
    settings = {"chat_template": template, "eos_token": "<0>"}
    for name, content in {"config": CONFIG, "tokenizer_config": settings}.items():
        (folder / f"{name}.json").write_text(json.dumps(content, ensure_ascii=False), "utf-8")
    return folder


def reply(model, **options):
    with Engine(model, **options) as engine:
        answer = engine.chat.completions.create(messages=MESSAGES, temperature=0, max_tokens=12)
    return answer.choices[0].message.content


@pytest.fixture(scope="module")
def expected(model):
    text = reply(model, device="reference")
    assert not text.isascii()
    return text


def command(*arguments, stdin=b""):
    result = subprocess.run([*COMMAND, *map(str, arguments)], input=stdin, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout.decode(), result.stderr.decode()


def batch_lines(count, model):
    body = {"model": model, "messages": MESSAGES, "temperature": 0, "max_tokens": 12}
    rows = (
        {"custom_id": f"é{i}", "method": "POST", "url": "/v1/chat/completions", "body": body}
        for i in range(count)
    )
    return "".join(json.dumps(row, ensure_ascii=False) + "\r\n" for row in rows).encode()


def batch_answers(lines):
    bodies = [json.loads(line)["response"]["body"] for line in lines.splitlines()]
    return [body["choices"][0]["message"]["content"] for body in bodies]


def until(condition):
    deadline = time.monotonic() + 240
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return result


def test_run_and_chat_read_and_write_utf8(model, expected):
    typed = f"{PROMPT}\r\n".encode()
    assert command("run", model, *GREEDY, *THREADS, stdin=typed)[0] == expected + "\n"
    assert expected in command("chat", model, *GREEDY, *THREADS, stdin=typed)[0]


def test_a_converted_model_and_its_damaged_packed_file(model, user, caplog):
    file = user / "tiny q8.gguf"
    tokenmill("convert", model, "-q", "q8", "-o", file)
    earlier = set(user.glob("tokenmill_home/packed/*.bin"))
    first = reply(file, threads=2)
    assert first == reply(model, quantization="q8", threads=1)
    for entry in set(user.glob("tokenmill_home/packed/*.bin")) - earlier:
        with entry.open("r+b") as packed:
            packed.seek(4096)
            packed.write(b"damage")
    assert reply(file, threads=2) == first
    assert caplog.text.count("is damaged") == 1
    assert "cannot be saved" not in caplog.text


def test_pull_list_run_create_and_remove(model, expected, user, monkeypatch):
    with local_hub(user / "hub", monkeypatch) as hub:
        hub.add_folder("org/Tiny", model)
        tokenmill("pull", "org/Tiny")
        assert "org/Tiny" in tokenmill("list")
        tokenmill("cp", "org/Tiny", "team/helper:v2")
        tokenmill("rm", "org/Tiny")
        assert not any(user.glob("hub/models--*"))
        assert reply("team/helper:v2", threads=2) == expected
        tokenmill("rm", "team/helper:v2")
        assert "helper" not in tokenmill("list")


def test_a_batch_goes_on_from_its_results(model, expected, user):
    rows, results = user / "rows.jsonl", user / "results.jsonl"
    rows.write_bytes(batch_lines(3, "tiny"))
    tokenmill("batch", rows, "-m", model, "-o", results, *THREADS)
    results.write_bytes(results.read_bytes()[:-50])
    tokenmill("batch", rows, "-m", model, "-o", results, *THREADS)
    assert batch_answers(results.read_bytes()) == [expected] * 3


def test_two_ranks(model, expected):
    assert reply(model, threads=1, engine_config=EngineConfig(tensor_parallel_shards=2)) == expected


def test_a_child_server_ends_cleanly(model, expected):
    with PopenServer(model, port=0, threads=1) as server:
        body = {"messages": MESSAGES, "temperature": 0, "max_tokens": 12}
        answer = httpx.post(f"{server.base_url}/v1/chat/completions", json=body, timeout=60)
        process = server._process
    assert answer.json()["choices"][0]["message"]["content"] == expected
    assert process.returncode == 0


def test_a_server_answers_clients_jobs_and_its_users_commands(model, expected, user):
    log = user / "server.log"
    flags = [
        "--port",
        "0",
        "--api-key",
        "key",
        "--served-model-name",
        "tiny",
        "--kv-cache-dir",
        user / "kv",
    ]
    with log.open("wb") as output:
        server = subprocess.Popen([*COMMAND, "serve", model, *flags], stdout=output, stderr=output)

    def url():
        assert server.poll() is None, log.read_text("utf-8")
        return re.search(r"listening on (\S+)", log.read_text("utf-8"))

    try:
        key = {"Authorization": "Bearer key"}
        with httpx.Client(base_url=until(url)[1], headers=key, timeout=60) as http:
            assert "javascript" in http.get("/assets/app.js").headers["content-type"]
            upload = {"file": batch_lines(2, "tiny")}
            file = http.post("/v1/files", data={"purpose": "batch"}, files=upload).json()
            order = {"endpoint": "/v1/chat/completions", "completion_window": "24h"}
            job = http.post("/v1/batches", json=order | {"input_file_id": file["id"]}).json()
            done = until(lambda: http.get(f"/v1/batches/{job['id']}").json()["output_file_id"])
            assert batch_answers(http.get(f"/v1/files/{done}/content").content) == [expected] * 2

        answer, notices = command("run", model, PROMPT, *GREEDY)
        assert (answer, "runs on the server" in notices) == (expected + "\n", True)
        assert "tiny" in tokenmill("ps")
        if os.name == "nt":
            (path,) = server_sockets.socket_paths()
            with server_sockets.connect(path, 60).socket as without_secret:
                without_secret.sendall(b"GET /admin/server HTTP/1.1\r\nHost: localhost\r\n\r\n")
                assert without_secret.recv(100).startswith(b"HTTP/1.1 403")
    finally:
        server.kill()
        server.wait()
    assert "Traceback" not in log.read_text("utf-8")
    assert tokenmill("ps") == ""
