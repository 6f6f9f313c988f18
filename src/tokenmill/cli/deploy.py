"""`tokenmill deploy`"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from tokenmill.cli import flags, server_flags
from tokenmill.cli.server_flags import listed, read_list
from tokenmill.contracts.errors import ConfigError

if TYPE_CHECKING:
    from tokenmill.catalog.schema import ModelEntry


def deploy(
    files: Annotated[list[Path], Argument(metavar="FILE_OR_FOLDER...", help="Model files.")],
    address: flags.Address = None,
    host: Annotated[str | None, Option(help="Where the head listens. At first, 127.0.0.1.")] = None,
    port: Annotated[int | None, Option(min=0, max=65535, help="At first, 8000.")] = None,
    api_key: server_flags.ApiKey = None,
    api_keys: server_flags.ApiKeys = None,
    allow_no_key: Annotated[
        bool | None,
        Option("--allow-no-key/--require-key", help="Listen beyond loopback even with no API key."),
    ] = None,
    share: server_flags.Share = None,
    admin_key: server_flags.AdminKey = None,
    allow_hosts: Annotated[str | None, listed("Further names of the server.")] = None,
    allow_origins: Annotated[str | None, listed("Web origins that may call it.")] = None,
    max_queue: Annotated[int | None, Option(min=0, help="Requests that may wait.")] = None,
    ingress_replicas: Annotated[
        int | None, Option(min=1, max=64, help="Processes that answer HTTP. At first, 1.")
    ] = None,
    app: Annotated[
        str | None, Option("--app", "--appname", help="The APP in llm-inference's routes.")
    ] = None,
    cpus: Annotated[
        int | None, Option(min=1, help="Of a local cluster that this starts. By default, all.")
    ] = None,
    kubernetes: Annotated[
        bool, Option("--kubernetes", help="Print a KubeRay RayService instead.")
    ] = False,
    image: Annotated[str | None, Option(help="Its image. By default, tokenmill:latest.")] = None,
    storage: Annotated[
        str | None, Option(metavar="SIZE", help="Of its models' volume. By default, 100GiB.")
    ] = None,
) -> None:
    """Run models on a Ray cluster, or on a new local one, and leave them running.

    Deploying again changes only what differs. Flags that are left out keep their values.

    \b
    Examples:
      tokenmill deploy models.yaml
      tokenmill deploy models/ --address head.example:6379 --host 0.0.0.0 --api-key KEY
    """
    from tokenmill.catalog.reading import entry_of, read_entries
    from tokenmill.server.settings import ingress_settings, read_api_keys

    entries = read_entries(files)
    if app is not None:
        fields = [entry.model_dump() for entry in entries]
        entries = [entry_of(one | {"predict": one["predict"] | {"app": app}}) for one in fields]
    given: dict[str, Any] = {
        "host": host,
        "port": port,
        "api_key": api_key,
        "admin_key": admin_key,
        "allow_no_key": allow_no_key,
        "share": _given_list(share, "--share"),
        "allow_hosts": _given_list(allow_hosts, "--allow-hosts"),
        "allow_origins": _given_list(allow_origins, "--allow-origins"),
        "max_queue": max_queue,
    }
    settings = {name: value for name, value in given.items() if value is not None}
    if api_keys is not None:  # The list is complete, so an earlier --api-key ends too.
        settings |= {"api_key": api_key, "api_keys": read_api_keys(api_keys)}
    # Its checks come ahead of a cluster's slow start. The cluster may have a key already.
    ingress_settings(settings | {"allow_no_key": True})
    if ingress_replicas is not None:
        settings["replicas"] = ingress_replicas
        if ingress_replicas > 1 and sys.platform != "linux" and not (kubernetes or address):
            raise ConfigError("--ingress-replicas needs Linux, which spreads a port's connections.")
    if kubernetes and (api_key or admin_key or api_keys is not None):
        raise ConfigError(
            "On Kubernetes the keys come from the secret named tokenmill. Unset them."
        )
    if (cpus is not None and kubernetes) or ((image, storage) != (None, None) and not kubernetes):
        raise ConfigError(
            "--image and --storage need --kubernetes, and --cpus does not go with it."
        )
    if kubernetes:
        from tokenmill.api.config import read_size
        from tokenmill.cluster.kubernetes.manifest import STORAGE, manifest

        size = read_size(storage, "--storage") or STORAGE
        print(manifest(entries, settings, image or "tokenmill:latest", size), end="")
    else:
        print(_deploy(entries, settings, address, cpus))


def _given_list(text: str | None, flag: str) -> list[str] | None:
    return None if text is None else read_list(text, flag)


def _deploy(
    entries: list["ModelEntry"], settings: dict[str, Any], address: str | None, cpus: int | None
) -> str:
    from tokenmill.backends import host
    from tokenmill.cluster.connection import connect, require_ray
    from tokenmill.cluster.local_cluster import running_cluster, start_cluster, starting_turn
    from tokenmill.server.settings import ingress_settings

    require_ray()
    started = None
    if address is None:
        with starting_turn():
            if running_cluster() is None:
                ingress_settings(settings)  # A new cluster has no earlier key.
                _show("ray", "starting a local cluster")
                started = start_cluster(cpus or host.thread_budget().count)
    try:
        connect(address)
        from tokenmill.cluster import deploying, resources

        if cpus not in (None, resources.total_cpus()):
            raise ConfigError(f"--cpus cannot change a running cluster's {resources.total_cpus()}.")
        ingress = deploying.IngressRollout(settings)
        rollout = deploying.submit(entries)
    except BaseException:
        if started is not None:
            started.stop()
        raise
    ingress.submit()
    try:
        rollout.finish(_show)
    finally:
        url = ingress.finish()
    return url


def _show(name: str, news: str) -> None:
    print(f"{name}: {news}", file=sys.stderr, flush=True)
