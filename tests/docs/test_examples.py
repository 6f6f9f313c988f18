"""The programs in examples/, with a smaller model of the same family."""

import re

import pytest

from tests.support.manual import ROOT, with_small_model

OUTPUTS = {
    "batch.py": r"France: .*Paris.*\nJapan: .*Tokyo",
    "retrieval.py": r"Passage: Visitors park behind.*\nAnswer: \w",
    "streaming.py": r"(?s)sky.*\n\d+ tokens a second",
    "structured_output.py": r"Person\(name='Ada Lovelace', age=36\)",
    "tool_loop.py": r'get_temperature\({"city": "\w+"}\) -> It is (-?\d+) .*\n.* \1 degrees',
}


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example(path, capsys):
    exec(with_small_model(path.read_text("utf-8")), {"__name__": "__main__"})
    assert re.search(OUTPUTS[path.name], capsys.readouterr().out)
