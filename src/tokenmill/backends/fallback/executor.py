"""Runs each sequence of a batch alone, on the cache that transformers keeps for it.

The engine's pages hold only what a sequence has seen, which is the key to that cache.
"""

import inspect
import logging
from collections import OrderedDict, defaultdict
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tokenmill.backends.reference.sampling import sample
from tokenmill.contracts.batch import Batch
from tokenmill.contracts.sampling import Records, SamplingMetadata
from tokenmill.ir.arrays import F32
from tokenmill.ir.plan import ModelPlan
from tokenmill.ir.state import PAGE_TOKENS, pages_for

logger = logging.getLogger(__name__)

Seen = tuple[int | bytes, ...]
"""Tokens, after the rows of a source as bytes."""
_FAILED = "transformers failed on a request, which therefore gets NaN."
_CACHE_NAMES = ("past_key_values", "cache_params", "state")


@dataclass
class _Session:
    arguments: dict[str, Any]
    """The arguments of every call of the model: the encoder's output, and the KV cache."""
    length: int = 0


class FallbackExecutor:
    def __init__(self, model: Any, plan: ModelPlan, capacity_tokens: int, threads: int) -> None:
        self._model = model
        self._plan = plan
        self._capacity_tokens = capacity_tokens
        self._threads = threads
        self._parameters = inspect.signature(model.forward).parameters
        self._pages: defaultdict[int, list[int | bytes]] = defaultdict(lambda: [0] * PAGE_TOKENS)
        self._sessions: OrderedDict[Seen, list[_Session]] = OrderedDict()

    def forward(self, batch: Batch) -> F32:
        logits = [np.zeros((0, self._plan.vocabulary_size), np.float32)]
        for seen, rows in self._store(batch):
            if wanted := int(np.isin(batch.out_rows, rows).sum()):
                logits.append(self._logits(seen, len(rows), wanted))
        return np.concatenate(logits)

    def step(self, batch: Batch, sampling: SamplingMetadata) -> Records:
        return sample(self.forward(batch), sampling)

    def encode(self, program: str, batch: Batch, seconds: float) -> Generator[None, None, F32]:
        """A source passes through unchanged, and is encoded with its first token."""
        if program == "source":
            return self.forward(batch)
        if self._plan.task != "answer":
            if batch.features is not None:
                return batch.features
            return batch.tokens[:, None].astype(np.float32)
        outputs = []
        for start, stop in zip(batch.row_starts, batch.row_starts[1:], strict=False):
            try:
                outputs.append(self._answer_logits(batch, slice(start, stop)))
            except Exception:
                logger.exception(_FAILED)
                outputs.append(np.full((stop - start, 2), np.nan, np.float32))
            yield
        return np.concatenate(outputs)

    def _store(self, batch: Batch) -> Iterator[tuple[Seen, range]]:
        for _, source, target in batch.copies.tolist():
            self._pages[target] = self._pages[source].copy()
        for index, past in enumerate(batch.past_lens.tolist()):
            rows = range(*batch.row_starts[index : index + 2])
            pages = [
                self._pages[page]
                for page in batch.block_tables[0][index, : pages_for(past + len(rows))].tolist()
            ]
            for place, token in enumerate(batch.tokens[rows].tolist(), past):
                item = (
                    token
                    if token >= 0 or batch.features is None
                    else batch.features[-1 - token].tobytes()
                )
                pages[place // PAGE_TOKENS][place % PAGE_TOKENS] = item
            yield tuple(item for page in pages for item in page)[: past + len(rows)], rows

    def _logits(self, seen: Seen, new: int, wanted: int) -> F32:
        torch.set_num_threads(self._threads)
        tokens = [item for item in seen if isinstance(item, int)]
        try:
            with torch.inference_mode():
                source = seen[: -len(tokens)]
                session = self._take_session(seen[:-new]) or self._start_session(source)
                # Not every architecture can go on from its cache with several tokens at once.
                ends = (
                    range(session.length + 1, len(tokens) + 1) if session.length else [len(tokens)]
                )
                logits = torch.cat([self._call(session, tokens[:end], wanted) for end in ends])
        except Exception:
            logger.exception(_FAILED)
            return np.full((wanted, self._plan.vocabulary_size), np.nan, np.float32)
        self._keep_session(seen, session)
        return np.array(logits[-wanted:, : self._plan.vocabulary_size].numpy(), np.float32)

    def _call(self, session: _Session, tokens: list[int], wanted: int) -> Any:
        name = "decoder_input_ids" if "encoder_outputs" in session.arguments else "input_ids"
        extras = {"use_cache": True, "logits_to_keep": wanted}
        known = {key: value for key, value in extras.items() if key in self._parameters}
        output = self._model(
            **{name: torch.tensor([tokens[session.length :]])}, **session.arguments, **known
        )
        caches = {
            key: output[key]
            for key in _CACHE_NAMES
            if key in self._parameters and output.get(key) is not None
        }
        session.arguments |= caches
        session.length = len(tokens) if caches else 0
        return output.logits[0, -wanted:]

    def _start_session(self, source: Seen) -> _Session:
        if not source:
            return _Session({})
        values = torch.tensor(
            np.frombuffer(b"".join(row for row in source if isinstance(row, bytes)), np.float32)
        )
        if self._plan.task == "caption":
            given = {"pixel_values": values[2:].reshape(1, -1, int(values[0]), int(values[1]))}
        else:
            given = {"input_ids": values.long()[None]}
        if "encoder_outputs" not in self._parameters:
            return _Session(given)
        return _Session({"encoder_outputs": self._model.get_encoder()(**given)})

    def _take_session(self, seen: Seen) -> _Session | None:
        if seen not in self._sessions:
            return None
        session = self._sessions[seen].pop()
        if not self._sessions[seen]:
            del self._sessions[seen]
        return session

    def _keep_session(self, seen: Seen, session: _Session) -> None:
        """Stores a session. The sessions of finished sequences go when their room is needed."""
        self._sessions.setdefault(seen, []).append(session)
        held = sum(len(key) * len(sessions) for key, sessions in self._sessions.items())
        while held > self._capacity_tokens and len(self._sessions) > 1:
            key, sessions = self._sessions.popitem(last=False)
            held -= len(key) * len(sessions)

    def _answer_logits(self, batch: Batch, rows: slice) -> F32:
        """[token, 2]: the logits that the answer starts at the token, and that it ends there."""
        torch.set_num_threads(self._threads)
        given = {"input_ids": batch.tokens}
        if getattr(self._model.config, "type_vocab_size", 0) > 1 and batch.token_types is not None:
            given["token_type_ids"] = batch.token_types
        with torch.inference_mode():
            output = self._model(
                **{name: torch.tensor(ids[None, rows]).long() for name, ids in given.items()}
            )
        return np.stack([output.start_logits[0].numpy(), output.end_logits[0].numpy()], axis=1)
