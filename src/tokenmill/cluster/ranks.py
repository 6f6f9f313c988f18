"""Starts a replica's other ranks in its placement group. Ray never carries their tensors."""

import secrets

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tokenmill.catalog.schema import ModelEntry
from tokenmill.cluster.ray_internals import own_address
from tokenmill.loading.rank_main import join
from tokenmill.parallel.launch import Launcher, Started


def ray_launcher(entry: ModelEntry) -> Launcher:
    """Runs rank i as a task in bundle i. A rank ends by itself when its leader is gone."""
    group = ray.util.get_current_placement_group()
    # Ray's `memory` is the host's, which says nothing of what a card can hold.
    memory = entry.memory if entry.stages > 1 and not entry.uses_gpu else None

    def start(address: str, token: str, count: int) -> Started:
        tasks = []
        for bundle in range(1, count + 1):
            task = ray.remote(max_calls=1)(join).options(
                num_cpus=entry.worker_cpus,
                num_gpus=entry.gpus,
                max_retries=0,
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle),
            )
            tasks.append(task.remote(address, token, memory=memory))
        return Started(has_failed=lambda: bool(ray.wait(tasks, timeout=0)[0]))

    return Launcher(f"{own_address()}:0", secrets.token_hex(32), start)
