"""A named actor on the head node, with what the processes of a cluster share.

Replicas leave their metrics here, since asking one through Serve would count as traffic and keep
it from scaling down. If the actor restarts, they send everything again, and only stored
responses are lost.
"""

import asyncio
import contextlib
from collections import defaultdict
from functools import cache
from typing import Any

import ray

from tokenmill.cluster.ingress_table import IngressTable
from tokenmill.cluster.naming import NAMESPACE
from tokenmill.cluster.ray_internals import ON_HEAD
from tokenmill.contracts.errors import ClusterError
from tokenmill.server.bodies import Json
from tokenmill.server.errors import ApiError
from tokenmill.server.response_store import ResponseStore, Stored

_NAME = "tokenmill-shared-state"
_SECONDS_TO_ANSWER = 120


class SharedState(IngressTable):
    """Holds the replicas' metrics and failures, by Serve application and key."""

    def __init__(self) -> None:
        super().__init__()
        self._values: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        self._responses = ResponseStore()

    def put(self, app: str, values: dict[str, Any]) -> None:
        self._values[app] |= values

    def get(self, keys: list[tuple[str, str]]) -> list[Any]:
        """The value of each pair of an application and a key, or None where there is none."""
        return [self._values.get(app, {}).get(key) for app, key in keys]

    def erase(self, app: str, key: str | None = None) -> None:
        if key is None:
            self._values.pop(app, None)
        else:
            self._values.get(app, {}).pop(key, None)

    async def call_responses(self, method: str, *arguments: Any) -> tuple[Any, Json | None]:
        """The result, or the arguments of an ApiError, which Ray would wrap if it were raised."""
        try:
            return await getattr(self._responses, method)(*arguments), None
        except ApiError as error:
            return None, vars(error) | {"message": str(error)}


def call(method: str, *arguments: Any) -> Any:
    """Call a method of SharedState. The first call in a cluster starts the actor."""
    try:
        return ray.get(getattr(_actor(), method).remote(*arguments), timeout=_SECONDS_TO_ANSWER)
    except ray.exceptions.RayError as error:
        raise _no_answer(error) from None


async def call_async(method: str, *arguments: Any) -> Any:
    try:
        result = getattr(_actor(), method).remote(*arguments)
        return await asyncio.wait_for(result, _SECONDS_TO_ANSWER)
    except (ray.exceptions.RayError, asyncio.TimeoutError) as error:
        raise _no_answer(error) from None


def stop() -> None:
    _actor.cache_clear()
    with contextlib.suppress(ValueError):  # It is not running.
        ray.kill(ray.get_actor(_NAME, NAMESPACE))


class SharedResponses(ResponseStore):
    """The one store of all ingress replicas."""

    async def add(self, owner: str, response: Json, inputs: list[Json]) -> None:
        await self._call("add", owner, response, inputs)

    async def get(self, owner: str, response_id: str, param: str | None = None) -> Stored:
        stored: Stored = await self._call("get", owner, response_id, param)
        return stored

    async def item(self, owner: str, item_id: str, param: str) -> Json:
        item: Json = await self._call("item", owner, item_id, param)
        return item

    async def remove(self, owner: str, response_id: str) -> None:
        await self._call("remove", owner, response_id)

    async def _call(self, method: str, *arguments: Any) -> Any:
        result, error = await call_async("call_responses", method, *arguments)
        if error is not None:
            raise ApiError(**error)
        return result


@cache
def _actor() -> Any:
    actor = ray.remote(SharedState).options(
        name=_NAME,
        namespace=NAMESPACE,
        get_if_exists=True,
        lifetime="detached",
        num_cpus=0,
        resources=ON_HEAD,
        scheduling_strategy="DEFAULT",  # Not in the placement group of whoever starts it.
        max_restarts=-1,
        max_task_retries=-1,
    )
    return actor.remote()


def _no_answer(error: Exception) -> ClusterError:
    _actor.cache_clear()  # If it was killed for good, the next call starts another.
    return ClusterError(f"The actor {_NAME} did not answer ({type(error).__name__}).")
