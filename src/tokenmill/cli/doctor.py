"""`tokenmill doctor`"""

import json
from typing import Any

from tokenmill.cli import flags
from tokenmill.cli.output import print_table
from tokenmill.contracts.errors import ConfigError
from tokenmill.system.progress import readable_size

_MOST_OF_A_KIND = 64


def doctor(as_json: flags.Json = False) -> None:
    """List this machine's devices, instruction sets, threads, memory and extras.

    \b
    Example:
      tokenmill doctor
    """
    from importlib.metadata import version

    from tokenmill.backends.select import best_device
    from tokenmill.native import _native
    from tokenmill.system import hardware, host

    budget = host.thread_budget()
    report: dict[str, Any] = {
        "version": version("tokenmill"),
        "auto": best_device(),
        "devices": _devices(),
        "instruction_sets": _native.supported_instruction_sets(),
        "threads": budget.count,
        "available_memory": host.available_memory(),
        "extras": {extra: hardware.has_extra(extra) for extra in hardware.EXTRAS},
    }
    if as_json:
        print(json.dumps(report, indent=2))
        return
    rows = [
        ("tokenmill", report["version"]),
        ("instruction sets", ", ".join(report["instruction_sets"])),
        ("threads", f"{budget.count} ({budget.reason})"),
        ("memory", f"{readable_size(report['available_memory'])} available"),
        ("device auto", report["auto"]),
    ]
    for name, found in report["devices"].items():
        rows.append((f"device {name}", found.get("description") or found["problem"]))
    for extra, is_there in report["extras"].items():
        rows.append(
            (f"extra {extra}", "installed" if is_there else hardware.install_command(extra))
        )
    print_table(rows)


def _devices() -> dict[str, dict[str, Any]]:
    from tokenmill.backends.select import open_backend

    found: dict[str, dict[str, Any]] = {}
    for kind in ("cpu", "cuda", "rocm", "mps", "vulkan", "metal"):
        for name in (kind, *(f"{kind}:{index}" for index in range(1, _MOST_OF_A_KIND))):
            try:
                backend = open_backend(name, None)
            except ConfigError as error:
                found.setdefault(kind, {"problem": str(error)})
                break
            found[name] = {"description": backend.description}
            if backend.has_own_memory:
                found[name]["available_memory"] = free = backend.available_memory()
                found[name]["description"] += f", {readable_size(free)} free"
    return found
