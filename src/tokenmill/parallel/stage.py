"""One loaded pipeline stage. It turns each message from the stage before into one for the next.

Steps and copies of pages go round the stages in one order, so a page is never read too early.
"""

import time
from dataclasses import replace
from itertools import accumulate

import numpy as np

from tokenmill.contracts.backend import Backend, Capacity, WeightSource
from tokenmill.contracts.batch import Batch
from tokenmill.contracts.sampling import ADJUSTMENT, ROW_PARAMS, SamplingMetadata
from tokenmill.ir.passes import crossing
from tokenmill.ir.plan import ModelPlan
from tokenmill.parallel import stages
from tokenmill.parallel.messages import INPUT_PREFIX, Arrays, Message, batch_message, batch_of

TAP_PREFIX = "output "
"""Comes before the name of each of the whole program's taps in a step's answer."""


def step_message(key: int, batch: Batch, sampling: SamplingMetadata | None) -> Message:
    """Without `sampling`, the answer has the output rows' logits in place of their samples."""
    message = batch_message({"do": "run", "id": key, "seconds": 0.0}, batch)
    if sampling is not None:
        message.arrays["params"] = sampling.params.view(np.uint8)
        message.arrays["adjustments"] = sampling.adjustments.view(np.uint8)
        message.arrays["masks"] = sampling.masks
    return message


class Stage:
    def __init__(
        self,
        index: int,
        backend: Backend,
        plan: ModelPlan,
        weights: WeightSource,
        span: stages.Span,
        capacity: Capacity,
    ) -> None:
        """`plan` and `capacity` are the whole model's."""
        own = stages.stage_of(plan, span)
        self.executor = backend.load(own, weights, stages.stage_capacity(plan, span, capacity))
        self.page_sizes = [
            self.executor.export_page(group, 0).nbytes for group in range(len(plan.state))
        ]
        self._page = f"page {index}"
        whole, main = plan.programs["main"], own.programs["main"]
        self._hidden = None if stages.is_last(plan, span) else stages.hidden_state_name(plan, span)
        handed_on = crossing(whole, span[1])
        # The arrays that no later stage reads.
        spent = crossing(whole, span[0]).keys() - handed_on.keys()
        self._spent = {INPUT_PREFIX + name for name in spent}
        self._taps = [
            (INPUT_PREFIX if name in handed_on else TAP_PREFIX) + name
            for name in list(main.outputs)[1:]
        ]
        self._tap_ends = list(accumulate(tap.width for tap in main.taps))

    def handle(self, message: Message) -> Message | None:
        """None where nothing is left to pass on."""
        header, arrays = message.header, dict(message.arrays)
        if header["do"] == "run":
            return self._run(message)
        if header["do"] == "export":
            page = self.executor.export_page(header["group"], header["page"])
            return Message(header, arrays | {self._page: np.frombuffer(page, np.uint8)})
        self.executor.import_page(header["group"], header["page"], arrays.pop(self._page).data)
        return Message(header, arrays) if arrays else None

    def _run(self, message: Message) -> Message:
        start, batch, arrays = time.monotonic(), batch_of(message), message.arrays
        if self._hidden is None:
            taps = {name: array for name, array in arrays.items() if name.startswith(TAP_PREFIX)}
            passed = taps | self._finish(batch, arrays)
        else:
            batch = stages.with_every_row(batch)
            passed = {name: array for name, array in arrays.items() if name not in self._spent}
            if batch.features is not None:  # Later stages need to know only that there are some.
                passed["features"] = batch.features[:0]
            passed[INPUT_PREFIX + self._hidden] = self.executor.forward(batch)
        if self._taps:
            own = np.hsplit(self.executor.tapped(batch), self._tap_ends[:-1])
            passed |= zip(self._taps, own, strict=True)
        seconds = message.header["seconds"] + time.monotonic() - start
        return replace(message, header=message.header | {"seconds": seconds}, arrays=passed)

    def _finish(self, batch: Batch, arrays: Arrays) -> Arrays:
        if "params" not in arrays:
            return {"logits": self.executor.forward(batch)}
        sampling = SamplingMetadata(
            arrays["params"].view(ROW_PARAMS),
            arrays["adjustments"].view(ADJUSTMENT),
            arrays["masks"],
        )
        return {"samples": self.executor.step(batch, sampling).view(np.uint8)}
