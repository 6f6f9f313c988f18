"""A prompt as it crosses a connection: a message of tokens, and then each image's rows."""

import asyncio
import hashlib
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tokenmill.api.kv_transfer.connection import Connection
from tokenmill.contracts.prompt import Attachment, Passage, Prompt
from tokenmill.contracts.request import Request


def prompt_digest(request: Request, number: int) -> str:
    tokens = np.array(request.prompts[number].tokens, "<i8")
    return hashlib.sha256(tokens.tobytes()).hexdigest()


def prompt_up_to(prompt: Prompt, length: int) -> Prompt:
    """One more token stays, which the prefill worker does not compute, so that it samples none."""
    attachments = [own for own in prompt.attachments if own.start < length]
    return replace(prompt, tokens=prompt.tokens[: length + 1], attachments=attachments)


async def send_prompt(connection: Connection, prompt: Prompt) -> None:
    await connection.send([list(prompt.tokens), prompt.source_length, len(prompt.attachments)])
    for attachment in prompt.attachments:
        passage = attachment.passage
        rows = None if passage.features is None else await asyncio.to_thread(passage.features)
        fields = {
            "start": attachment.start,
            "program": passage.program,
            "tokens": list(passage.tokens),
            "out_rows": [passage.out_rows.start, passage.out_rows.stop, passage.out_rows.step],
            "token_types": list(passage.token_types or ()),
            "positions": list(passage.positions or ()),
            "shape": None if rows is None else rows.shape,
        }
        await connection.send(fields)
        if rows is not None:
            await connection.send_bytes(np.ascontiguousarray(rows, np.float32).data)


async def receive_prompt(connection: Connection) -> Prompt:
    tokens, source_length, count = await connection.receive()
    attachments = [await _receive_attachment(connection) for _ in range(count)]
    return Prompt(tokens, attachments, source_length)


async def _receive_attachment(connection: Connection) -> Attachment:
    fields: dict[str, Any] = await connection.receive()
    features = None
    if fields["shape"] is not None:
        rows = np.frombuffer(await connection.receive_bytes(), np.float32)
        features = partial(rows.reshape, tuple(fields["shape"]))
    passage = Passage(
        fields["program"],
        fields["tokens"],
        range(*fields["out_rows"]),
        fields["token_types"] or None,
        fields["positions"] or None,
        features,
    )
    return Attachment(passage, fields["start"])
