"""A server whose models come and go."""

import gc
import shutil
import threading

from tests.support.faults import wait_until
from tests.support.servers import bearer, server_in_thread
from tokenmill.server.registry import local

BODY = {"model": "a", "prompt": [5], "max_tokens": 1}


def unload(server, name):
    reply = server.http.post("/admin/unload", json={"model": name}, headers=bearer("admin"))
    reply.raise_for_status()


def test_health_fails_until_the_lone_model_loads_again(tiny, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny, tmp_path / "model")
    entry = {"name": "a", "model": str(folder), "preload": True}
    with server_in_thread([entry], admin_key="admin") as server:
        unload(server, "a")
        assert server.http.get("/health").status_code == 200
        folder.rename(tmp_path / "away")
        assert server.http.post("/v1/completions", json=BODY).status_code == 503
        health = server.http.get("/health")
        assert (health.status_code, health.json()["error"]["code"]) == (503, "model_load_failed")
        assert str(tmp_path) not in health.text
        monkeypatch.setattr(local, "_SECONDS_BEFORE_RETRY", 0)
        assert {server.http.get("/health").status_code for _ in range(10)} == {503}
        (tmp_path / "away").rename(folder)
        wait_until(lambda: server.http.get("/health").status_code == 200)
        assert server.http.post("/v1/completions", json=BODY).status_code == 200


def test_one_broken_model_of_two_leaves_the_server_healthy(tiny, tmp_path):
    entries = [{"name": "a", "model": str(tmp_path)}, {"name": "b", "model": str(tiny)}]
    with server_in_thread(entries) as server:
        assert server.http.post("/v1/completions", json=BODY).status_code == 503
        assert server.http.get("/health").status_code == 200


def test_an_unload_beside_other_models_collects_only_recent_objects(tiny, monkeypatch):
    entries = [{"name": name, "model": str(tiny), "preload": True} for name in "ab"]
    collections, is_frozen = [], [False]
    monkeypatch.setattr(gc, "freeze", lambda: is_frozen.append(True))
    monkeypatch.setattr(gc, "unfreeze", lambda: is_frozen.append(False))

    def collect(generation=2, real_collect=gc.collect):
        if generation == 2:
            collections.append((threading.current_thread().name, is_frozen[-1]))
        real_collect(generation)

    with server_in_thread(entries, admin_key="admin") as server:
        monkeypatch.setattr(gc, "collect", collect)
        unload(server, "a")
        assert collections == [("tokenmill-loader", True)]
