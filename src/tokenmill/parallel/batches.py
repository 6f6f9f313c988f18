"""A batch on a link, as its shapes and two flat arrays."""

from typing import Any

import numpy as np

from tokenmill.contracts.batch import Batch
from tokenmill.parallel.link import Link


def send_batch(link: Link, command: dict[str, Any], batch: Batch) -> None:
    arrays = {name: value for name, value in vars(batch).items() if value is not None}
    tables, features = arrays.pop("page_tables"), arrays.pop("features", None)
    shapes = {name: array.shape for name, array in arrays.items()}
    sizes = {
        "tables": [table.shape for table in tables],
        "features": getattr(features, "shape", None),
    }
    link.send(command | {"shapes": shapes} | sizes)
    numbers = [array.ravel() for array in (*arrays.values(), *tables)]
    link.send_array(np.concatenate(numbers, dtype=np.int32))
    if features is not None:
        link.send_array(features)


def receive_batch(link: Link, command: dict[str, Any]) -> Batch:
    shapes = [*command["shapes"].values(), *command["tables"]]
    edges = np.cumsum([np.prod(shape, dtype=int) for shape in shapes])
    pieces = np.split(link.receive_array(np.int32), edges[:-1])
    arrays = [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]
    fields: dict[str, Any] = dict(zip(command["shapes"], arrays, strict=False))
    if command["features"] is not None:
        fields["features"] = link.receive_array(np.float32).reshape(command["features"])
    return Batch(**fields, page_tables=tuple(arrays[len(command["shapes"]) :]))
