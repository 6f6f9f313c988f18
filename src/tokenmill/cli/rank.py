"""`tokenmill rank`"""

from typing import Annotated

from typer import Argument, Option

from tokenmill.cli import flags


def rank(
    leader: Annotated[str, Argument(metavar="HOST:PORT", help="Where the leader waits for ranks.")],
    model: Annotated[
        str | None, Option(help="Where this host has it, if not as the leader.")
    ] = None,
    device: Annotated[str | None, Option(help="By default, the leader's.")] = None,
    threads: flags.Threads = None,
    memory: Annotated[
        str | None,
        Option(metavar="SIZE", help="The most that this rank may take, such as 12GB."),
    ] = None,
) -> None:
    """Hold a shard or a pipeline stage of a model that another host serves, until that ends.

    \b
    Example:
      export TOKENMILL_RANK_TOKEN=A_SECRET_OF_THE_LEADER
      tokenmill rank 10.0.0.1:7000
    """
    from tokenmill.config.option import read_size
    from tokenmill.loading.rank_main import join
    from tokenmill.parallel.launch import SECONDS_TO_JOIN, given_token

    size = read_size(memory, "--memory")
    join(leader, given_token(), model, device, threads, SECONDS_TO_JOIN, size)
