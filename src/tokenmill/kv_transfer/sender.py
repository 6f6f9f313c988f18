"""The prefill worker's side of one transfer."""

import asyncio
import contextlib
from typing import Any

from tokenmill.contracts.errors import TransferError
from tokenmill.contracts.request import EngineRequest, SamplingParams, Update, Wake
from tokenmill.engine.tiers.peers import Export
from tokenmill.frontend.model import LoadedModel
from tokenmill.kv_transfer.connection import HEARTBEAT_SECONDS, Connection
from tokenmill.kv_transfer.protocol import (
    TransferTicket,
    check_identity,
    receive_prompt,
    transfers_of,
)


async def send_pages(model: LoadedModel, ticket: TransferTicket, secret: str) -> None:
    """Compute a ticket's prompt and send its KV pages. Returns once the decoder has them all."""
    connection = await Connection.to_decoder(ticket.host, ticket.port)
    with connection.closing():
        await connection.authenticate(secret, is_decoder=False)
        await connection.send(ticket.transfer_id)
        order = await connection.receive()
        adapter = _check_order(model, ticket, order)
        await connection.send("accepted")
        request = EngineRequest(
            ticket.transfer_id,
            [await receive_prompt(connection)],
            SamplingParams(),
            cache_salt=order["cache_salt"],
            adapter=adapter,
            is_export=True,
            priority=order["priority"],
        )
        await _compute_and_send(model, request, order["pages"], connection)
        await connection.receive()


def _check_order(model: LoadedModel, ticket: TransferTicket, order: dict[str, Any]) -> int | None:
    """Refuse an order that this worker cannot compute. Returns its index of the adapter."""
    check_identity(model, order["identity"])
    length = ticket.end - order["source_length"]
    if max(length + 1, order["source_length"]) > model.context_window:
        raise TransferError(
            f"The prefill worker's context window of {model.context_window} tokens "
            f"is too small for {ticket.end + 1}."
        )
    if order["adapter"] is None:
        return None
    digests = model.loop.core.adapter_digests
    if order["adapter"] not in digests:
        raise TransferError("The prefill worker has no adapter with the weights of the decoder's.")
    return digests.index(order["adapter"])


async def _compute_and_send(
    model: LoadedModel, request: EngineRequest, pages: list[tuple[int, int]], connection: Connection
) -> None:
    transfers, news = transfers_of(model), asyncio.Event()
    event_loop = asyncio.get_running_loop()
    updates: list[Update] = []

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # The event loop has closed.
            event_loop.call_soon_threadsafe(news.set)

    def deliver(last: list[Update]) -> Wake:
        updates.extend(last)
        return wake

    length = len(request.prompts[0].tokens) - 1
    export = Export(transfers.peers.device, pages, length, wake)
    model.loop.call(lambda _: transfers.peers.exports.setdefault(request.id, export))
    submission = model.loop.submit(request, deliver)
    try:
        for _ in pages:
            while not export.copies:
                if updates:
                    cause = updates[-1].error or "Its engine was reset."
                    raise TransferError(f"The prefill worker has failed: {cause}")
                transfers.wake()
                await _wait_with_heartbeat(news, connection)
            await connection.send_bytes(export.copies.popleft())
    finally:
        model.loop.withdraw(submission)
    await connection.send({"cached_tokens": export.cached_tokens})


async def _wait_with_heartbeat(news: asyncio.Event, connection: Connection) -> None:
    """The heartbeat also shows when the decoder has left, since it cannot be written then."""
    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(news.wait(), HEARTBEAT_SECONDS)
    if not news.is_set():
        await connection.send_heartbeat()
    news.clear()
