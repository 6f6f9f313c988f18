"""What a killed writer leaves is removed, and nothing else."""

import os
import subprocess
import sys

import pytest

from tokenmill.system.storage import packed_folder, remove_abandoned, write_atomically

WRITER = """
import pathlib, sys
from tokenmill.system.storage import write_atomically
with write_atomically(pathlib.Path(sys.argv[1])) as file:
    file.write(b"whole")
    print(flush=True)
    sys.stdin.read()
"""


def writer(path):
    pipe = subprocess.PIPE
    process = subprocess.Popen([sys.executable, "-c", WRITER, path], stdin=pipe, stdout=pipe)
    assert process.stdout.readline()
    return process


def age(*paths):
    for path in paths:
        os.utime(path, (0, 0))


def test_the_next_write_removes_what_a_killed_one_left(tmp_path):
    with writer(tmp_path / "killed") as process:
        process.kill()
    assert len(list(tmp_path.glob("*.partial"))) == 1
    with write_atomically(tmp_path / "next"):
        pass
    assert os.listdir(tmp_path) == ["next"]


def test_a_live_writer_keeps_its_file_however_old(tmp_path):
    with writer(tmp_path / "slow"):
        age(*tmp_path.iterdir())
        remove_abandoned(tmp_path)
    assert (tmp_path / "slow").read_bytes() == b"whole"


def test_other_programs_files_stay(tmp_path):
    others = [tmp_path / name for name in ("film.mkv.partial", "tmpabcdefgh.partial")]
    for path in others:
        path.touch()
    age(*others)
    remove_abandoned(tmp_path)
    assert all(path.exists() for path in others)


@pytest.mark.parametrize("name", [f"tokenmill-{'0' * 8}-{'0' * 16}.partial", "tmpabcdefgh.partial"])
def test_a_file_of_another_host_or_version_goes_only_when_old(tmp_path, monkeypatch, name):
    monkeypatch.setenv("TOKENMILL_HOME", str(tmp_path))
    packed_folder().mkdir()
    (path := packed_folder() / name).touch()
    remove_abandoned(packed_folder())
    assert path.exists()
    age(path)
    remove_abandoned(packed_folder())
    assert not path.exists()
