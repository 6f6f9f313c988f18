"""The engine core: plans, submits and collects steps. `loop` runs it on a thread."""

import time
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tokenmill.contracts.backend import Executor
from tokenmill.contracts.errors import ConstraintError, GenerationError, StepError
from tokenmill.contracts.request import Delta, EncodeRequest, EngineRequest, Update
from tokenmill.engine.choice import Choice
from tokenmill.engine.counters import Counters, observe
from tokenmill.engine.encoder import Encoder, EncoderLoad, Encoding
from tokenmill.engine.generation import Generation
from tokenmill.engine.long_spans import LongSpans
from tokenmill.engine.pacer import Pacer
from tokenmill.engine.speculation.speculator import Speculator
from tokenmill.engine.steps import Step, StepQueue
from tokenmill.engine.tiers.transfers import Transfers
from tokenmill.engine.trace import Traces
from tokenmill.scheduler.draft_pages import settle_draft
from tokenmill.scheduler.prefix_index import root_key
from tokenmill.scheduler.scheduler import Scheduler, SchedulerLimits
from tokenmill.scheduler.sequence import Sequence
from tokenmill.scheduler.step_plan import StepPlan, Work
from tokenmill.system.out_of_memory import plain_message
from tokenmill.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class CoreSettings:
    limits: SchedulerLimits
    context_window: int
    shares_prefixes: bool = True
    """Whether one request may reuse another's pages. Its own choices always do."""
    tracing: bool = False
    adapter_digests: tuple[str, ...] = ()
    adapter_tokenizers: tuple[Tokenizer, ...] = ()


class EngineCore:
    def __init__(
        self,
        executor: Executor,
        tokenizer: Tokenizer,
        settings: CoreSettings,
        speculator: Speculator | None = None,
        transfers: Transfers | None = None,
        on_close: Callable[[], None] = lambda: None,
    ) -> None:
        self._on_close = on_close
        self._transfers = transfers
        self._choices: dict[Sequence, Choice] = {}
        self._in_flight = StepQueue(
            executor, self._choices, speculator, len(settings.limits.groups)
        )
        self._long_spans = LongSpans(executor, self._in_flight)
        self._last_collected = 0.0
        self.scheduler = Scheduler(settings.limits, self._transfers, self._in_flight.stages)
        self.counters = Counters()
        self.traces = Traces() if settings.tracing else None
        self._executor = executor
        self._tokenizer = tokenizer
        self._settings = settings
        self._speculator = speculator
        if speculator is not None and transfers is not None:
            transfers.device.on_import = speculator.forget_page
        self._pacer = Pacer(settings.limits.chunk_tokens)
        self._encoder = Encoder(executor, settings.limits.input_rows)
        self._encodings: dict[str, Encoding] = {}
        self._generations: dict[str, Generation] = {}
        self._searching: dict[str, Generation] = {}
        self._updates: list[Update] = []

    @property
    def has_work(self) -> bool:
        return bool(self._generations or self._encodings or self._in_flight)

    @property
    def encoder_load(self) -> EncoderLoad:
        return self._encoder.load()

    @property
    def transfers(self) -> Transfers | None:
        return self._transfers

    @property
    def adapter_digests(self) -> tuple[str, ...]:
        return self._settings.adapter_digests

    def cache_root(self, request: EngineRequest) -> bytes:
        """The root of a request's hash chain, unique if the prefix cache is off. Thread-safe."""
        audience = "everyone" if self._settings.shares_prefixes else uuid.uuid4().hex
        adapter = "" if request.adapter is None else self._settings.adapter_digests[request.adapter]
        return root_key(audience, request.cache_salt, adapter)

    def add(self, request: EngineRequest | EncodeRequest, arrived: float) -> None:
        """Queue a request, whose tokens must be in the vocabulary and prompts in the window."""
        if isinstance(request, EncodeRequest):
            self._encodings[request.id] = Encoding(
                request, arrived, self._encoder, self.counters, self._finish_encoding
            )
            return
        root = self.cache_root(request)
        window, limits = self._settings.context_window, self._settings.limits
        tokenizer = self._tokenizer
        if request.adapter is not None:
            tokenizer = self._settings.adapter_tokenizers[request.adapter]
        try:
            generation = Generation(request, arrived, root, tokenizer, window, limits)
        except Exception as error:
            self._updates.append(Update(request.id, error=_as_generation_error(error)))
            return
        self._generations[request.id] = generation
        if generation.searches:
            self._searching[request.id] = generation
        for choice in generation.scorers or generation.choices:
            self._choices[choice.sequence] = choice
            self.scheduler.add(choice.sequence)

    def abort(self, request_id: str) -> None:
        if request_id in self._encodings:
            self._finish_encoding(
                Update(request_id, error=GenerationError("The request was aborted."))
            )
        if (generation := self._generations.get(request_id)) is None:
            return
        unfinished = [choice for choice in generation.choices if not choice.sequence.finished]
        try:
            deltas = [choice.finish("abort", Delta(choice.index)) for choice in unfinished]
        except Exception as error:
            self._fail(generation, error)
        else:
            self._report(request_id, deltas)

    def reset(self) -> None:
        """Abort every request, empty the prefix cache and the suffix index, zero the counters."""
        for request_id in [*self._generations, *self._encodings]:
            self.abort(request_id)
        while self._in_flight:
            self._collect()
        self.scheduler = Scheduler(self._settings.limits, self._transfers, self._in_flight.stages)
        self.counters = Counters()
        if self._speculator is not None:
            self._speculator.reset()

    def close(self) -> None:
        """Finish writing to the cache tiers, and end any other ranks."""
        if self._transfers is not None:
            self._transfers.close()
        self._on_close()

    def take_updates(self) -> list[Update]:
        updates, self._updates = self._updates, []
        return updates

    def step(self) -> None:
        """A fault in one request's tokens ends that request. Any other fault is raised."""
        start = time.monotonic()
        if (starved := self.scheduler.out_of_memory()) is not None:
            generation = self._generations[self._choices[starved].request_id]
            self._fail(generation, _out_of_memory(starved))
            return
        scheduler, pacer = self.scheduler, self._pacer
        pacer.begin_step(scheduler.running if scheduler.limits.mixes_phases else ())
        if self._transfers is not None:
            # Restoring takes the place of prefill, and leaves half of its time to other prompts.
            seconds = pacer.seconds(0) / 2
            self.counters.restored_pages += self._transfers.restore(scheduler, seconds)
        plan = scheduler.plan(
            pacer.chunk_tokens,
            not self._in_flight,
            self._in_flight.chain_to,
            pacer.holds_streams,
            self._long_spans.are_possible,
        )
        self._long_spans.make_way(plan)
        if plan.work:
            try:
                self._submit(plan, start)
            except StepError as error:
                self._fail_plan(plan, error)
        has_run = bool(plan.work or self._in_flight)
        if self._in_flight and not plan.work:
            self._collect()
        while len(self._in_flight) >= self._in_flight.depth:
            self._collect()
        if self._long_spans.has_work():
            has_run = True
            self._advance_long_span()
        for generation in list(self._searching.values()):
            has_run |= self._advance_searches(generation)
        can_go_on = self._move_barriers()
        if self._encoder.has_work:
            self._advance_encoder()
            self._move_barriers()
        elif not (has_run or can_go_on):
            if self._transfers is None or not self._transfers.is_fetching:
                raise RuntimeError("the scheduler has requests, but none that it can run")
            self._transfers.wait()

    def _advance_encoder(self) -> None:
        start, has_encodings = time.monotonic(), bool(self._encodings)
        try:
            self._encoder.advance(self._pacer.seconds if self.scheduler.running else None)
        except StepError as error:
            self._fail_all(self._encoder.owners_at_work, error)
        if has_encodings:
            self.counters.prefill_seconds += time.monotonic() - start

    def _submit(self, plan: StepPlan, start: float) -> None:
        """The plan counts as computed at once, since the executor keeps the order of steps."""
        self._in_flight.submit(plan, self.scheduler, start)
        self._commit(plan)

    def _collect(self) -> None:
        """Wait for the oldest step in flight, and accept its tokens."""
        step = self._in_flight.collect()
        # Steps in flight overlap, and the time that they share is counted once.
        self._account(step, time.monotonic() - max(step.start, self._last_collected))
        self._pacer.observe(step.plan, step.seconds)
        if step.error is not None:
            self._fail_plan(step.plan, step.error)
        else:
            self._accept(step)
            if self._speculator is not None:
                self._speculator.observe(step.plan, step.drafts, step.seconds)
        if (following := self._in_flight.awaits_sampling) is not None:
            self._commit(self.scheduler.confirm_chained_rows(following))
            self._in_flight.send_sampling()

    def _advance_long_span(self) -> None:
        if (step := self._long_spans.advance(self.scheduler, self._pacer.seconds)) is None:
            return
        self._account(step, step.seconds)
        if step.error is not None:
            self._fail_plan(step.plan, step.error)
            return
        self._commit(step.plan)
        if self._speculator is not None:
            self._speculator.observe(step.plan, step.drafts, step.seconds)

    def _advance_searches(self, generation: Generation) -> bool:
        """Returns whether any beam search of the request has moved on."""
        has_moved = False
        for search in list(generation.searches):
            try:
                has_moved |= search.advance(self.scheduler)
                deltas = search.deltas() if search.is_done else []
            except ConstraintError as error:
                self._fail(generation, error)
                return True
            if search.has_begun:
                self._time_first_token(generation, time.monotonic())
            if search.is_done:
                has_moved = True
                generation.searches.remove(search)
                for scorer in search.scorers:
                    self._unschedule(scorer)
                self._report(generation.request.id, deltas)
        return has_moved

    def _commit(self, plan: StepPlan) -> None:
        if self._transfers is not None:
            self._transfers.save(plan)
        self.scheduler.commit(plan)

    def _move_barriers(self) -> bool:
        """Move barriers past the encoder outputs that have arrived. Returns whether any moved."""
        has_moved = False
        for sequence in self.scheduler.running:
            if sequence.barrier is not None and (attached := self._choices[sequence].attached):
                barrier = attached.barrier(sequence.computed, self._encoder)
                has_moved |= barrier != sequence.barrier
                sequence.barrier = barrier
        return has_moved

    def _finish_encoding(self, update: Update) -> None:
        self._encoder.cancel(self._encodings.pop(update.request_id))
        self._updates.append(update)

    def _accept(self, step: Step) -> None:
        deltas: dict[str, list[Delta]] = {}
        # Once a step is chained to this one, the scratch pages are its rows' and no draft's.
        is_followed = self._in_flight.awaits_sampling is not None
        drafted = set() if is_followed else {draft.work for draft in step.drafts}
        # The time of each choice's previous token. Most choices share one, from the last step.
        last_times: list[float] = []
        now = time.monotonic()
        for work, rows in step.samples:
            if work.sequence.finished:  # Aborted in flight, or by another choice's fault.
                continue
            choice = self._choices[work.sequence]
            try:
                new_deltas, confirmed = choice.accept_all(work, rows)
            except Exception as error:
                deltas.pop(choice.request_id, None)
                self._fail(self._generations[choice.request_id], error)
                continue
            if work in drafted:
                self._settle_draft(work, confirmed)
            if not new_deltas:
                continue
            if choice.last_token_time is None:
                self._time_first_token(self._generations[choice.request_id], now)
            else:
                last_times.append(choice.last_token_time)
            choice.last_token_time = now
            if (earlier := deltas.setdefault(choice.request_id, new_deltas)) is not new_deltas:
                earlier += new_deltas
        for last_time in set(last_times):
            observe(self.counters.between_tokens, now - last_time, last_times.count(last_time))
        for request_id, new_deltas in deltas.items():
            self._report(request_id, new_deltas)

    def _settle_draft(self, work: Work, confirmed: int) -> None:
        self.counters.count_draft(len(work.draft), confirmed)
        settle_draft(self.scheduler.groups, work, confirmed)
        if confirmed:
            self._commit(StepPlan([Work(work.sequence, work.end, work.end + confirmed, range(0))]))

    def _time_first_token(self, generation: Generation, now: float) -> None:
        if generation.first_token is None:
            generation.first_token = now
            seconds = generation.request.waited + now - generation.arrived
            observe(self.counters.to_first_token, seconds)

    def _report(self, request_id: str, deltas: list[Delta]) -> None:
        stats = None
        for delta in deltas:
            if delta.finish_reason is None:
                continue
            generation = self._generations[request_id]
            self._retire(generation, generation.choices[delta.index])
            if generation.unfinished == 0:
                stats = generation.stats()
                self.counters.count_request(stats, generation.request.waited)
        self._updates.append(Update(request_id, deltas, stats))

    def _fail(self, generation: Generation, error: Exception) -> None:
        for choice in generation.choices:
            if not choice.sequence.finished:
                self._retire(generation, choice)
        self._updates.append(Update(generation.request.id, error=_as_generation_error(error)))

    def _fail_plan(self, plan: StepPlan, error: StepError) -> None:
        self.scheduler.abandon(plan)
        sequences = (work.sequence for work in plan.work if not work.sequence.finished)
        ids = {self._choices[sequence].request_id for sequence in sequences}
        self._fail_all([self._generations[one] for one in ids], error)

    def _fail_all(self, owners: Iterable[object], error: StepError) -> None:
        """Give each request a new error, since the traceback would hold the step's memory."""
        for owner in owners:
            if isinstance(owner, Generation):
                self._fail(owner, GenerationError(str(error)))
            elif isinstance(owner, Encoding):
                self._finish_encoding(Update(owner.request_id, error=GenerationError(str(error))))

    def _unschedule(self, choice: Choice) -> None:
        if self._choices.pop(choice.sequence, None) is not None:
            if self._transfers is not None:
                self._transfers.retire(self.scheduler, choice.sequence)
            self.scheduler.finish(choice.sequence)
        choice.sequence.finished, choice.attached = True, None

    def _retire(self, generation: Generation, choice: Choice) -> None:
        self._unschedule(choice)
        generation.unfinished -= 1
        if generation.unfinished == 0:
            for scorer in generation.scorers:
                self._unschedule(scorer)
            self._searching.pop(generation.request.id, None)
            self._encoder.cancel(generation)
            del self._generations[generation.request.id]

    def _account(self, step: Step, seconds: float) -> None:
        start, end = step.start, time.monotonic()
        prefill_rows = decode_rows = 0
        for work in step.plan.work:
            if (choice := self._choices.get(work.sequence)) is None:  # Aborted in flight.
                continue
            tokens, decodes = work.end - work.start, work.start >= choice.prompt_length
            if decodes:
                decode_rows += tokens
                if self.traces is None:
                    continue
            else:
                prefill_rows += tokens
            generation = self._generations[choice.request_id]
            if self.traces is not None:
                if generation.started is None:
                    self.traces.record(choice.request_id, "queue", generation.arrived, start, 0, 0)
                phase = "decode" if decodes else "prefill"
                self.traces.record(choice.request_id, phase, start, end, choice.index, tokens)
            generation.started = generation.started or start
        self._last_collected = end
        if prefill_rows or decode_rows:
            self.counters.count_step(prefill_rows, decode_rows, seconds)


def _out_of_memory(sequence: Sequence) -> GenerationError:
    return GenerationError(
        f"The machine has no memory left for this request's KV cache, after {sequence.computed} "
        "tokens. Other programs or models have taken what was free when this model was loaded. "
        "Stop one of them, send a shorter prompt, or give --kv-cache-dtype q8."
    )


def _as_generation_error(error: Exception) -> GenerationError:
    if isinstance(error, GenerationError):
        return error
    wrapped = GenerationError(f"This request failed: {plain_message(error) or repr(error)}")
    wrapped.__cause__ = error
    return wrapped
