"""The manual's code blocks. docs/contributing.md explains the comments that steer these tests."""

import ast
import contextlib
import importlib
import os
import re

import pytest
import typer

from tests.support.hubs import local_hub
from tests.support.manual import (
    KEYWORDS,
    PAGES,
    blocks_of,
    first_missing_line,
    name_of,
    tokenmill_commands,
    with_small_model,
)
from tests.support.namespaces import isolated
from tests.support.peers import ollama
from tests.support.reader import Reader
from tokenmill.cli.main import create_app
from tokenmill.loaders.sources.locate import locate

# The models that a block may download, from a copy of the hub in its namespace.
REPOSITORIES = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "distilbert/distilbert-base-cased-distilled-squad",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "dslim/bert-base-NER",
    "google-t5/t5-small",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
    "openai/whisper-base",
    "openai/whisper-tiny",
    "sentence-transformers/all-MiniLM-L6-v2",
)


def pages_that_run():
    for page in PAGES:
        if any(block.is_run for block in blocks_of(page)):
            is_in_ci = page.parent.name == "how-to" or page.name in ("README.md", "tutorial.md")
            yield pytest.param(page, id=name_of(page), marks=[] if is_in_ci else pytest.mark.slow)


def models_of(blocks, root):
    text = "".join(block.code for block in blocks if "needs" not in block.comments)
    text += "".join(block.comments.get("before", "") for block in blocks)
    for name in re.findall(r"examples/[\w.]+\.\w+", text):
        text += with_small_model((root / name).read_text("utf-8"))
    return {name: locate(name) for name in REPOSITORIES if name in text}


def follow(block, reader):
    """Returns what the block printed."""
    comments = block.comments
    if "before" in comments:
        reader.run_shell(comments["before"])
    if "restart" in comments:
        reader.stop_servers()
    if url := comments.get("background") or comments.get("restart"):
        return reader.start_server(block.code, url)
    if block.language == "python":
        return reader.run_python(block.code, block.place)
    return reader.run_shell(block.code, comments.get("input", "").replace("\\n", "\n"))


@pytest.mark.parametrize("page", list(pages_that_run()))
def test_a_reader_can_follow_the_page(page, tmp_path, monkeypatch, pytestconfig):
    blocks = blocks_of(page)
    folders = models_of(blocks, pytestconfig.rootpath)
    if "ollama" in page.name:
        monkeypatch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{ollama().parent}")
    with (
        isolated(),
        local_hub(tmp_path / "unused", monkeypatch) as hub,
        contextlib.closing(Reader(tmp_path, hub.url)) as reader,
    ):
        for name, folder in folders.items():
            hub.add_folder(name, folder)
        printed = ""
        for block in blocks:
            if "file" in block.comments:
                reader.save(block.comments["file"], block.code)
            elif "output" in block.comments:
                missing = first_missing_line(block.code, printed)
                assert missing is None, f"{block.place} shows {missing!r}, but got:\n{printed}"
            elif block.is_run:
                printed = follow(block, reader)
                wanted = block.comments.get("prints", "")
                assert re.search(wanted, printed), f"{block.place} printed:\n{printed}"


@pytest.fixture(scope="module")
def command_line():
    return typer.main.get_command(create_app())


def parse(command, arguments):
    """Raises for an unknown command or flag. Values are not checked, since files may be absent."""
    while hasattr(command, "commands") and not arguments[0].startswith("-"):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    known = {"--help"}
    for parameter in command.params:
        known.update(parameter.opts, parameter.secondary_opts)
    flags = {word.partition("=")[0] for word in arguments if re.match(r"--?[a-z]", word)}
    assert flags <= known, f"tokenmill {command.name} has no {flags - known}"


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_blocks_that_cannot_run_here_use_names_that_exist(page, command_line):
    blocks = blocks_of(page)
    assert {keyword for block in blocks for keyword in block.comments} <= KEYWORDS
    comments = re.findall(r"^ *<!-- test: ", page.read_text("utf-8"), re.M)
    assert len(comments) == sum(len(block.comments) for block in blocks), "A comment has no block."
    for block in blocks:
        assert block.language not in ("bash", "shell", "py"), f"{block.place} would never run."
        if not block.is_run:
            assert block.comments.keys() <= {"needs", "file", "output"}, (
                f"{block.place} is not run."
            )
        if block.language == "sh" and not block.is_run:
            for arguments in tokenmill_commands(block.code):
                parse(command_line, arguments)
        if block.language == "python":
            for node in ast.walk(ast.parse(block.code, block.place)):
                if isinstance(node, ast.ImportFrom) and node.module.startswith("tokenmill"):
                    module = importlib.import_module(node.module)
                    assert all(hasattr(module, one.name) for one in node.names), block.place


def test_an_unknown_flag_is_found(command_line):
    (arguments,) = tokenmill_commands("A=1 tokenmill serve x \\\n --prot 1 | head -n 1")
    assert arguments == ["serve", "x", "--prot", "1"]
    with pytest.raises(AssertionError, match="--prot"):
        parse(command_line, arguments)


def test_shown_output_matches_but_for_numbers_and_dots():
    printed = "NAME     SIZE\nsmall    1,200.5 MB (packed)\n"
    assert first_missing_line("NAME  SIZE\nsmall 3 MB ...\n", printed) is None
    assert first_missing_line("small 3 GB", printed) == "small 3 GB"
    assert first_missing_line("small\nNAME", printed) == "NAME"
