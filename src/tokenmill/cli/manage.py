"""`tokenmill status`, `logs` and `stop`"""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from tokenmill.cli import flags
from tokenmill.cli.output import print_table
from tokenmill.cli.ps import has_local_cluster, print_server_status, running_servers, unload
from tokenmill.contracts.errors import ClusterError, ConfigError
from tokenmill.system.progress import readable_size

if TYPE_CHECKING:
    from tokenmill.server.registry.status import PoolStatus, Status


def status(address: flags.Address = None, as_json: flags.Json = False) -> None:
    """Describe your servers, and a cluster's models, replicas, nodes and errors.

    \b
    Example:
      tokenmill status --json
    """
    has_cluster = address is not None or has_local_cluster()
    # As JSON, a cluster's status stands alone.
    servers = [] if address is not None or (has_cluster and as_json) else running_servers()
    for server in servers:
        print_server_status(server, as_json)
    if has_cluster:
        _print_cluster_status(address, as_json)
    elif not servers:
        raise ClusterError(
            "No cluster is running, and no server. Start one with `serve` or `deploy`, "
            "or give --address."
        )


def _print_cluster_status(address: str | None, as_json: bool) -> None:
    from tokenmill.cluster.connection import connect

    connect(address)
    from tokenmill.cluster.naming import INGRESS_APP
    from tokenmill.cluster.overview import status_of
    from tokenmill.cluster.serve_state import read_apps, read_models

    ingress = read_apps().get(INGRESS_APP)
    found = status_of(read_models(), is_served=ingress is not None and ingress.running > 0)
    if as_json:
        print(found.model_dump_json(indent=2))
    else:
        _print_status(found)


def logs(
    model: Annotated[
        str | None,
        Argument(
            metavar="[MODEL]", help="The deployed model. By default, the log of HTTP requests."
        ),
    ] = None,
    lines: Annotated[
        int, Option("--lines", "-n", min=1, help="How many of each replica's last lines to show.")
    ] = 100,
    address: flags.Address = None,
) -> None:
    """Show the logs of a deployed model's replicas.

    \b
    Example:
      tokenmill logs chat -n 20
    """
    from tokenmill.cluster.connection import connect

    connect(address)
    from tokenmill.cluster.logs import read_logs, read_model_logs
    from tokenmill.cluster.naming import INGRESS_APP

    if model is None:
        text = read_logs({INGRESS_APP: "Replica"}, lines)
    else:
        text = read_model_logs(model, lines)
    if not text and model is not None:
        _require_deployed([model])
    print(text, end="")


def stop(
    models: Annotated[
        list[str] | None, Argument(metavar="[MODEL]...", help="The models to stop.")
    ] = None,
    everything: Annotated[
        bool,
        Option(
            "--all",
            help="Stop all models and the ingress, and the local cluster if deploy started one.",
        ),
    ] = False,
    address: flags.Address = None,
) -> None:
    """Stop a cluster's models, or unload your server's, once their requests have finished.

    \b
    Examples:
      tokenmill stop chat
      tokenmill stop --all
    """
    if bool(models) == everything:
        raise ConfigError("Name the models to stop, or give --all.")
    if models and address is None and not has_local_cluster() and (servers := running_servers()):
        for model in models:
            unload(servers, model)
        return
    from tokenmill.cluster.connection import connect
    from tokenmill.cluster.local_cluster import running_cluster

    local = running_cluster()
    if everything and address is None and local is None:
        print("No cluster is running.")
        return
    try:
        connect(address)
        from tokenmill.cluster import deploying

        if models:
            _require_deployed(models)
            for model in models:
                deploying.stop(model)
        else:
            deploying.stop_all()
    finally:
        if everything and local is not None and address in (None, local.address):
            local.stop()


def _require_deployed(names: list[str]) -> None:
    from tokenmill.cluster.serve_state import read_models

    deployed = read_models()
    for name in names:
        if name not in deployed:
            raise ClusterError(
                f"{name} is not deployed. Deployed models: {', '.join(deployed) or 'none'}."
            )


def _print_status(found: "Status") -> None:
    def amount(name: str, value: float) -> str:
        return readable_size(int(value)) if name == "memory" else f"{value:g}"

    print(f"Serving at {found.url}\n" if found.url else "No ingress is running.\n")
    pools: list[tuple[str, PoolStatus]] = []
    for model in found.models:
        pools.append((model.name, model))
        if model.prefill is not None:
            pools.append((f"{model.name} (prefill)", model.prefill))
    rows = [("MODEL", "STATE", "REPLICAS", "REQUESTS")]
    for title, pool in pools:
        replicas = f"{pool.replicas} of {pool.wanted_replicas}"
        rows.append((title, pool.state, replicas, str(pool.open_requests)))
    print_table(rows)
    rows = [("NODE", "STATE", "REPLICAS", "RESOURCES")]
    for node in found.nodes:
        held = sum(one.node == node.id for _, pool in pools for one in pool.replica_details)
        owned = ", ".join(f"{name} {amount(name, value)}" for name, value in node.resources.items())
        rows.append((node.address, "alive" if node.is_alive else "dead", str(held), owned))
    print()
    print_table(rows)
    print()
    for name, resource in found.resources.items():
        print(f"{name}: {amount(name, resource.used)} of {amount(name, resource.total)} reserved")
    for title, pool in pools:
        if pool.error:
            print(f"\n{title}: {pool.error}")
