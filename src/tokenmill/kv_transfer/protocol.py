"""What a decoder and a prefill worker exchange: a ticket, the model's identity and a prompt."""

import asyncio
import base64
import hashlib
import hmac
import json
from collections.abc import Mapping
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np
from typing_extensions import Self

from tokenmill.contracts.errors import ConfigError, TransferError
from tokenmill.contracts.prompt import Attachment, EncoderInput, Prompt
from tokenmill.contracts.request import EngineRequest
from tokenmill.engine.tiers.transfers import Transfers
from tokenmill.frontend.model import LoadedModel
from tokenmill.kv_transfer.connection import Connection

_PROTOCOL_VERSION = 2
_FEATURES = "features"
_TYPES: dict[str, Any] = {"f": np.float32, "i": np.int32}


@dataclass(frozen=True)
class TransferTicket:
    """A decoder's signed request for pages. A prefill worker connects only to its address."""

    host: str
    port: int
    transfer_id: str
    begin: int
    """How many of the prompt's tokens the decoder has cached."""
    end: int
    """The decoder wants the state after this many tokens."""
    prompt_digest: str

    def signed(self, secret: str) -> str:
        body = base64.urlsafe_b64encode(json.dumps(astuple(self)).encode())
        return (body + b"." + _signature(body, secret)).decode()

    @classmethod
    def verified(cls, text: str, secret: str) -> Self:
        body, _, signature = text.encode(errors="replace").partition(b".")
        if not hmac.compare_digest(signature, _signature(body, secret)):
            raise TransferError("The ticket is not signed with this worker's transfer secret.")
        return cls(*json.loads(base64.urlsafe_b64decode(body)))


def _signature(body: bytes, secret: str) -> bytes:
    return hmac.digest(secret.encode(), b"ticket" + body, "sha256").hex().encode()


def transfers_of(model: LoadedModel) -> Transfers:
    if (transfers := model.loop.core.transfers) is None:
        raise ConfigError(
            f"{model.name} cannot be prefilled on another worker. "
            "That needs a model that generates text, and does not run through transformers."
        )
    return transfers


def identity_of(model: LoadedModel) -> dict[str, str]:
    """What two workers must agree on, for the pages of one to be valid on the other."""
    peers = transfers_of(model).peers
    return {
        "version of the transfer protocol": str(_PROTOCOL_VERSION),
        **peers.identity,
        "page size": str(peers.device.page_bytes),
    }


def check_identity(model: LoadedModel, decoders: Mapping[str, str]) -> None:
    differing = [name for name, own in identity_of(model).items() if decoders.get(name) != own]
    if differing:
        raise TransferError(
            f"The prefill worker and the decoder differ in their {'; '.join(differing)}."
        )


def prompt_digest(request: EngineRequest, number: int) -> str:
    tokens = np.array(request.prompts[number].tokens, "<i8")
    return hashlib.sha256(tokens.tobytes()).hexdigest()


def prompt_up_to(prompt: Prompt, length: int) -> Prompt:
    """The first `length` tokens and one more, which is not computed, so that none is sampled."""
    attachments = [own for own in prompt.attachments if own.start < length]
    return replace(prompt, tokens=prompt.tokens[: length + 1], attachments=attachments)


async def send_prompt(connection: Connection, prompt: Prompt) -> None:
    """Send a message with the tokens and the attachments, and then each encoder input once."""
    inputs = {id(own.encoder_input): own.encoder_input for own in prompt.attachments}
    numbers = {key: number for number, key in enumerate(inputs)}
    attachments = [
        {
            "input": numbers[id(own.encoder_input)],
            "start": own.start,
            "rows": None if own.rows is None else [own.rows.start, own.rows.stop],
            "grid": own.grid,
        }
        for own in prompt.attachments
    ]
    await connection.send([list(prompt.tokens), prompt.source_length, attachments, len(inputs)])
    for encoder_input in inputs.values():
        await _send_encoder_input(connection, encoder_input)


async def receive_prompt(connection: Connection) -> Prompt:
    tokens, source_length, described, count = await connection.receive()
    inputs = [await _receive_encoder_input(connection) for _ in range(count)]
    attachments = [
        Attachment(
            inputs[own["input"]],
            own["start"],
            own["rows"] and range(*own["rows"]),
            own["grid"] and tuple(own["grid"]),
        )
        for own in described
    ]
    return Prompt(tokens, attachments, source_length)


async def _send_encoder_input(connection: Connection, encoder_input: EncoderInput) -> None:
    arrays = dict(encoder_input.inputs)
    if encoder_input.features is not None:
        arrays[_FEATURES] = await asyncio.to_thread(encoder_input.features)
    fields = {
        "program": encoder_input.program,
        "tokens": list(encoder_input.tokens),
        "out_rows": list(encoder_input.out_rows),
        "token_types": list(encoder_input.token_types or ()),
        "positions": list(encoder_input.positions or ()),
        "deepstack_width": encoder_input.deepstack_width,
        "arrays": [[name, array.dtype.kind, array.shape] for name, array in arrays.items()],
    }
    await connection.send(fields)
    for array in arrays.values():
        await connection.send_bytes(np.ascontiguousarray(array, _TYPES[array.dtype.kind]).data)


async def _receive_encoder_input(connection: Connection) -> EncoderInput:
    fields: dict[str, Any] = await connection.receive()
    arrays = {
        name: np.frombuffer(await connection.receive_bytes(), _TYPES[kind]).reshape(shape)
        for name, kind, shape in fields["arrays"]
    }
    features = arrays.pop(_FEATURES, None)
    return EncoderInput(
        fields["program"],
        fields["tokens"],
        fields["out_rows"],
        fields["token_types"] or None,
        fields["positions"] or None,
        None if features is None else features.view,
        arrays,
        fields["deepstack_width"],
    )
