"""A custom tool's grammar binds its input, as a JSON string and as the bare text of a tag."""

import re

import pytest

from tests.text.test_real_templates import CODER, QWEN, bench_of
from tokenmill.frontend.custom_tools import custom_tool, has_unenforced_grammar
from tokenmill.text.grammar.lark_regex import to_regex
from tokenmill.text.tool_formats.known import write_calls

# It has the constructs of the grammar that Codex sends for its patches.
PATCH = r"""
start: opening change+ "*** End" LF?   // The last line break is optional.
opening: "*** Begin" LF
change: "*** Add: " filename LF line+ -> add
      | "*** Delete: " filename LF
filename: /(.+)/
line: ("+" | "-") /(.*)/ LF

%import common.LF
"""


@pytest.mark.parametrize("name", [QWEN, CODER])
@pytest.mark.parametrize(
    ("syntax", "definition", "valid", "invalid"),
    [
        ("regex", r'^say "\w+"\$$', 'say "hi"$', 'say "hi"$ now'),
        ("regex", "a|bc", "bc", "abc"),
        ("lark", PATCH, '*** Begin\n*** Add: a/b\n+"北\\"\n+\n*** End', "*** Begin\n*** End"),
    ],
)
def test_only_inputs_of_the_grammar_pass(name, syntax, definition, valid, invalid):
    bench, grammar = bench_of(name), {"syntax": syntax, "definition": definition}
    tool = {"type": "custom", "custom": {"name": "run", "format": {"grammar": grammar}}}
    form = bench.form("off", [tool])

    def call(text):
        return write_calls(form.call_formats[0], [{"name": "run", "arguments": {"input": text}}])

    assert bench.allows(form, call(valid))
    assert bench.read(form, call(valid))[2] == [("run", {"input": valid})]
    assert not bench.allows(form, call(invalid))


@pytest.mark.parametrize(
    ("grammar", "valid", "invalid"),
    [
        ('start: "a".."c" ~ 2..3 ["."]', ["ab", "abc."], ["a", "abca", "abx"]),
        ('?start: "on"i | /of+/i\n  | "#" "//"', ["ON", "oFF", "#//"], ["#", "o"]),
        ('start: A{2} "é+"\nA.2: "a" | "bb"', ["abbé+"], ["aé+", "aaéé"]),
        ("%import common (INT, WS)\nstart: INT (WS INT)*", ["1 \n23"], ["1 ", "1.5"]),
        (r'start: "\"\\\n" /\/+/', ['"\\\n//'], ['"\\\n']),
    ],
)
def test_larks_constructs(grammar, valid, invalid):
    regex = re.compile(to_regex(grammar))
    assert [text for text in valid + invalid if regex.fullmatch(text)] == valid


DOUBLING = "\n".join(f"r{n}: r{n + 1} r{n + 1}" for n in range(40))


@pytest.mark.parametrize(
    ("syntax", "definition", "cause"),
    [
        ("lark", 'start: "(" start? ")"', "start is recursive"),
        ("lark", 'start: "a" "b"\n%ignore " "', "%ignore is not supported"),
        ("lark", "start: word", "word is not defined"),
        ("lark", f'start: r0\n{DOUBLING}\nr40: "a"', "too large"),
        ("regex", "(?=a)b", "pattern"),
        ("peg", "a", "neither lark nor regex"),
    ],
    ids=range(6),
)
def test_a_grammar_that_cannot_be_enforced_is_reported(syntax, definition, cause, caplog):
    tool = custom_tool("run", None, {"syntax": syntax, "definition": definition})
    assert has_unenforced_grammar(tool)
    assert cause in caplog.text
    assert definition in tool.for_template()["function"]["description"]
