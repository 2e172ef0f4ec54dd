"""Which ranks of a job train, and which serve parameters."""

import socket
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ffnflow.runtime.comm import Comm


@dataclass(frozen=True)
class Team:
    world: Comm
    peers: Comm  # the ranks with this one's role
    servers: Sequence[int] = ()  # ranks in the world

    @property
    def serves(self) -> bool:
        return self.world.rank in self.servers


def choose_servers(machines: Sequence[str], count: int) -> list[int]:
    """Take ranks from the fullest machines, so that no node has more workers than GPUs.

    Rank 0 always works.
    """
    servers: list[int] = []
    for _ in range(count):
        workers = [rank for rank in range(len(machines)) if rank not in servers]
        load = Counter(machines[rank] for rank in workers)
        servers.append(max((load[machines[rank]], rank) for rank in workers)[1])
    return sorted(servers)


def form_team(world: Comm, servers: int) -> Team:
    if not servers:
        return Team(world, world)
    ranks = choose_servers(world.allgather(socket.gethostname()), servers)
    return Team(world, world.split(1 if world.rank in ranks else 0), ranks)
