"""The transfers that are open between this engine and other workers, and their totals."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

from tokenmill.engine.tiers.device_pages import DevicePages
from tokenmill.engine.tiers.export import Export
from tokenmill.engine.tiers.reservation import Reservation
from tokenmill.scheduler.prefix_index import root_key
from tokenmill.scheduler.scheduler import Scheduler
from tokenmill.scheduler.sequence import Sequence

logger = logging.getLogger(__name__)


@dataclass
class PeerCounters:
    remote_prefills: int = 0
    failures: int = 0
    received_pages: int = 0
    sent_pages: int = 0


class PeerTransfers:
    """Transfers are known by their sequence's `transfer_id`. Only the engine's thread may call."""

    def __init__(self, device: DevicePages, identity: Mapping[str, str]) -> None:
        self.device = device
        self.identity = {name: root_key(value).hex() for name, value in identity.items()}
        """Digests of all that decides a page's bytes, by the names that errors use."""
        self.counters = PeerCounters()
        self.reservations: dict[str, Reservation] = {}
        self.exports: dict[str, Export] = {}

    def reserve(self, scheduler: Scheduler, transfer_id: str, reservation: Reservation) -> bool:
        """Returns False if the KV cache has no room for it yet."""
        has_room = reservation.begin(scheduler, self.reservations.values())
        if has_room:
            self.reservations[transfer_id] = reservation
        return has_room

    def end(self, transfer_id: str) -> None:
        """An id that is unknown, or has ended already, does nothing."""
        if (export := self.exports.pop(transfer_id, None)) is not None:
            self.counters.sent_pages += export.copied_pages
        if (reservation := self.reservations.pop(transfer_id, None)) is not None:
            reservation.end()

    def admit(self, sequence: Sequence, cached: int) -> None:
        """The sequence is about to take its reserved pages, if it has any."""
        transfer_id = sequence.transfer_id
        if transfer_id is None or (reservation := self.reservations.get(transfer_id)) is None:
            return
        self.end(transfer_id)
        if reservation.failure is not None:
            self.count_failure(reservation.failure)
        elif cached < reservation.length:
            self.count_failure("Running requests took the room of the received pages.")
        elif any(reservation.is_wanted):
            self.counters.remote_prefills += 1

    def count_failure(self, cause: str) -> None:
        logger.warning("The decoder computes a prompt itself, since its transfer failed. %s", cause)
        self.counters.failures += 1

    def export(self, scheduler: Scheduler) -> None:
        for sequence in scheduler.running if self.exports else ():
            if sequence.transfer_id in self.exports:
                self.exports[sequence.transfer_id].advance(scheduler, sequence)
