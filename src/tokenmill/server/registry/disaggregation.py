"""Opens a served engine to transfers, and has the server at --prefill-url compute long prompts."""

import contextlib
from collections.abc import AsyncIterator
from functools import partial

import httpx

from tokenmill.api.async_engine import AsyncEngine
from tokenmill.contracts.errors import TransferError
from tokenmill.kv_transfer import KvTransfer, PrefillOrder
from tokenmill.kv_transfer.listener import Listener
from tokenmill.kv_transfer.microserving import Microserving
from tokenmill.server.settings import TransferSettings

_LONGEST_CAUSE = 500


def peer_client() -> httpx.AsyncClient:
    """A client for another tokenmill server. Only connecting has a time limit."""
    return httpx.AsyncClient(
        timeout=httpx.Timeout(None, connect=5),
        limits=httpx.Limits(max_connections=None),
        trust_env=False,
    )


@contextlib.asynccontextmanager
async def open_microserving(
    engine: AsyncEngine, settings: TransferSettings, listener: Listener
) -> AsyncIterator[Microserving]:
    transfer = KvTransfer(engine, settings.secret)
    transfer.share(listener)
    async with peer_client() as client, contextlib.aclosing(Microserving(transfer)) as calls:
        if settings.prefill_url is not None:
            request_prefill = partial(_request_prefill, client, settings)
            transfer.offload(request_prefill, settings.min_prompt_tokens, settings.decoder_share)
        yield calls


async def _request_prefill(
    client: httpx.AsyncClient, settings: TransferSettings, order: PrefillOrder
) -> None:
    key = settings.prefill_key
    try:
        response = await client.post(
            f"{settings.prefill_url}/microserving/remote_send",
            json={"kv_addr_info": order.ticket, "begin": order.begin, "end": order.end},
            headers=[] if key is None else [(b"authorization", f"Bearer {key}".encode())],
        )
    except httpx.HTTPError as error:
        raise TransferError(f"The prefill server has not answered: {error!r}") from None
    if response.status_code == httpx.codes.NOT_FOUND:
        raise TransferError(
            "The prefill server has no /microserving. Give it --kv-transfer-address."
        )
    if not response.is_success:
        cause = response.text[:_LONGEST_CAUSE]
        raise TransferError(f"The prefill server answered {response.status_code}: {cause!r}")
