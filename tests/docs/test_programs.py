"""The examples and the README's code, with a smaller model of the same family."""

import re
import shlex
import sys
from pathlib import Path

import pytest

from tests.support.commands import tokenmill
from tests.support.servers import running_server

ROOT = Path(__file__).parents[2]
OUTPUTS = {
    "batch.py": r"France: .*Paris.*\nJapan: .*Tokyo",
    "retrieval.py": r"Passage: Visitors park behind.*\nAnswer: \w",
    "streaming.py": r"(?s)sky.*\n\d+ tokens a second",
    "structured_output.py": r"Person\(name='Ada Lovelace', age=36\)",
    "tool_loop.py": r'get_temperature\({"city": "\w+"}\) -> It is (-?\d+) .*\n.* \1 degrees',
}


def with_small_model(path):
    return path.read_text("utf-8").replace("SmolLM2-360M", "SmolLM2-135M")


def readme_blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", with_small_model(ROOT / "README.md"), re.S)


def readme_command(name):
    lines = "".join(readme_blocks("sh")).splitlines()
    (line,) = (line for line in lines if line.startswith(f"tokenmill {name} "))
    return shlex.split(line, comments=True)[1:]


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example(path, capsys):
    exec(with_small_model(path), {"__name__": "__main__"})
    assert re.search(OUTPUTS[path.name], capsys.readouterr().out)


def test_the_readme_uses_the_engine(capsys):
    (program,) = (code for code in readme_blocks("python") if "Engine" in code)
    exec(program, {})
    assert len(capsys.readouterr().out.split()) > 3


def test_the_readme_chats(tmp_path, monkeypatch):
    (tmp_path / "typed").write_text("/set temperature=0;max_tokens=9\nThe capital of France?\n")
    with (tmp_path / "typed").open() as typed:
        monkeypatch.setattr(sys, "stdin", typed)
        assert "Paris" in tokenmill(*readme_command("chat"))


def test_the_readme_serves_and_calls(capsys):
    (program,) = (code for code in readme_blocks("python") if "openai" in code)
    with running_server(*readme_command("serve")[1:]) as server:
        exec(program.replace("http://127.0.0.1:8000", server.url), {})
    assert capsys.readouterr().out.strip()
