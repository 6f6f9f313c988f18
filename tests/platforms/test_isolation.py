"""What differs between systems stays in `system/` and in `native/runtime/platform_*.cpp`."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "src" / "tokenmill"
# A cluster refuses Windows by name.
EXEMPT = ("system", "cluster")

MODULES = {"fcntl", "grp", "msvcrt", "posix", "pty", "pwd", "readline", "resource", "select"}
MODULES |= {"syslog", "termios", "tty", "uvloop", "winreg", "_winapi", "tokenmill.system.win32"}
NAMES = re.compile(
    r"os\.(fork|kill|killpg|pread|pwrite|uname|sysconf|nice|mkfifo|statvfs|fdatasync|setsid|open)"
    r"|os\.(get(e?[ug]id|pgid|loadavg)|[fl]?chown|fchmod|register_at_fork|(sched|posix|memfd)_\w+)"
    r"|signal\.(SIG(?!INT|TERM|_)\w+|alarm|setitimer|pthread_\w+)"
    r"|socket\.(AF_UNIX|SO_REUSE\w+|SO_LINGER|TCP_KEEP\w+|MSG_DONTWAIT)"
    r"|mmap\.(MADV|MAP|PROT)_\w+|ctypes\.CDLL|.*\.(madvise|add_signal_handler|num_fds|st_blocks|st_uid)"
)
KEYWORDS = {"start_new_session", "pass_fds", "preexec_fn", "dir_fd"}
PATHS = re.compile(r"/(proc|sys|dev|tmp)(/|$)")
SYSTEM_HEADER = re.compile(
    r"#\s*include <(?!\w*intrin|arm_|wasm_|cpuid|std\w+\.h|nanobind|sanit)\S+\.h>"
)


def has_no_encoding(call):
    """Windows would read or write such a text file in the user's code page."""
    name = getattr(call.func, "attr", None)
    given = len(call.args) + any(keyword.arg == "encoding" for keyword in call.keywords)
    return given < {"read_text": 1, "write_text": 2}.get(name, 0)


def platform_parts(source):
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names):
                yield from {alias.name for alias in names} & MODULES
            case ast.ImportFrom(str(module), names):
                whole = {f"{module}.{alias.name}" for alias in names}
                yield from ({module} | whole) & MODULES
                yield from filter(NAMES.fullmatch, whole)
            case ast.Attribute(value, name) if NAMES.fullmatch(
                f"{getattr(value, 'id', '')}.{name}"
            ):
                yield ast.unparse(node)
            case ast.keyword(name) if name in KEYWORDS:
                yield name
            case ast.Constant(str(text)) if PATHS.match(text):
                yield text
            case ast.Call() if has_no_encoding(node):
                yield ast.unparse(node)


@pytest.mark.parametrize(
    "line",
    [
        "import fcntl",
        "from os import fork",
        "from tokenmill.system import win32",
        "os.kill(1, 0)",
        "signal.SIGKILL",
        "self.mapping.madvise(0)",
        "Popen([], start_new_session=True)",
        "Path('/proc/self')",
        "path.read_text()",
    ],
)
def test_the_check_finds(line):
    assert list(platform_parts(line))


def test_python_outside_system_is_the_same_everywhere():
    found = [
        f"{path.relative_to(PACKAGE)}: {part}"
        for path in PACKAGE.rglob("*.py")
        if path.relative_to(PACKAGE).parts[0] not in EXEMPT
        for part in platform_parts(path.read_bytes())
    ]
    assert found == []


def test_only_the_platform_files_include_a_systems_headers():
    sources = [path for path in (ROOT / "native").rglob("*") if path.suffix in (".h", ".cpp")]
    including = {path.name for path in sources if SYSTEM_HEADER.search(path.read_text("utf-8"))}
    assert including == {"platform_posix.cpp", "platform_windows.cpp"}
