"""A request for an encoder's outputs while the engine works on it."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

from tokenmill.contracts.batch import F32
from tokenmill.contracts.errors import GenerationError
from tokenmill.contracts.request import EncodeRequest, RequestStats, Update
from tokenmill.engine.encoder import Encoder


class Encoding:
    def __init__(
        self,
        request: EncodeRequest,
        arrived: float,
        encoder: Encoder,
        finish: Callable[[Update], None],
    ) -> None:
        self.request_id = request.id
        self._request = request
        self._arrived = arrived
        self._finish = finish
        self._outputs: dict[int, F32] = {}
        for index, passage in enumerate(request.passages):
            encoder.add(self, passage, partial(self._take, index))

    def _take(self, index: int, rows: F32) -> None:
        self._outputs[index] = rows
        request = self._request
        if len(self._outputs) < len(request.passages):
            return
        outputs = [self._outputs[index] for index in range(len(request.passages))]
        if not np.isfinite(np.concatenate(outputs)).all():
            problem = "The model produced NaN or infinite values. Its weights may be damaged."
            self._finish(Update(request.id, error=GenerationError(problem)))
            return
        tokens = sum(len(passage.tokens) for passage in request.passages)
        stats = RequestStats(prompt_tokens=tokens, prefill_seconds=time.monotonic() - self._arrived)
        self._finish(Update(request.id, stats=stats, outputs=outputs))
