import os
import subprocess
import sys

import pexpect
import pytest

from tests.support.commands import tokenmill
from tools.reference.commands import commands

HEAVY = {"numpy", "pydantic", "fastapi", "httpx", "tokenizers", "rich", "tqdm", "torch", "ray"}


@pytest.mark.parametrize("name", commands())
def test_help_has_an_example(name):
    assert f"    {name}" in tokenmill(*name.split()[1:], "--help").partition("Example")[2]


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "tokenmill", "serve", "--help"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "typer" in imported
    assert not imported & HEAVY


def test_bash_completes_commands_flags_and_files(tmp_path):
    (tmp_path / "smol.gguf").touch()
    path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    environment = os.environ | {"PATH": path, "PS1": "ready> ", "HOME": str(tmp_path)}
    shell = pexpect.spawn("bash", ["--norc"], cwd=tmp_path, env=environment, encoding="utf-8")
    shell.sendline('eval "$(tokenmill --show-completion)"')
    for typed, added in [("tokenmill ser", "serve "), ("--quant", "ization "), ("q8 smo", ".gguf")]:
        shell.send(f"{typed}\t")
        shell.expect_exact(added)
    shell.close()
