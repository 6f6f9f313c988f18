"""The changes that penalties and biases make to one choice's logits."""

import math
from collections import Counter
from collections.abc import Iterable
from copy import copy

import numpy as np

from tokenmill.contracts.request import SamplingParams
from tokenmill.contracts.sampling import ADJUSTMENT, Records


class Adjustments:
    """A record for each affected token, updated in place so that a step costs no rebuild."""

    def __init__(self, params: SamplingParams, prompt: Iterable[int]) -> None:
        self._params = params
        self._counts: Counter[int] = Counter()
        self._slots: dict[int, int] = {}
        self._records = np.zeros(0, ADJUSTMENT)
        self._has_penalty = bool(
            params.frequency_penalty or params.presence_penalty or params.repetition_penalty != 1
        )
        for token, bias in params.logit_bias.items():
            self._set(token, 1.0, bias)
        # As in transformers, repetition counts the prompt; as at OpenAI, the other two do not.
        if params.repetition_penalty != 1:
            for token in set(prompt):
                self._set(token, params.repetition_penalty, params.logit_bias.get(token, 0.0))

    def count(self, token: int) -> None:
        if not self._has_penalty:
            return
        params = self._params
        self._counts[token] += 1
        penalty = params.presence_penalty + params.frequency_penalty * self._counts[token]
        self._set(token, params.repetition_penalty, params.logit_bias.get(token, 0.0) - penalty)

    def copy(self) -> "Adjustments":
        if not self._has_penalty:  # Then nothing changes it.
            return self
        other = copy(self)
        other._counts, other._slots = self._counts.copy(), self._slots.copy()
        other._records = self._records.copy()
        return other

    def records(self, banned: Iterable[int] = ()) -> Records:
        records = self._records[: len(self._slots)]
        if bans := [(token, 1.0, -math.inf) for token in banned]:
            return np.concatenate([records, np.array(bans, ADJUSTMENT)])
        return records

    def _set(self, token: int, penalty: float, bias: float) -> None:
        slot = self._slots.setdefault(token, len(self._slots))
        if slot == len(self._records):
            self._records = np.resize(self._records, 2 * slot + 16)
        self._records[slot] = (token, penalty, bias)
