"""Messages between ranks: a JSON header and named arrays, and batches in that form."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.contracts.batch import Batch
from tokenmill.parallel.link import Link

Arrays = dict[str, NDArray[Any]]

# Every array starts at a multiple of this, so that a view of any type is aligned.
_ALIGNMENT = 8
INPUT_PREFIX = "input "
"""Comes before the name of each of a batch's named inputs."""


@dataclass(frozen=True)
class Message:
    header: dict[str, Any]
    arrays: Arrays = field(default_factory=dict)


def send_message(link: Link, message: Message) -> None:
    layout = {name: (array.dtype.str, array.shape) for name, array in message.arrays.items()}
    pieces = []
    for array in message.arrays.values():
        pieces += [array.tobytes(), bytes(-array.nbytes % _ALIGNMENT)]
    link.send([message.header, layout], b"".join(pieces))


def receive_message(link: Link, may_take_long: bool = False) -> Message:
    header, layout = link.receive(may_take_long)
    data, start = link.receive_bytes(), 0
    arrays: Arrays = {}
    for name, (dtype, shape) in layout.items():
        array = arrays[name] = np.frombuffer(data, dtype, math.prod(shape), start).reshape(shape)
        start += array.nbytes + -array.nbytes % _ALIGNMENT
    return Message(header, arrays)


def batch_message(header: dict[str, Any], batch: Batch) -> Message:
    """A field that is a tuple, such as `block_tables`, becomes `block_tables 0` and so on."""
    arrays: Arrays = {}
    tuples: dict[str, int] = {}
    for name, value in vars(batch).items():
        if isinstance(value, tuple):
            tuples[name] = len(value)
            arrays |= {f"{name} {index}": array for index, array in enumerate(value)}
        elif name == "inputs":
            arrays |= {INPUT_PREFIX + key: array for key, array in value.items()}
        elif value is not None:
            arrays[name] = value
    return Message(header | {"tuples": tuples}, arrays)


def batch_of(message: Message) -> Batch:
    arrays = message.arrays
    values: dict[str, Any] = {
        one.name: arrays[one.name] for one in fields(Batch) if one.name in arrays
    }
    for name, length in message.header["tuples"].items():
        values[name] = tuple(arrays[f"{name} {index}"] for index in range(length))
    inputs = {
        name.removeprefix(INPUT_PREFIX): arrays[name]
        for name in arrays
        if name.startswith(INPUT_PREFIX)
    }
    return Batch(**values, inputs=inputs)
