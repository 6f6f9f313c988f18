import pytest

from tests.support.browser import chromium, opened, reopened
from tests.support.checkpoints import SMOL
from tests.support.puppet import Puppet, tool_folder
from tests.support.servers import running_server, server_in_thread


@pytest.fixture(scope="session")
def smol_server(smol_folder):
    with running_server(SMOL, "--quantization", "q8") as server:
        yield server


@pytest.fixture(scope="module")
def server(tiny):
    flags = ["--served-model-name", "org/tiny", "--enable-tracing"]
    with running_server(tiny, *flags, "--overrides", "context_window_size=800;") as server:
        yield server


@pytest.fixture(scope="module")
def theatre(tiny, family_folder, tmp_path_factory):
    """A server whose model "puppet" writes what `theatre.will_write` was given."""
    folder = tool_folder(tiny, tmp_path_factory.mktemp("theatre") / "puppet")
    engine = {"speculative_mode": "disable", "verbose": False}  # A puppet has one row.
    entries = [
        {"name": "puppet", "model": str(folder), "engine": engine, "preload": True},
        {"name": "tiny", "model": str(tiny), "defaults": {"max_tokens": 8}},
        {"name": "seeing", "model": str(family_folder("llava")), "defaults": {"max_tokens": 8}},
        {"name": "embedder", "model": "sentence-transformers/all-MiniLM-L6-v2"},
        {"name": "reranker", "model": "cross-encoder/ms-marco-MiniLM-L6-v2"},
        {"name": "translator", "model": "google-t5/t5-small"},
        {
            "name": "classifier",
            "model": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        },
        {"name": "broken", "model": str(folder / "nothing")},
    ]
    with server_in_thread(entries) as server:
        server.puppet = Puppet(server.engine("puppet"))
        server.will_write = server.puppet.will_write
        yield server


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def shared_tab(browser):
    with browser.new_context(viewport={"width": 1000, "height": 640}) as context:
        yield context.new_page()


@pytest.fixture
def page(shared_tab, theatre):
    with reopened(shared_tab, theatre.url) as page:
        yield page


@pytest.fixture
def own_page(browser, theatre):
    with opened(browser, theatre.url) as page:
        yield page
