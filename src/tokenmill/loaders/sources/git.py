"""Models in git repositories, with their large files in Git LFS."""

import os
import re
import shutil
import subprocess
from functools import partial
from pathlib import Path

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.loaders.files import is_lfs_pointer
from tokenmill.loaders.sources import selection
from tokenmill.loaders.sources.downloads import downloaded, without_secrets
from tokenmill.system.files import remove_tree

_GIT_URL = re.compile(
    r"git\+\w+://|(git|ssh)://|[\w.-]+@[\w.-]+:(?!//)|https?://.*\.git(@[^/@]+)?/?$"
)
# A revision follows the path. An @ before the path ends a user's name, as in ssh://git@host/name.
_REVISION = re.compile(r"(?P<url>([\w+]+://[^/]*/|[^/:]+:(?!//)).*)@(?P<revision>\w[^@:]*)")
_ENVIRONMENT = {
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_LFS_SKIP_SMUDGE": "1",
    # A transfer that stalls fails, and does not hang.
    "GIT_HTTP_LOW_SPEED_LIMIT": "1",
    "GIT_HTTP_LOW_SPEED_TIME": "60",
}
# Within a git hook these are set, and would turn our commands on the user's repository.
_LOCATIONS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")


def is_git_url(name: str) -> bool:
    return _GIT_URL.match(name) is not None


def clone(name: str, tag: str | None, check: selection.ArchitectureCheck | None = None) -> Path:
    return downloaded(name, tag, partial(_clone, name, tag, check))


def _clone(
    name: str, tag: str | None, check: selection.ArchitectureCheck | None, folder: Path
) -> Path:
    source, url, revision = without_secrets(name), name.removeprefix("git+"), "HEAD"
    if match := _REVISION.fullmatch(url):
        url, revision = match["url"], match["revision"]

    def git(*arguments: str) -> None:
        _require("git", source)
        # A link could point at any file of this machine. Git for Windows would change line ends.
        command = ["git", "-c", "core.symlinks=false", "-c", "core.autocrlf=false", *arguments]
        environment = _ENVIRONMENT | {k: v for k, v in os.environ.items() if k not in _LOCATIONS}
        result = subprocess.run(
            command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True
        )
        if result.returncode != 0:
            reason = without_secrets(" ".join(result.stderr.decode(errors="replace").split()))
            raise ModelLoadError(f"{source} cannot be cloned: {reason}")

    def fetch(file: str) -> None:
        if is_lfs_pointer(folder / file):
            _require("git-lfs", source)
            git("lfs", "install", "--local", "--skip-repo")
            git("lfs", "pull", f"--include=/{file}")

    git("init", "--quiet")
    git("remote", "add", "--", "origin", url)
    git("fetch", "--quiet", "--depth=1", "origin", revision)
    git("checkout", "--quiet", "FETCH_HEAD")
    model = selection.gather(source, selection.list_files(folder), tag, folder, fetch, check)
    remove_tree(folder / ".git")  # It holds a second copy of everything.
    return model


def _require(program: str, source: str) -> None:
    if shutil.which(program) is None:
        raise ModelLoadError(f"{source} cannot be cloned without {program}. Install it.")
