"""The step loop's calls for all that moves pages: the cache tiers, and other workers."""

import threading
from collections.abc import Mapping

from tokenmill.engine.tiers.device_pages import DevicePages
from tokenmill.engine.tiers.hierarchy import CacheHierarchy
from tokenmill.engine.tiers.peers import PeerTransfers
from tokenmill.engine.tiers.tier_transfers import TierTransfers
from tokenmill.scheduler.scheduler import Scheduler
from tokenmill.scheduler.sequence import Sequence
from tokenmill.scheduler.step_plan import StepPlan

# An engine that only waits for pages still looks at its commands this often.
_WAIT_SECONDS = 0.02


class Transfers:
    def __init__(
        self, device: DevicePages, identity: Mapping[str, str], hierarchy: CacheHierarchy | None
    ) -> None:
        self.device = device
        self.peers = PeerTransfers(device, identity)
        self._page_arrived = threading.Event()
        self._tiers = (
            None if hierarchy is None else TierTransfers(device, hierarchy, self._page_arrived)
        )

    @property
    def is_fetching(self) -> bool:
        """Whether a sequence may be waiting for pages to move, in either direction."""
        return bool(self.peers.exports) or (self._tiers is not None and self._tiers.is_fetching)

    def delays(self, scheduler: Scheduler, sequence: Sequence, cached: int) -> bool:
        """Whether a sequence that could be admitted should wait for stored pages."""
        if self._tiers is not None and self._tiers.delays(scheduler, sequence, cached):
            return True
        self.peers.admit(sequence, cached)
        return False

    def still_delays(self, sequence: Sequence) -> bool:
        return self._tiers is not None and self._tiers.still_delays(sequence)

    def restore(self, scheduler: Scheduler, seconds: float) -> int:
        """Move ready pages for about `seconds`. Call it before a plan.

        Returns the number of pages that came from the tiers.
        """
        self._page_arrived.clear()
        self.peers.export(scheduler)
        return 0 if self._tiers is None else self._tiers.restore(scheduler, seconds)

    def wait(self) -> None:
        self._page_arrived.wait(_WAIT_SECONDS)

    def wake(self) -> None:
        """End a `wait`. Any thread may call it."""
        self._page_arrived.set()

    def save(self, plan: StepPlan) -> None:
        """Store the pages that the plan has filled. Call it before the commit."""
        if self._tiers is not None:
            self._tiers.save(plan)

    def retire(self, scheduler: Scheduler, sequence: Sequence) -> None:
        """Call it before the scheduler lets go of the sequence."""
        if self._tiers is not None:
            self._tiers.retire(scheduler, sequence)

    def close(self) -> None:
        if self._tiers is not None:
            self._tiers.close()
