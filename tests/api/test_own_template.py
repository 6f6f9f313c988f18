"""The option `chat_template`."""

import pytest

from tests.support.checkpoints import HELLO, edit_json, quiet_engine
from tests.support.puppet import Puppet
from tokenmill import BadRequestError, ConfigError


def test_a_model_without_a_template_chats_with_the_given_one(tiny_copy, tmp_path):
    (tiny_copy / "chat_template.jinja").unlink(missing_ok=True)
    edit_json(tiny_copy / "tokenizer_config.json", chat_template=None)
    with quiet_engine(tiny_copy) as engine, pytest.raises(BadRequestError, match="--chat-template"):
        engine.chat.completions.create(messages=HELLO)

    path = tmp_path / "own.jinja"
    path.write_text("{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[bot]")
    with quiet_engine(tiny_copy, chat_template=path, speculative_mode="disable") as engine:
        puppet = Puppet(engine)
        engine.chat.completions.create(messages=[{"role": "user", "content": "Hi"}])
    assert puppet.prompt == "[user]Hi[bot]"


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (None, "cannot be read: No such file"),
        (b"KEY=secret", "is not a Jinja template"),
        (b"{{ range .Messages }}{{ .Content }}{{ end }}", "Ollama's templates are in Go"),
        (b"{% for m in messages %}{{ m }}", "is not a valid Jinja template"),
        (b"{{ messages }}\xff", "is not a valid Jinja template"),
        (b"{{ messages }}" + b" " * 2**20, "has more than"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_refused_at_the_start(tiny, tmp_path, content, problem):
    if content is not None:
        (tmp_path / "own.jinja").write_bytes(content)
    with pytest.raises(ConfigError, match=problem):
        quiet_engine(tiny, chat_template=tmp_path / "own.jinja")
