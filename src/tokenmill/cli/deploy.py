"""`tokenmill deploy`"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from tokenmill.cli import flags
from tokenmill.cli.option_flags import FlagsOf, Given
from tokenmill.config.option import read_size
from tokenmill.contracts.errors import ConfigError
from tokenmill.server.settings import ServerSettings, ingress_settings

if TYPE_CHECKING:
    from tokenmill.catalog.schema import ModelEntry

_INGRESS_FLAGS = FlagsOf(
    ServerSettings,
    *("host", "port", "api_key", "api_keys", "allow_no_key", "share", "admin_key"),
    *("allow_hosts", "allow_origins", "allow_local_origins", "max_queue"),
)


def deploy(
    files: Annotated[
        list[Path], Argument(metavar="FILE_OR_FOLDER...", help="Model files, or folders of them.")
    ],
    address: flags.Address = None,
    *,
    settings: Annotated[Given, _INGRESS_FLAGS],
    ingress_replicas: Annotated[
        int | None,
        Option(
            min=1, max=64, help="The number of processes that answer HTTP requests. By default, 1."
        ),
    ] = None,
    app: Annotated[
        str | None,
        Option(
            "--app", "--appname", help="The value of APP in llm-inference's routes, /api/v1/APP/..."
        ),
    ] = None,
    cpus: Annotated[
        int | None,
        Option(
            min=1,
            help="The number of CPUs of the local cluster, if this command starts one. By "
            "default, all.",
        ),
    ] = None,
    kubernetes: Annotated[
        bool,
        Option("--kubernetes", help="Print a KubeRay RayService manifest instead of deploying."),
    ] = False,
    image: Annotated[
        str | None,
        Option(
            help="The container image in the Kubernetes manifest. By default, tokenmill:latest."
        ),
    ] = None,
    storage: Annotated[
        str | None,
        Option(
            metavar="SIZE",
            help="The size of the models' volume in the Kubernetes manifest. By default, 100GiB.",
        ),
    ] = None,
) -> None:
    """Run models on a Ray cluster, or on a new local one, and leave them running.

    Deploying again changes only what differs. Flags that are left out keep their values, so
    their defaults apply only to the first deployment.

    \b
    Examples:
      tokenmill deploy models.yaml
      tokenmill deploy models/ --address head.example:6379 --host 0.0.0.0 --api-key KEY
    """
    from tokenmill.catalog.reading import entry_of, read_entries

    entries = read_entries(files)
    if app is not None:
        fields = [entry.model_dump() for entry in entries]
        entries = [entry_of(one | {"predict": one["predict"] | {"app": app}}) for one in fields]
    if "api_keys" in settings:  # The list is complete, so an earlier --api-key ends too.
        settings.setdefault("api_key", None)
    # Its checks come ahead of a cluster's slow start. The cluster may have a key already.
    ingress_settings(settings | {"allow_no_key": True})
    if ingress_replicas is not None:
        settings["replicas"] = ingress_replicas
        if ingress_replicas > 1 and sys.platform != "linux" and not (kubernetes or address):
            raise ConfigError("--ingress-replicas needs Linux, which spreads a port's connections.")
    if kubernetes and settings.keys() & {"api_key", "api_keys", "admin_key"}:
        raise ConfigError(
            "On Kubernetes the keys come from the secret named tokenmill. Unset them."
        )
    if (cpus is not None and kubernetes) or ((image, storage) != (None, None) and not kubernetes):
        raise ConfigError(
            "--image and --storage need --kubernetes, and --cpus does not go with it."
        )
    if kubernetes:
        from tokenmill.cluster.kubernetes.manifest import STORAGE, manifest

        size = read_size(storage, "--storage") or STORAGE
        print(manifest(entries, settings, image or "tokenmill:latest", size), end="")
    else:
        print(_deploy(entries, settings, address, cpus))


def _deploy(
    entries: list["ModelEntry"], settings: dict[str, Any], address: str | None, cpus: int | None
) -> str:
    from tokenmill.cluster.connection import connect, require_ray
    from tokenmill.cluster.local_cluster import running_cluster, start_cluster, start_lock
    from tokenmill.system import host

    require_ray()
    started = None
    if address is None:
        with start_lock():
            if running_cluster() is None:
                ingress_settings(settings)  # A new cluster has no earlier key.
                _show("ray", "starting a local cluster")
                started = start_cluster(cpus or host.thread_budget().count)
    try:
        connect(address)
        from tokenmill.cluster import deploying, resources
        from tokenmill.cluster.ingress_rollout import IngressRollout

        if cpus not in (None, resources.total_cpus()):
            raise ConfigError(
                f"The cluster is already running with {resources.total_cpus()} CPUs, "
                "which --cpus cannot change."
            )
        ingress = IngressRollout(settings)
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


def _show(name: str, state: str) -> None:
    print(f"{name}: {state}", file=sys.stderr, flush=True)
