"""`tokenmill rank`"""

import logging
from typing import Annotated

from typer import Argument, Option

from tokenmill.cli import flags


def rank(
    leader: Annotated[
        str, Argument(metavar="HOST:PORT", help="The leader's --tensor-parallel-address.")
    ],
    model: Annotated[
        str | None, Option(help="The model's name or path on this host. By default, the leader's.")
    ] = None,
    device: Annotated[
        str | None, Option(help="The device of this rank. By default, the leader's.")
    ] = None,
    threads: flags.Threads = None,
    memory: Annotated[
        str | None,
        Option(metavar="SIZE", help="The most memory that this rank may use, such as 12GB."),
    ] = None,
) -> None:
    """Run a shard or a pipeline stage of a model that another host (the leader) serves.

    \b
    Example:
      export TOKENMILL_RANK_TOKEN=A_SECRET_OF_THE_LEADER
      tokenmill rank 10.0.0.1:7000
    """
    from tokenmill.config.option import read_size
    from tokenmill.loading.rank_main import join
    from tokenmill.parallel.launch import SECONDS_TO_JOIN, given_token

    size = read_size(memory, "--memory")
    logging.getLogger(join.__module__).setLevel(logging.INFO)
    join(leader, given_token(), model, device, threads, SECONDS_TO_JOIN, size)
