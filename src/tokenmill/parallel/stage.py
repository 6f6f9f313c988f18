"""One loaded pipeline stage. It turns each message from the stage before into one for the next.

Steps and copies of pages go round the stages in one order, so a page is never read too early.
"""

import time
from dataclasses import replace
from itertools import accumulate

import numpy as np

from tokenmill.contracts.backend import Backend, Capacity, WeightSource
from tokenmill.contracts.batch import Batch
from tokenmill.contracts.sampling import ADJUSTMENT, RULE, SampleRows
from tokenmill.ir.plan import ModelPlan
from tokenmill.parallel import stages
from tokenmill.parallel.messages import Arrays, Message, batch_message, batch_of


def step_message(key: int, batch: Batch, how: SampleRows | None) -> Message:
    """Without `how`, the answer has the output rows' logits in place of their samples."""
    message = batch_message({"do": "run", "id": key, "seconds": 0.0}, batch)
    if how is not None:
        message.arrays["rules"] = how.rules.view(np.uint8)
        message.arrays["adjustments"] = how.adjustments.view(np.uint8)
        message.arrays["masks"] = how.masks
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
        self._is_last = stages.is_last(plan, span)
        self._taps = stages.own_taps(plan, span)
        self._tap_ends = list(accumulate(tap.width for tap in own.programs["main"].taps))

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
        if self._is_last:
            taps = {name: array for name, array in arrays.items() if name.startswith("tap ")}
            passed = taps | self._finish(batch, arrays)
        else:
            batch = stages.with_every_row(batch)
            hidden = self.executor.forward(batch)
            # The next stage's token -1 - n stands for row n of its features.
            passed = arrays | {"tokens": -1 - batch.out_rows, "features": hidden}
        if self._taps:
            own = np.hsplit(self.executor.tapped(batch), self._tap_ends[:-1])
            passed |= {f"tap {index}": tap for index, tap in zip(self._taps, own, strict=True)}
        seconds = message.header["seconds"] + time.monotonic() - start
        return replace(message, header=message.header | {"seconds": seconds}, arrays=passed)

    def _finish(self, batch: Batch, arrays: Arrays) -> Arrays:
        if "rules" not in arrays:
            return {"logits": self.executor.forward(batch)}
        how = SampleRows(
            arrays["rules"].view(RULE), arrays["adjustments"].view(ADJUSTMENT), arrays["masks"]
        )
        return {"samples": self.executor.step(batch, how).view(np.uint8)}
