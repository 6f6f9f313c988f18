"""The web page's Models view, on a library of its own and a hub on loopback."""

import contextlib
import threading

import pytest
from playwright.sync_api import expect

from tests.support.browser import reopened, serious_findings
from tests.support.hubs import local_hub
from tests.support.servers import serving_in_thread
from tokenmill.catalog import library
from tokenmill.cli.served_models import served_models
from tokenmill.server.settings import ServerSettings


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    homes = ("HOME", "TOKENMILL_HOME", "TOKENMILL_DATA_HOME", "XDG_CACHE_HOME")
    for name in (*homes, "OLLAMA_MODELS", "LLAMA_CACHE"):
        monkeypatch.setenv(name, str(tmp_path / name))
    with local_hub(tmp_path / "hub", monkeypatch) as hub:
        hub.add_folder("org/plain", tiny)
        yield hub


@contextlib.contextmanager
def library_server(**settings):
    models = served_models([], {"engine": {"verbose": False}}, {}, ServerSettings(**settings))
    with serving_in_thread(models, **settings) as server:
        yield server


def pull(page, name):
    page.get_by_label("Model to pull").fill(name)
    page.keyboard.press("Enter")
    return page.get_by_label(f"Download of {name}")


def test_pull_load_unload_and_delete(shared_tab, hub, monkeypatch):
    may_finish, real_pull = threading.Event(), library.pull

    def slow_pull(name, report, **options):
        def held(file, done, total):
            report(file, done, total)
            if file.endswith(".safetensors"):
                may_finish.wait(60)

        return real_pull(name, held, **options)

    monkeypatch.setattr(library, "pull", slow_pull)
    with library_server() as server, reopened(shared_tab, f"{server.url}/#models") as page:
        page.get_by_label("Model to pull").fill("org/plain")
        page.get_by_role("button", name="Does it fit?").click()
        expect(page.get_by_role("row", name="as stored")).to_contain_text("BYes")
        assert not library.list_models()
        expect(pull(page, "org/absent").get_by_role("alert")).to_contain_text("org/absent")
        download = pull(page, "org/plain")
        expect(download.get_by_role("progressbar")).to_be_visible()
        may_finish.set()
        expect(download).to_contain_text("It is in the library")
        model = page.get_by_role("listitem", name="org/plain", exact=True)
        expect(model).to_contain_text("B on disk")
        expect(model).to_contain_text("Fits, with about")

        model.get_by_role("button", name="Load").click()
        expect(model.locator(".state")).to_have_text("ready")
        expect(model).not_to_contain_text("about")
        assert not serious_findings(page)
        page.keyboard.press("Enter")
        expect(model.locator(".state")).to_have_text("unloaded")

        server.service.models._budget.for_models = 1000
        page.reload()
        expect(model).to_contain_text("Does not fit")
        model.get_by_role("button", name="Delete").click()
        page.keyboard.press("Escape")
        assert len(library.list_models()) == 1
        model.get_by_role("button", name="Delete").click()
        page.get_by_role("dialog").get_by_role("button", name="Delete").click()
        expect(model).to_have_count(0)
        assert not library.list_models()


def test_changes_need_the_rights_that_the_routes_ask_for(shared_tab, hub):
    with library_server(admin_key="root") as server, reopened(shared_tab, server.url) as page:
        page.get_by_role("link", name="Models", exact=True).first.click()
        page.get_by_label("Admin key").fill("wrong")
        expect(pull(page, "org/plain")).to_contain_text("does not accept this admin key")
        page.get_by_label("Admin key").fill("root")
        expect(pull(page, "org/plain")).to_contain_text("It is in the library")
        assert "root" not in page.evaluate("JSON.stringify([localStorage, sessionStorage])")

    shared_tab.set_extra_http_headers({"X-Forwarded-For": "127.0.0.1"})
    with library_server() as server, reopened(shared_tab, f"{server.url}/#models") as page:
        expect(page.get_by_text("Start the server with --admin-key")).to_be_visible()
        expect(page.get_by_role("button", name="Load org/plain")).to_be_visible()
        expect(page.get_by_role("button", name="Delete")).to_have_count(0)
        expect(page.get_by_label("Model to pull")).to_have_count(0)
    shared_tab.set_extra_http_headers({})


def test_a_fit_is_judged_by_the_budget_and_only_for_a_name_on_the_hub(hub, tiny):
    with library_server(admin_key="root") as server:

        def fit_of(name, key="root"):
            headers = {"Authorization": f"Bearer {key}"}
            return server.http.post("/library/fit", json={"model": name}, headers=headers)

        choices = fit_of("org/plain").json()["choices"]
        assert choices[0]["file_bytes"] == (tiny / "model.safetensors").stat().st_size
        server.service.models._budget.for_models = choices[-1]["memory_bytes"] - 1
        fits = [choice["fits"] for choice in fit_of("org/plain").json()["choices"]]
        assert (fits[0], fits[-1]) == (True, False)
        assert fit_of("org/plain", key="wrong").status_code == 401
        assert fit_of(str(tiny)).status_code == 404
        assert "not a Hugging Face model" in fit_of(f"{hub.url}/a.gguf").text
        assert "org/absent" in fit_of("org/absent").json()["error"]["message"]


def test_another_site_cannot_drive_the_view_or_its_routes(hub):
    library.pull("org/plain")
    body, foreign = {"model": "org/plain"}, {"Origin": "https://site.example"}
    with library_server() as server:
        for method, path in [
            ("GET", "/library"),
            ("POST", "/library/fit"),
            ("POST", "/api/generate"),
            ("POST", "/api/pull"),
            ("DELETE", "/api/delete"),
        ]:
            assert server.http.request(method, path, json=body, headers=foreign).status_code == 403
        assert "frame-ancestors 'none'" in server.http.get("/").headers["content-security-policy"]
        assert server.http.get("/status").json()["models"][0]["state"] == "unloaded"
