"""Only `ray_internals` goes beyond Ray's public API, and the installed Ray has what it uses.

The tests that start a cluster check what its functions return.
"""

import ast
import importlib
import inspect
import mmap
from pathlib import Path

import pytest
import ray
from ray import serve

import tokenmill
from tokenmill.cluster import ray_internals

SOURCE = Path(tokenmill.__file__).parent
INTERNALS = Path(ray_internals.__file__)


def ray_names(source):
    """The dotted names that the source imports from Ray, or reaches through such an import."""
    nodes, imported = list(ast.walk(ast.parse(source))), {}
    for node in nodes:
        if isinstance(node, ast.Import):
            imported |= {alias.asname or alias.name: alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                imported[alias.asname or alias.name] = f"{node.module}.{alias.name}"
    names = set(imported.values())
    for node in nodes:
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            if first in imported and "(" not in rest:
                names.add(f"{imported[first]}.{rest}")
    return {name for name in names if name.partition(".")[0] == "ray"}


def resolve(name):
    parent, _, last = name.rpartition(".")
    if parent and hasattr(owner := resolve(parent), last):
        return getattr(owner, last)
    return importlib.import_module(name)


def is_public(name):
    if any(part.startswith("_") or part == "experimental" for part in name.split(".")):
        return False
    found, owner = resolve(name), name.rpartition(".")[0]
    if inspect.ismodule(found):
        return True
    if inspect.isclass(resolve(owner)):
        return is_public(owner)
    mark = getattr(found, "_annotated_type", None)
    return mark is not None and mark.value == "PublicAPI"


@pytest.mark.parametrize(
    ("source", "beyond"),
    [
        ("import ray\nray.get(ray.nodes())", {"ray.nodes"}),
        ("from ray.serve._private import replica", {"ray.serve._private.replica"}),
        ("from ray import serve\nserve.run_many(serve.status())", {"ray.serve.run_many"}),
    ],
)
def test_the_check_knows_what_is_not_public(source, beyond):
    assert {name for name in ray_names(source) if not is_public(name)} == beyond


def test_no_other_file_goes_beyond_the_public_api():
    sources = {path: path.read_text() for path in SOURCE.rglob("*.py") if path != INTERNALS}
    used = {
        (path.name, name)
        for path, source in sources.items()
        if "import ray" in source or "from ray" in source
        for name in ray_names(source)
    }
    assert ("deployments.py", "ray.serve.deployment") in used
    assert {(file, name) for file, name in used if not is_public(name)} == set()


@pytest.mark.parametrize("name", sorted(ray_names(INTERNALS.read_text())))
def test_ray_has_the_name(name):
    assert resolve(name) is not None


def test_ray_reads_the_variables_and_prints_the_text():
    missing = {*ray_internals.REPLICA_VARIABLES, *ray_internals.LOCAL_CLUSTER_VARIABLES}
    folder = Path(ray.__file__).parent
    files = [*folder.glob("serve/_private/constants.py"), *folder.glob("_private/ray_constants.py")]
    files += folder.glob("dashboard/modules/reporter/reporter_consts.py")
    for path in files:
        source = path.read_text()
        missing = {name for name in missing if f'"{name}"' not in source}
    with (
        (folder / "core/src/ray/raylet/raylet").open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as raylet,
    ):
        settings = {name: name.removeprefix("RAY_").encode() for name in missing}
        assert [name for name, setting in settings.items() if raylet.find(setting) < 0] == []
    script = Path(importlib.util.find_spec(ray_internals.START_MODULE).origin)
    assert ray_internals.STARTED_TEXT in script.read_text()


def test_a_deployment_keeps_its_version():
    deployment = ray_internals.with_version(serve.deployment(lambda: None, name="main"), "v1")
    assert deployment._version == "v1"
