"""llm-inference's routes, which a single server has too, and the client that uses them."""

import json

import pytest

from tests.support.clusters import ADMIN
from tests.support.commands import tokenmill
from tests.support.puppet import Puppet, tool_folder
from tests.support.servers import server_in_thread
from tokenmill import Client, ConfigError, ServerError

BASE = "/api/v1/shop/org--some--name"
AWKWARD = 'Say "hi" {instruction} \\ }'


@pytest.fixture(scope="module")
def shop(tiny, tmp_path_factory):
    folder = tool_folder(tiny, tmp_path_factory.mktemp("shop") / "puppet")
    format = (
        '[{{"role": "system", "content": "S"}}, {{"role": "user", "content": "{instruction}"}}]'
    )
    predict = {"app": "shop", "prompt_format": format, "max_input_words": 8}
    entry = {"name": "org/some--name", "model": str(folder), "predict": predict, "preload": True}
    entry["engine"] = {"speculative_mode": "disable", "max_num_sequence": 1}
    plain = {"name": "plain", "model": str(tiny), "defaults": {"max_tokens": 3, "min_tokens": 3}}
    with server_in_thread([entry, plain], admin_key="root") as server:
        server.puppet = Puppet(server.engine("org/some--name"))
        server.puppet.will_write("One, two.")
        yield server


def test_a_prompt_cannot_break_its_format_and_is_not_echoed(shop):
    (result,) = shop.http.post(f"{BASE}/run/predict", json={"prompt": {"prompt": AWKWARD}}).json()
    assert f"system:S<|im_end|><|im_start|>user:{AWKWARD}<|im_end|>" in shop.puppet.prompt
    assert result["generated_text"] == "One, two."
    assert result["num_total_tokens"] == result["num_input_tokens"] + result["num_generated_tokens"]
    assert 0 < result["generation_time"] <= result["total_time"]
    streamed = shop.http.post(f"{BASE}/run/stream", json={"prompt": AWKWARD, "stop": ","})
    assert (shop.puppet.prompt, streamed.text) == (AWKWARD, "One")


def test_several_prompts_may_have_one_request_id(shop):
    body = {"prompt": list("abcdefgh"), "request_id": "mine", "max_tokens": 20, "min_tokens": 20}
    response = shop.http.post("/api/v1/default/plain/run/predict", json=body)
    assert response.status_code == 200, response.text
    assert [result["num_generated_tokens"] for result in response.json()] == [20] * 8


def test_listing_and_refusals(shop):
    assert shop.http.get("/api/v1/shop/models").json() == ["org/some--name"]
    assert "org/some--name" in shop.http.get(f"{BASE}/metadata").text
    for path, body, cause in [
        (BASE, {"prompt": "a " * 9}, "max_input_words is 8"),
        (BASE, {"prompt": "a", "n": 2}, "n is not supported"),
        (BASE, {}, "prompt: Field required"),
        ("/api/v1/other/plain", {"prompt": "a"}, "has no model 'plain'"),
    ]:
        assert cause in shop.http.post(f"{path}/run/predict", json=body).json()["error"]


def test_an_applications_chat_has_openais_errors(shop):
    body = {"messages": [{"role": "user", "content": "a b " * 900}], "stream": True}
    error = shop.http.post(f"{BASE}/chat/completions", json=body).json()["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", "messages")


def test_applications_are_managed_behind_the_admin_key(shop):
    def call(verb, body=None, method="POST", headers=ADMIN):
        headers = headers | {"user-name": "default"}
        return shop.http.request(method, f"/api/{verb}_serving", json=body, headers=headers)

    workers = {"num_workers": 1, "num_gpus_per_worker": 0}
    spec = {"model_id": "facebook/opt-125m", "model_task": "text-generation", "is_oob": False}
    spec |= {"model_revision": "main", "scaling_config": workers}
    app = "default-d2b9814399fd"
    for verb in ("start", "list", "update", "stop"):
        assert call(verb, spec, headers={}).status_code == 401
    assert list(call("start", [spec]).json()) == [app]
    listed = call("list", {"model_id": "facebook/opt-125m"}, "GET").json()
    assert listed[app]["url"] == {spec["model_id"]: f"/api/v1/{app}/facebook--opt-125m/run/predict"}
    assert call("stop", spec).json() == {"Stopped Serving": ["facebook/opt-125m"]}
    assert list(call("list", method="GET").json()) == ["default"]


def test_updating_an_application(shop, tiny):
    spec = {"model_id": str(tiny), "scaling_config": {"num_gpus_per_worker": 0}}
    url = shop.http.post("/api/update_serving", json={"model": spec}, headers=ADMIN).json()["url"]
    results = shop.http.post(url, json={"prompt": ["a", "b"], "max_tokens": 2}).json()
    assert [result["num_generated_tokens_batch"] for result in results] == [4, 4]


def test_the_client(shop, tiny):
    with Client(shop.url, "root") as client:
        (added,) = client.deploy({"name": "a/b", "model": str(tiny), "defaults": {"seed": 1}})
        (result,) = client.predict("a/b", "Hello", max_tokens=4)
        assert (added.state, result.num_generated_tokens) == ("ready", 4)
        assert "".join(client.stream("a/b", "Hello", max_tokens=4)) == result.generated_text
        client.stop("a/b")
        with pytest.raises(ServerError, match="has no model") as caught:
            list(client.stream("a/b", "Hello"))
        assert caught.value.status == 404


def test_the_predict_command_loses_no_earlier_results(shop, tmp_path, monkeypatch):
    def predict(prompt, *flags):
        tokenmill("predict", "--url", shop.url, "-m", "plain", "-p", prompt, *flags)
        return {path.name: list(json.loads(path.read_text())) for path in tmp_path.iterdir()}

    monkeypatch.chdir(tmp_path)
    first, second, third = (f"tokenmill-output{number}.json" for number in ("", "-2", "-3"))
    predict("a")
    assert predict("b") == {first: ["a"], second: ["b"]}
    with pytest.raises(ConfigError, match="exists. --force replaces it"):
        predict("c", "-o", first)
    with pytest.raises(ConfigError, match="exists. --force replaces it"):
        tokenmill("bench", shop.url, "-o", first)
    assert predict("d", "-o", first, "--force") == {first: ["d"], second: ["b"]}
    failed = predict("e", "-o", first, "--force", "-m", "missing")
    assert failed == {first: ["d"], second: ["b"], third: ["e"]}


def test_the_predict_command_says_that_the_url_overrides_the_port(shop, tmp_path, capsys):
    flags = ["--url", shop.url, "--port", 1, "-o", tmp_path / "out.json"]
    tokenmill("predict", "-m", "plain", "-p", "Hi", *flags)
    assert "--port has no effect beside --url" in capsys.readouterr().err


def test_the_predict_command_keeps_results_beside_failures(shop, tmp_path):
    prompts, output = tmp_path / "prompts.txt", tmp_path / "out.json"
    prompts.write_bytes("One\r\nline more\r\n ---- \r\n\r\nTwo\r\n----\r\n".encode("utf-8-sig"))
    flags = ["--url", shop.url, "--prompt-file", prompts, "-p", "Zero", "-o", output]
    tokenmill("predict", "-m", "plain", "-m", "missing", *flags)
    saved = json.loads(output.read_text())
    assert list(saved) == ["Zero", "One\nline more", "Two"]
    answered, failed = saved["Two"]
    assert answered["stats"]["num_generated_tokens"] == 3
    assert "has no model" in failed["error"]
