"""The schema, the seed and the pictures of `run`, in its own process and through a server."""

import json

import pytest

from tests.support.checkpoints import quiet_engine
from tests.support.commands import tokenmill
from tests.support.images import data_url, noise
from tests.support.servers import running_server
from tokenmill import BadRequestError, GenerationError

SCHEMA = {
    "type": "object",
    "properties": {"pet": {"enum": ["cat", "dog"]}},
    "required": ["pet"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def model(family_folder):
    return family_folder("llava")


@pytest.fixture(scope="module")
def server(model):
    with running_server(model) as server:
        yield server


@pytest.fixture(params=["here", "server"])
def run(request, server, model, monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", None)
    if request.param == "server":
        monkeypatch.delenv("TOKENMILL_NO_SERVER")

    def run(*arguments):
        answer = tokenmill("run", model, *arguments)
        assert (server.url in capsys.readouterr().err) == (request.param == "server")
        return answer.removesuffix("\n")

    return run


def test_the_answer_is_that_of_the_same_request_in_python(run, model, tmp_path):
    pictures = [noise(0), noise(1)]
    for number, picture in enumerate(pictures):
        picture.save(tmp_path / f"{number}.png")
    parts = [{"type": "image_url", "image_url": {"url": data_url(one)}} for one in pictures]
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "Hi"}]}]
    with quiet_engine(model) as engine:
        reply = engine.chat.completions.create(messages=messages, seed=7, max_tokens=24)
    flags = ["Hi", "--max-tokens", 24, "--seed"]
    answer = run(*flags, 7, "--image", "0.png", "--image", "1.png")
    assert answer == reply.choices[0].message.content
    assert answer != run(*flags, 8, "--image", "0.png", "--image", "1.png")
    assert answer != run(*flags, 7)


def test_a_schema_is_a_file_or_text(run, tmp_path):
    (tmp_path / "pet.json").write_text(json.dumps(SCHEMA, indent=2), "utf-8-sig", newline="\r\n")
    wrapped = {"type": "json_schema", "json_schema": {"name": "pet", "schema": SCHEMA}}
    for schema in ("pet.json", json.dumps(wrapped)):
        assert json.loads(run("Hi", "--schema", schema)) in ({"pet": "cat"}, {"pet": "dog"})
    with pytest.raises(GenerationError, match="incomplete"):
        run("Hi", "--schema", "pet.json", "--max-tokens", 2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--schema", "gone.json"], "^gone.json cannot be read: No such file"),
        (["--schema", "{'type': 1}"], "^--schema is not valid JSON"),
        (["--schema", '{"pet": "string"}'], "^--schema is not a JSON Schema"),
        (["--schema", '{"type": "text"}'], "^--schema"),
        (["--image", "gone.png"], "^gone.png cannot be read"),
        (["--system", "Look.", "--image", "notes.txt"], "^notes.txt"),
    ],
)
def test_an_error_names_what_the_user_gave(run, tmp_path, flags, message):
    (tmp_path / "notes.txt").write_text("No picture.")
    with pytest.raises(BadRequestError, match=message):
        run("Hi", *flags)
