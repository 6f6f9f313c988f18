"""What the operator gave in confidence stays out of answers and saved settings."""

import json

import httpx
import pytest

from tests.support.clusters import ADMIN
from tests.support.servers import server_in_thread
from tokenmill import ConfigError, Engine, EngineConfig, PopenServer
from tokenmill.catalog.reading import read_entries


def test_only_the_admin_and_the_log_learn_why_a_model_failed(tmp_path, caplog):
    entry = {"name": "broken", "model": str(tmp_path / "private place")}
    chat = {"model": "broken", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    with server_in_thread([entry], admin_key="root") as server:
        for path, body in [
            ("/v1/chat/completions", chat),
            ("/v1/chat/completions", chat | {"stream": True}),
            ("/v1/messages", chat),
            ("/v1/responses", {"model": "broken", "input": "Hi", "stream": True}),
            ("/api/chat", chat),
            ("/api/show", {"model": "broken"}),
            ("/api/v1/default/broken/run/predict", {"prompt": "Hi"}),
        ]:
            answer = server.http.post(path, json=body).text
            assert "broken cannot be loaded" in answer
            assert "private place" not in answer
        (status,) = server.http.get("/status").json()["models"]
        assert status["error"] == "broken cannot be loaded. The server's log has the cause."
        answer = server.http.post("/admin/load", json={"model": "broken"}, headers=ADMIN)
        assert "private place" in answer.text
    assert "private place" in caplog.text


def test_metadata_holds_only_what_describes_the_model(tmp_path):
    url = "https://me:sesame@example.org/a.git?signature=sesame"
    loading = {"from_pretrained_kwargs": {"cache_dir": "/sesame", "api_key": "sesame"}}
    model = {
        "model_id": url,
        "model_url": url,
        "model_task": "text-generation",
        "initialization": {"hf_model_id": url, "initializer": loading},
        "generation": {"max_batch_size": 2, "prompt_format": "sesame {instruction}"},
    }
    actors = {"ray_actor_options": {"resources": {"sesame": 1}}}
    file = tmp_path / "a.yaml"
    file.write_text(json.dumps({"model_conf": model, "deployment_config": actors}))
    (entry,) = read_entries([file])
    assert (entry.model, entry.name) == (url, "https://example.org/a.git")
    assert entry.predict.metadata == {
        "model_conf": {
            "model_id": entry.name,
            "model_url": entry.name,
            "model_task": "text-generation",
            "generation": {"max_batch_size": 2},
        }
    }


@pytest.mark.parametrize(
    "fields",
    [
        {"kv_cache_url": "redis://:sesame@127.0.0.1:1/0"},
        {"kv_cache_url": "rediss://me:ses@sesame@127.0.0.1:1/0"},
        {"kv_cache_url": "redis://:a/sesame@127.0.0.1:1/0"},
        {"kv_cache_url": "unix:///no/redis?db=1&password=sesame"},
        {"model": "https://sesame@127.0.0.1:1/a.git"},
        {"additional_models": [["https://127.0.0.1:1/a.gguf?signature=sesame", None]]},
    ],
)
def test_asjson_hides_credentials_and_their_loss_is_noticed(fields, tmp_path):
    config = EngineConfig(**{"model": str(tmp_path)} | fields)
    assert "sesame" not in config.asjson()
    assert EngineConfig.from_json(config.asjson(with_secrets=True)) == config
    hidden = EngineConfig.from_json(config.asjson())
    with pytest.raises(ConfigError, match="with_secrets=True"):
        Engine(hidden.model, engine_config=hidden)


def test_asjson_keeps_urls_without_credentials():
    config = EngineConfig(model="ssh://git@host:22/a.git@v1", kv_cache_url="unix:///redis?db=1")
    assert EngineConfig.from_json(config.asjson()) == config


def test_a_child_server_takes_the_keys_of_the_environment(tiny, monkeypatch):
    monkeypatch.setenv("TOKENMILL_API_KEY", "user")
    monkeypatch.setenv("TOKENMILL_ADMIN_KEY", "root")
    with PopenServer(tiny, port=0) as server, httpx.Client(base_url=server.base_url) as http:
        assert http.get("/v1/models").status_code == 401
        assert http.get("/v1/models", headers={"x-api-key": "user"}).status_code == 200
        assert http.post("/admin/load", json={}, headers=ADMIN).status_code == 200


def test_a_child_server_is_given_the_redis_password():
    url = "redis://:sesame@127.0.0.1:1/0"
    server = PopenServer("a", engine_config=EngineConfig(kv_cache_url=url))
    assert json.loads(server._order)["entry"]["engine"]["kv_cache_url"] == url
