"""An engine whose model tries to write a given text, within whatever its grammar allows."""

import json
import random
import shutil

import numpy as np
from tokenizers import AddedToken

from tests.support.checkpoints import edit_json, quiet_engine
from tests.support.faults import core_of
from tests.support.tokenizers import byte_level
from tests.support.tool_templates import MARKERS, template_for
from tokenmill.contracts.sampling import NOTHING_ALLOWED

END = 2


def tool_folder(source, folder, format="hermes", markers="text"):
    """`markers` says whether they are plain "text", "added" tokens or "control" tokens."""
    shutil.copytree(source, folder)
    tokenizer = byte_level()
    if markers != "text":
        special = markers == "control"
        tokenizer.add_tokens([AddedToken(m, special=special, normalized=False) for m in MARKERS])
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", chat_template=template_for(format))
    return folder


def tool_model(source, folder, format="hermes", markers="text", **options):
    folder = tool_folder(source, folder, format, markers)
    return quiet_engine(folder, speculative_mode="disable", **options)  # A puppet has one row.


class Puppet:
    """It cuts its text into tokens at random. A text that is ruled out gives ConstraintError."""

    def __init__(self, engine):
        self._core = core_of(engine)
        self._random = random.Random(0)
        self._text = b""
        self.prompt = None
        tokenizer = self._tokenizer = self._core._tokenizer
        self._bytes = [tokenizer.token_bytes(t) for t in range(tokenizer.backend.get_vocab_size())]
        self._added = set(tokenizer.backend.get_added_tokens_decoder())
        self._real_step = self._core._executor.step
        self._core._executor.step = self._step

    def will_write(self, text):
        self._text = text.encode()

    def _step(self, batch, sampling):
        result = self._real_step(batch, sampling)
        for row in np.flatnonzero(sampling.params["given_token"] < 0):
            result["token"][row, 0] = self._next(sampling.masks[0] if len(sampling.masks) else None)
        return result

    def _next(self, mask):
        (choice,) = self._core._choices.values()
        if not choice.generated:
            self.prompt = self._tokenizer.decode(choice.prompt.tokens, skip_special_tokens=False)
        written = b"".join(self._bytes[t] for t in choice.sequence.tokens[choice.prompt_length :])
        if not self._text.startswith(written):
            return NOTHING_ALLOWED
        rest = self._text[len(written) :]
        fitting = [t for t, piece in enumerate(self._bytes) if rest.startswith(piece)] or [END]
        allowed = [t for t in fitting if mask is None or mask[t // 32] >> t % 32 & 1]
        preferred = [token for token in allowed if token in self._added] or allowed
        return self._random.choice(preferred) if preferred else NOTHING_ALLOWED


def parts_of(choice):
    """Reasoning, content, calls and finish reason of a whole reply."""
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    return message.reasoning_content or "", message.content or "", calls, choice.finish_reason


def join_stream(chunks):
    """The same of a stream."""
    choices = [choice for chunk in chunks for choice in chunk.choices]
    calls = []
    for piece in (piece for choice in choices for piece in choice.delta.tool_calls or ()):
        if piece.id is not None:
            calls.append((piece.function.name, ""))
        assert piece.index == len(calls) - 1
        calls[-1] = (calls[-1][0], calls[-1][1] + piece.function.arguments)
    reasoning = "".join(choice.delta.reasoning_content or "" for choice in choices)
    return reasoning, "".join(c.delta.content for c in choices), calls, choices[-1].finish_reason


def decoded(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]
