"""Entries in a Redis or Valkey server, which replicas share."""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tokenmill.contracts.errors import ConfigError

_PREFIX = "tokenmill:page:"
_TIMEOUT_SECONDS = 2
# Requests do not each wait for a server that has just failed to answer.
_REST_SECONDS = 10
_LIFETIME_SECONDS = 7 * 24 * 3600


class RedisStore:
    capacity = math.inf

    def __init__(self, url: str, name: str) -> None:
        self.name = name
        self._resting_until = 0.0
        try:
            self._client = redis.Redis.from_url(
                url,
                socket_timeout=_TIMEOUT_SECONDS,
                socket_connect_timeout=_TIMEOUT_SECONDS,
                retry=Retry(NoBackoff(), 0),
            )
        except ValueError:  # Its message may quote the password.
            raise ConfigError(
                "kv_cache_url must be like redis://HOST:PORT/DB, rediss://… or unix://PATH."
            ) from None

    def has(self, keys: Sequence[str]) -> list[bool]:
        with self._talking(), self._client.pipeline(transaction=False) as pipeline:
            for key in keys:
                pipeline.exists(_PREFIX + key)
            return list(map(bool, pipeline.execute()))

    def get(self, key: str) -> bytes | None:
        with self._talking():
            entry = self._client.get(_PREFIX + key)
        return entry if isinstance(entry, bytes) else None

    def put(self, key: str, entry: bytes) -> None:
        with self._talking():
            self._client.set(_PREFIX + key, entry, ex=_LIFETIME_SECONDS)

    def touch(self, keys: Sequence[str]) -> None:
        with self._talking(), self._client.pipeline(transaction=False) as pipeline:
            for key in keys:
                pipeline.expire(_PREFIX + key, _LIFETIME_SECONDS)
            pipeline.execute()

    def discard(self, key: str) -> None:
        with self._talking():
            self._client.delete(_PREFIX + key)

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        if time.monotonic() < self._resting_until:
            raise OSError("it did not answer a moment ago")
        try:
            yield
        except redis.RedisError as error:
            if isinstance(error, redis.ConnectionError | redis.TimeoutError):
                self._resting_until = time.monotonic() + _REST_SECONDS
            raise OSError(str(error)) from None
