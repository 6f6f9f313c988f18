"""The changes that penalties, biases and the model's rules make to one choice's logits."""

import math
from collections import ChainMap, Counter, deque
from collections.abc import Iterable
from copy import copy
from functools import cached_property

import numpy as np

from tokenmill.contracts.prompt import Prompt
from tokenmill.contracts.request import SamplingParams
from tokenmill.contracts.sampling import ADJUSTMENT, Records
from tokenmill.engine.generation_config_processor import GenerationConfigProcessor


class RequestProcessors:
    """Starts each choice's processors. Biases and a prompt's penalties are worked out once."""

    def __init__(self, params: SamplingParams) -> None:
        self._params = params
        self._latest: tuple[Prompt, LogitsProcessors] | None = None

    def start(self, prompt: Prompt, max_tokens: int) -> "LogitsProcessors":
        if self._latest is None or self._latest[0] is not prompt:
            self._latest = prompt, LogitsProcessors(self._params, prompt, max_tokens, *self._biases)
        return self._latest[1].copy()

    @cached_property
    def _biases(self) -> tuple[dict[int, int], Records]:
        biases = self._params.logit_bias
        records = np.array([(token, 1.0, bias) for token, bias in biases.items()], ADJUSTMENT)
        return {token: slot for slot, token in enumerate(biases)}, records


class LogitsProcessors:
    """A record for each affected token, updated in place so that a step costs no rebuild."""

    def __init__(
        self,
        params: SamplingParams,
        prompt: Prompt,
        max_tokens: int,
        bias_slots: dict[int, int],
        bias_records: Records,
    ) -> None:
        """`bias_slots` gives a token's index in `bias_records`. Neither is changed."""
        self._params = params
        self._frequency_penalty = params.options.get("frequency_penalty") or 0.0
        self._presence_penalty = params.options.get("presence_penalty") or 0.0
        self._repetition_penalty = params.options.get("repetition_penalty") or 1.0
        self._counts: Counter[int] = Counter()
        # Only the first map changes, so copies share the others.
        self._slots: ChainMap[int, int] = ChainMap({}, bias_slots)
        self._size = len(bias_records)
        self._records = bias_records
        self._rules = (
            None
            if params.rules is None
            else GenerationConfigProcessor(params.rules, prompt, max_tokens)
        )
        self._window: deque[int] = deque()
        self._has_penalty = params.repeat_last_n != 0 and bool(
            self._frequency_penalty or self._presence_penalty or self._repetition_penalty != 1
        )
        if self._has_penalty:
            self._records = bias_records.copy()
            self._penalize_prompt([token for token in prompt.tokens if token >= 0])
            self._slots = self._slots.new_child()

    @property
    def forces_end(self) -> bool:
        return self._rules is not None and self._rules.forces_end

    @property
    def forced_tokens(self) -> tuple[int, ...]:
        return () if self._rules is None else self._rules.forced_tokens

    @property
    def is_idle(self) -> bool:
        """Whether it changes no logit, whatever tokens follow."""
        return not (self._has_penalty or self._size) and self._rules is None

    def count(self, token: int) -> None:
        if self._rules is not None:
            self._rules.add(token)
        if self._has_penalty:
            self._penalize(token)

    def copy(self) -> "LogitsProcessors":
        if not self._has_penalty and self._rules is None:  # Then nothing changes it.
            return self
        other = copy(self)
        if self._has_penalty:
            other._counts, other._slots = self._counts.copy(), self._slots.copy()
            other._records, other._window = self._records.copy(), self._window.copy()
        other._rules = None if self._rules is None else self._rules.copy()
        return other

    def records(self, banned: Iterable[int] = ()) -> Records:
        records = self._records[: self._size]
        first = [] if self._rules is None else self._rules.adjustments()
        first += [(token, 1.0, -math.inf) for token in banned]
        return np.concatenate([np.array(first, ADJUSTMENT), records]) if first else records

    def _penalize_prompt(self, tokens: list[int]) -> None:
        params = self._params
        if (last := params.repeat_last_n) is not None:
            # As in llama.cpp, the window makes no difference between prompt and reply.
            for token in tokens[-last:] if last > 0 else tokens:
                self._penalize(token)
        elif self._repetition_penalty != 1:
            # As in transformers, repetition counts the prompt; as at OpenAI, the other two do not.
            for token in set(tokens):
                self._set(token, self._repetition_penalty, params.logit_bias.get(token, 0.0))

    def _penalize(self, token: int) -> None:
        self._change_count(token, 1)
        if (last := self._params.repeat_last_n or 0) > 0:
            self._window.append(token)
            if len(self._window) > last:
                self._change_count(self._window.popleft(), -1)

    def _change_count(self, token: int, change: int) -> None:
        params = self._params
        self._counts[token] += change
        bias = params.logit_bias.get(token, 0.0)
        if count := self._counts[token]:
            penalty = self._presence_penalty + self._frequency_penalty * count
            self._set(token, self._repetition_penalty, bias - penalty)
        else:
            self._set(token, 1.0, bias)

    def _set(self, token: int, penalty: float, bias: float) -> None:
        for slots in self._slots.maps:  # This is several times as fast as the chain's own lookup.
            if (slot := slots.get(token)) is not None:
                break
        else:
            slot = self._slots[token] = self._size
            self._size += 1
        if slot == len(self._records):
            self._records = np.resize(self._records, slot + slot // 8 + 16)
        self._records[slot] = (token, penalty, bias)
