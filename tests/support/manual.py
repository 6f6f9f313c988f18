"""The manual's pages, their code blocks, and the comments that say how to test a block."""

import re
import shlex
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
KEYWORDS = {"background", "restart", "file", "prints", "input", "before", "needs", "output"}

_COMMENT = r"^ *<!-- test: (\w+) ?(.*?) ?-->\n+"
_BLOCK = re.compile(
    rf"(?P<comments>(?:{_COMMENT})*)^ *```(?P<language>\w*)\n(?P<code>(?:.*\n)*?) *```$", re.M
)


@dataclass(frozen=True)
class Block:
    place: str
    language: str
    code: str
    comments: dict[str, str]

    @property
    def is_run(self):
        return self.language in ("sh", "python") and not {"needs", "file"} & set(self.comments)


def name_of(page):
    return page.relative_to(ROOT).as_posix().removeprefix("docs/")


def with_small_model(text):
    return text.replace("SmolLM2-360M", "SmolLM2-135M").replace("smollm2-360m", "smollm2-135m")


def blocks_of(page):
    text = with_small_model(page.read_text("utf-8"))
    blocks = []
    for match in _BLOCK.finditer(text):
        line = text.count("\n", 0, match.start("language")) + 1
        comments = dict(re.findall(_COMMENT, match["comments"], re.M))
        code = textwrap.dedent(match["code"])
        blocks.append(Block(f"{name_of(page)}:{line}", match["language"], code, comments))
    return blocks


def tokenmill_commands(script):
    """The arguments of each `tokenmill` command in a shell script."""
    for call in re.findall(r"(?:^|\| |&& )(?:\w+=\S+ +)*tokenmill (.*)", _joined(script), re.M):
        lexer = shlex.shlex(call, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        words = list(lexer)
        ends = [at for at, word in enumerate(words) if word and not word.strip("|&<>;")]
        yield words[: min(ends, default=None)]


def _joined(script):
    return script.replace("\\\n", " ")


def first_missing_line(shown, printed):
    """Lines must come in order. A number matches any number, and `...` matches anything."""
    position = 0
    for line in filter(str.strip, shown.splitlines()):
        match = re.compile(_pattern(line.strip())).search(printed, position)
        if match is None:
            return line
        position = match.end()
    return None


def _pattern(line):
    pattern = ""
    for dots, number, spaces, other in re.findall(r"( *\.\.\. *)|(\d[\d.,]*\d|\d)|( +)|(.)", line):
        if dots:
            pattern += ".*?"
        elif number:
            pattern += r"\d[\d.,]*"
        elif spaces:
            pattern += r"\s+"
        else:
            pattern += re.escape(other)
    return pattern
