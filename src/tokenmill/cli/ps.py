"""`tokenmill ps`, and what `status` and `stop` do for the user's own servers."""

import json
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tokenmill.cli import flags
from tokenmill.cli.output import notice, print_table
from tokenmill.contracts.errors import ServerError
from tokenmill.system import hardware
from tokenmill.system.progress import readable_size

if TYPE_CHECKING:
    from tokenmill.cli.own_server import OwnServer

Json = dict[str, Any]

_IN_MEMORY = ("loading", "ready", "unloading")


def ps(as_json: flags.Json = False) -> None:
    """List the models that your servers on this machine hold in memory.

    \b
    Example:
      tokenmill ps
    """
    servers = running_servers()
    loaded = [
        _row_of(model, server.url)
        for server in servers
        for model in server.call("GET", "/status")["models"]
        if model["state"] in _IN_MEMORY
    ]
    if not servers and has_local_cluster():
        notice("Only a cluster is running. `tokenmill status` lists its models.")
    elif not servers:
        notice("No server is running. Start one with `tokenmill serve`.")
    if as_json:
        print(json.dumps(loaded, indent=2))
    elif servers:
        _print_loaded(loaded)


def running_servers() -> list["OwnServer"]:
    from tokenmill.cli.own_server import own_servers

    return list(own_servers())


def has_local_cluster() -> bool:
    if not hardware.has_extra("cluster"):
        return False
    from tokenmill.cluster.local_cluster import running_cluster

    return running_cluster() is not None


def print_server_status(server: "OwnServer", as_json: bool) -> None:
    status = server.call("GET", "/status")
    if as_json:
        print(json.dumps(status | {"url": server.url}, indent=2))
        return
    models, memory = status["models"], status["memory"]
    loaded = [_row_of(model, server.url) for model in models if model["state"] in _IN_MEMORY]
    budget = f" of {readable_size(memory['budget'])}" if memory["budget"] else ""
    origin = ", from the library" if server.serves_library else ""
    print(f"Serving at {server.url} (tokenmill {server.version}, process {server.pid})")
    print(f"models: {len(loaded)} of {len(models)} loaded{origin}")
    print(f"memory: {readable_size(memory['used'])}{budget}\n")
    if loaded:
        _print_loaded(loaded)
        print()
    for model in models:
        if model["error"]:
            print(f"{model['error']}\n")


def unload(servers: Sequence["OwnServer"], model: str) -> None:
    """Unload the model from every server that has it."""
    names = [(server, server.match(model)["name"]) for server in servers]
    if not any(name for _, name in names):
        raise ServerError(
            f"No server of yours has the model {model!r}. `tokenmill ps` lists what is loaded."
        )
    for server, name in names:
        if name is not None:
            server.call("POST", "/admin/unload", {"model": name})


def _row_of(model: Json, url: str) -> Json:
    facts = model["facts"] or {}  # A model has none until its first load is over.
    on_gpu, offloaded = facts.get("gpu_memory_bytes", 0), facts.get("offloaded_bytes", 0)
    device = facts["device"].split()[0].rstrip(",") if facts else None
    if offloaded:
        device = f"{device}, {offloaded / (on_gpu + offloaded):.0%} on cpu"
    return {
        "name": model["name"],
        "state": model["state"],
        "memory_bytes": on_gpu + offloaded or facts.get("memory_bytes"),
        "device": device,
        "context_window": facts.get("context_window"),
        "open_requests": model["open_requests"],
        "unloads_at": model["unloads_at"],
        "server": url,
    }


def _print_loaded(loaded: Sequence[Json]) -> None:
    rows: list[Sequence[str]] = [
        ("NAME", "STATE", "MEMORY", "DEVICE", "CONTEXT", "REQUESTS", "UNLOADS", "SERVER")
    ]
    for model in loaded:
        memory = model["memory_bytes"] and readable_size(model["memory_bytes"])
        values = (
            *(model["name"], model["state"], memory, model["device"], model["context_window"]),
            *(model["open_requests"], _time_left(model["unloads_at"]), model["server"]),
        )
        rows.append(tuple("-" if value is None else str(value) for value in values))
    print_table(rows)


def _time_left(moment: float | None) -> str | None:
    if moment is None:
        return None
    seconds = max(0, moment - time.time())
    return f"in {seconds:.0f} s" if seconds < 90 else f"in {seconds / 60:.0f} min"
