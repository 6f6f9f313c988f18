"""Ranks as threads of one process, which meet over real sockets."""

import socket

from tokenmill.parallel.group import RankGroup
from tokenmill.parallel.link import Link


def groups_of(size, share_host):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ends = [
            (socket.create_connection(listener.getsockname()), listener.accept()[0])
            for _ in range(size - 1)
        ]
    links = [[Link(near, "other") for _, near in ends], *([Link(far, "leader")] for far, _ in ends)]
    return [RankGroup(own, rank, size, share_host, "secret") for rank, own in enumerate(links)]
