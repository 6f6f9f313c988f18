"""Ways to hold up or break a running engine."""

import threading
import time


def core_of(engine):
    return engine._slot.get().loop.core


class Gate:
    """Lets the engine take only the steps that the test allows."""

    def __init__(self, engine):
        self._permits = threading.Semaphore(0)
        self.error = None
        executor = core_of(engine)._executor
        real_step = executor.step

        def step(batch, sampling):
            self._permits.acquire()
            if self.error is not None:
                raise self.error
            return real_step(batch, sampling)

        executor.step = step

    def allow(self, steps):
        self._permits.release(steps)

    @property
    def is_spent(self):
        return self._permits._value == 0

    def open(self):
        self.allow(100_000)

    def fail(self, error):
        self.error = error
        self.open()


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
