"""What the engine is asked for, and what it sends back."""

import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from tokenmill.contracts.constraint import Mask
from tokenmill.contracts.options import SamplingOptions
from tokenmill.contracts.prompt import EncoderInput, Prompt
from tokenmill.contracts.reply_form import ReplyForm
from tokenmill.contracts.token_rules import TokenRules
from tokenmill.ir.arrays import F32

FinishReason = Literal["stop", "length", "tool_calls", "abort"]


@dataclass(frozen=True)
class ThinkingBudget:
    tokens: int
    delimiter: tuple[int, ...]
    """The model's own, which is forced after so many tokens of thoughts."""
    vocabulary_size: int
    message: tuple[int, ...] = ()
    """Forced ahead of the delimiter."""


@dataclass(frozen=True)
class BeamParams:
    width: int
    length_penalty: float
    early_stopping: bool | Literal["never"]
    vocabulary_size: int


@dataclass(frozen=True)
class SamplingParams:
    """Checked values, with the model's defaults filled in."""

    options: SamplingOptions = field(default_factory=SamplingOptions)
    """Temperature, filters and penalties. One that is missing is off, and so is a `top_k` of 0."""
    max_tokens: int | None = None
    min_tokens: int = 0
    repeat_last_n: int | None = None
    """If set, all three penalties count this many last tokens of prompt and reply, or -1 all."""
    rules: TokenRules | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int = 0
    stop: tuple[str, ...] = ()
    stop_tokens: frozenset[int] = frozenset()
    shows_control_tokens: bool = field(default=False, kw_only=True)
    top_logprobs: int | None = None
    """None asks for no log probabilities, and 0 for the chosen token's alone."""
    prompt_top_logprobs: int | None = None
    thinking_budget: ThinkingBudget | None = None
    allowed_tokens: Mask | None = None
    """It stands in where no grammar gives a mask."""
    beams: BeamParams | None = None
    """If set, the choices are the best replies of a beam search, and nothing is sampled."""


@dataclass(frozen=True)
class RemotePrefill:
    """What a prefill worker has put into the prefix cache for one prompt, in whole or in part."""

    transfer_id: str
    page_keys: Sequence[bytes]
    """The hash chain under which the pages lie. The first key is the root."""
    cached_tokens: int
    """The tokens that came from either worker's cache. The others were computed for this prompt."""
    started: float
    """When the decoder began the transfer, by `time.monotonic`."""


@dataclass(frozen=True)
class EngineRequest:
    """`n` choices for each prompt. Choice j of prompt p has the index p * n + j."""

    id: str
    prompts: Sequence[Prompt]
    sampling: SamplingParams
    form: ReplyForm = field(default_factory=ReplyForm)
    n: int = 1
    cache_salt: str = ""
    """Only requests with the same salt share cached pages."""
    adapter: int | None = None
    prefills: Mapping[int, RemotePrefill] = field(default_factory=dict)
    """On a decoder, by the prompt's index."""
    is_export: bool = False
    """On a prefill worker: it stops before its last token, and its id is that of its transfer."""
    priority: int = 0
    """A lower number runs sooner."""
    waited: float = 0.0
    """The seconds between its arrival at a server and at the engine. Latency metrics add them."""

    @property
    def transfer_ids(self) -> list[str]:
        return [self.id] if self.is_export else [one.transfer_id for one in self.prefills.values()]


@dataclass(frozen=True)
class EncodeRequest:
    """Asks for an encoder's output rows for each input, as embedding and classifying do."""

    id: str
    encoder_inputs: Sequence[EncoderInput]
    priority: int = 0
    waited: float = 0.0
    """As in `EngineRequest`."""


ALTERNATIVE = struct.Struct("<id")
"""A token id and its log probability."""


@dataclass(slots=True, init=False)
class TokenLogprob:
    token: int
    logprob: float
    alternatives: bytes
    """A run of `ALTERNATIVE`s, which takes a tenth of the memory of tuples."""

    def __init__(self, token: int, logprob: float, others: Sequence[tuple[int, float]]) -> None:
        self.token, self.logprob = token, logprob
        self.alternatives = b"".join(ALTERNATIVE.pack(*other) for other in others)


@dataclass
class CallDelta:
    """A piece of a tool call. The first piece has the name."""

    index: int
    name: str | None = None
    arguments: str = ""


@dataclass(slots=True)
class Delta:
    """What one choice gained in one step."""

    index: int
    text: str = ""
    reasoning: str = ""
    calls: list[CallDelta] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    prompt_logprobs: Sequence[TokenLogprob] | None = None
    """For every prompt token but the first. Comes with the choice's first delta."""
    finish_reason: FinishReason | None = None
    stop_string: str | None = None
    """The stop string that ended the choice, if one did."""


@dataclass(frozen=True)
class RequestStats:
    prompt_tokens: int
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    forced_tokens: int = 0
    """How many completion tokens a grammar supplied, without sampling."""
    first_tokens: int = 0
    """How many completion tokens were the first of their choice, and so came from prefill."""
    queue_seconds: float = 0.0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0

    @property
    def total_seconds(self) -> float:
        return self.queue_seconds + self.prefill_seconds + self.decode_seconds


@dataclass(slots=True)  # Not frozen, which would triple the time that each step takes to make them.
class Update:
    """What a request has gained. The last update has `stats` or `error`."""

    request_id: str
    deltas: Sequence[Delta] = ()
    stats: RequestStats | None = None
    error: BaseException | None = None
    outputs: Sequence[F32] = ()
    """For an `EncodeRequest`, each input's [output row, width]."""

    @property
    def is_last(self) -> bool:
        return self.stats is not None or self.error is not None


Wake = Callable[[], None]
Deliver = Callable[[list[Update]], Wake | None]
"""Takes a step's updates for one caller, without blocking.

It may return a way to wake that caller. Callers that return the same one, as those on one event
loop do, are woken together when all have their updates.
"""
