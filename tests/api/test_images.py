"""Images in conversations."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.checkpoints import quiet_engine
from tests.support.faults import core_of
from tests.support.images import about, data_url, file_of, noise
from tokenmill import BadRequestError, ContextLengthError, Engine, EngineConfig
from tokenmill.cli.chat_model import EngineModel
from tokenmill.cli.chat_session import ChatSession
from tokenmill.media import urls

OPTIONS = {"temperature": 0, "max_tokens": 4, "logprobs": True}


@pytest.fixture
def seeing(family_folder):
    config = EngineConfig(verbose=False)
    with Engine(
        family_folder("idefics3"), engine_config=config, allow_media_hosts=["127.0.0.1"]
    ) as engine:
        yield engine


def ask(engine, *parts, **options):
    return engine.chat.completions.create(messages=about(*parts), **OPTIONS | options)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        target = {
            "/near": "/picture",
            "/far": f"http://localhost:{self.server.server_port}/secret",
            "/loop": "/loop",
        }.get(self.path)
        self.send_response(302 if target else 200 if self.path == "/picture" else 404)
        self.send_header("Location", target or "")
        self.end_headers()
        self.wfile.write(file_of(noise(0)))

    def log_message(self, *arguments):
        pass


@pytest.fixture
def site():
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.paths, server.url = [], f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_images_take_part_in_the_prefix_key_and_cached_ones_are_not_encoded(seeing, monkeypatch):
    first = ask(seeing, "See", noise(0), "this")
    other = ask(seeing, "See", noise(1), "this")
    assert other.choices != first.choices
    assert other.usage.prompt_tokens == first.usage.prompt_tokens
    assert other.usage.prompt_tokens_details.cached_tokens < 20
    monkeypatch.setattr(core_of(seeing)._executor, "encode", None)
    again = ask(seeing, "See", noise(0), "this")
    assert again.choices == first.choices
    assert again.usage.prompt_tokens_details.cached_tokens == first.usage.prompt_tokens - 1


def test_several_images_and_choices(seeing):
    reply = ask(seeing, noise(0), "and", noise(1), n=3, repetition_penalty=1.2)
    assert len({choice.logprobs.model_dump_json() for choice in reply.choices}) == 1
    assert (
        reply.choices[0].logprobs
        != ask(seeing, noise(1), "and", noise(0), repetition_penalty=1.2).choices[0].logprobs
    )


def test_text_that_spells_the_image_token_is_text(seeing):
    assert (
        ask(seeing, noise(0), "<image>").usage.prompt_tokens
        > ask(seeing, noise(0)).usage.prompt_tokens + 1
    )


def test_an_abort_drops_the_images_that_wait(seeing):
    seeing.chat.completions.create(messages=about(noise(3), noise(4)), stream=True).close()
    assert ask(seeing, noise(3)).choices
    assert not core_of(seeing)._encoder.has_work


def test_urls_are_fetched_only_from_allowed_hosts(seeing, site, family_folder, monkeypatch):
    assert ask(seeing, f"{site.url}/near").choices == ask(seeing, noise(0)).choices
    for path, message in (
        ("far", "'localhost', which is not among"),
        ("loop", "redirected"),
        ("none", "404"),
    ):
        with pytest.raises(BadRequestError, match=message):
            ask(seeing, f"{site.url}/{path}")
    assert "/secret" not in site.paths
    monkeypatch.setattr(urls, "MAX_IMAGE_BYTES", 1000)
    for source in (f"{site.url}/picture", noise(0)):
        with pytest.raises(BadRequestError, match="over the limit of 1000 bytes"):
            ask(seeing, source)
    site.paths.clear()
    with (
        quiet_engine(family_folder("llava")) as closed,
        pytest.raises(BadRequestError, match="Send a data URL"),
    ):
        ask(closed, f"{site.url}/picture")
    assert site.paths == []


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("file:///picture.png", "must be a data, http or https URL"),
        ("data:image/png;base64,@@@", "not valid base64"),
        (data_url(b"text"), "is not an image"),
        (data_url(file_of(noise(0))[:200]), "is damaged"),
    ],
    ids=range(4),
)
def test_a_bad_image_is_named(seeing, url, message):
    with pytest.raises(BadRequestError, match=message) as caught:
        ask(seeing, "See", url)
    assert caught.value.param == "messages[0].content[1].image_url"


def test_what_cannot_be_done_with_images(seeing, engine):
    with pytest.raises(BadRequestError, match="takes no images"):
        ask(engine, noise(0))
    with pytest.raises(ContextLengthError):
        ask(seeing, *[noise(0)] * 20)
    with pytest.raises(BadRequestError, match="no log probabilities"):
        ask(seeing, noise(0), prompt_logprobs=1)


def test_the_chat_sends_a_picture_with_the_next_message(seeing, tmp_path, capsys):
    noise(0).save(tmp_path / "my picture.png")
    (tmp_path / "notes.png").write_text("text")
    session = ChatSession(EngineModel(seeing), None, {"max_tokens": 4, "temperature": 0})
    for line in (
        "/image missing.png",
        f"/image {tmp_path}/notes.png",
        f"/image '{tmp_path}/my picture.png'",
        "this",
    ):
        session.handle(line)
    output, notices = capsys.readouterr()
    assert "'missing.png' is not a file" in notices
    assert "notes.png is not an image" in notices
    assert output == ask(seeing, noise(0), "this").choices[0].message.content + "\n"
