"""Assembles a running model from a name and settings."""

import logging
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from tokenmill.api.config import EngineConfig
from tokenmill.api.encoder_inputs import Framing
from tokenmill.api.preparation import PreparedModel
from tokenmill.api.sampling_options import SamplingResolver
from tokenmill.contracts.errors import BadRequestError
from tokenmill.contracts.patience import stall_seconds
from tokenmill.engine.core import CoreSettings, EngineCore
from tokenmill.engine.loop import EngineLoop
from tokenmill.ir.plan import ModelPlan, Task
from tokenmill.loaders.checkpoint import Vocabulary
from tokenmill.loaders.sources.downloads import without_secrets
from tokenmill.text.chat_template import ChatTemplate
from tokenmill.text.grammar.compiler import GrammarCompiler
from tokenmill.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokenmill.api.pictures import Pictures

logger = logging.getLogger(__name__)


_USES: dict[Task, str] = {
    "generate": "generates text. Use chat or plain completions",
    "embed": "gives embeddings. Use the embeddings call",
    "classify": "scores texts. Use rerank or classify",
    "answer": "answers questions about a context. Use chat or plain completions",
    "caption": "describes an image. Use chat completions",
}


@dataclass(frozen=True)
class LoadedModel:
    name: str
    config: EngineConfig
    device: str
    context_window: int
    plan: ModelPlan
    adapters: Sequence[str]
    tokenizer: Tokenizer
    framing: Framing
    chat_template: ChatTemplate
    pictures: "Pictures | None"
    sampling: SamplingResolver
    grammars: GrammarCompiler
    loop: EngineLoop
    adapted: Mapping[str, "LoadedModel"] = field(default_factory=dict)
    """By adapter: the same running model with that one's template, end tokens and defaults."""

    def named(self, name: str | None) -> "LoadedModel":
        return self.adapted.get(name or "", self)

    def require(self, *tasks: Task) -> None:
        if self.plan.task not in tasks:
            raise BadRequestError(f"This model {_USES[self.plan.task]}.", "model")

    def adapter_of(self, name: str | None) -> int | None:
        """Without adapters any name will do. With them, a misspelled one must not get the base."""
        if name in self.adapters:
            return self.adapters.index(name)
        if self.adapters and name and name.removeprefix("HF://") != self.name.removeprefix("HF://"):
            raise BadRequestError(
                f"model must be {self.name} or one of its adapters: {', '.join(self.adapters)}.",
                "model",
            )
        return None


def load_model(prepared: PreparedModel) -> LoadedModel:
    options, model, sizing = prepared.options, prepared.runnable, prepared.sizing
    name = without_secrets(str(options.config.model))
    patience = stall_seconds()
    plan, vocabulary = model.plan, model.checkpoint.vocabulary
    tokenizer, resolver = prepared.tokenizer, prepared.sampling
    heading = f"{name} ({model.formats}) on {model.device}"
    if plan.task == "generate":
        heading += f", speculation {model.speculation}"
    _announce(f"{heading}\n{sizing.describe()}", options.config.verbose)

    framing, pictures = Framing(tokenizer), None
    if model.cut is not None:
        from tokenmill.api.pictures import Pictures  # Pillow is slow to import.

        pictures = Pictures(
            model.cut,
            tokenizer,
            options.allow_media_hosts,
            plan.images.token if plan.images else None,
        )

    def template_of(own: Vocabulary) -> ChatTemplate:
        variables = {**own.named_tokens, **(options.defaults.get("chat_template_kwargs") or {})}
        prefix = own.chat_prefix if pictures is None else tuple(framing.opening())
        return ChatTemplate(own.chat_templates, variables, tokenizer, prefix, pictures)

    settings = CoreSettings(
        limits=sizing.limits,
        context_window=sizing.context_window,
        shares_prefixes=options.config.prefix_cache_mode != "disable" and model.can_share_prefixes,
        tracing=options.enable_tracing,
        adapter_digests=model.adapter_digests,
    )
    executor, speculator, transfers, ranks = model.load(sizing.limits)
    on_close = (lambda: None) if ranks is None else ranks.close
    core = EngineCore(executor, tokenizer, settings, speculator, transfers, on_close)
    loop = EngineLoop(core, patience)
    if ranks is not None:
        ranks.watch(loop.fail)
    base = LoadedModel(
        name=name,
        config=sizing.config,
        device=model.device,
        context_window=sizing.context_window,
        plan=plan,
        adapters=list(options.lora),
        tokenizer=tokenizer,
        framing=framing,
        chat_template=template_of(vocabulary),
        pictures=pictures,
        sampling=resolver,
        grammars=GrammarCompiler(tokenizer, resolver.end_tokens, plan.vocabulary_size),
        loop=loop,
    )
    # Each compiler indexes the vocabulary, so adapters with the same end tokens share one.
    compilers = {resolver.end_tokens: base.grammars}
    adapted = {}
    for adapter, checkpoint, sampling in zip(
        options.lora, model.adapter_checkpoints, prepared.adapter_sampling, strict=True
    ):
        if (ends := sampling.end_tokens) not in compilers:
            compilers[ends] = GrammarCompiler(tokenizer, ends, plan.vocabulary_size)
        is_own = checkpoint.vocabulary != vocabulary
        template = template_of(checkpoint.vocabulary) if is_own else base.chat_template
        adapted[adapter] = replace(
            base, chat_template=template, sampling=sampling, grammars=compilers[ends]
        )
    return replace(base, adapted=adapted)


def _announce(message: str, verbose: bool) -> None:
    if verbose:
        print("tokenmill: " + message.replace("\n", "\n  "), file=sys.stderr, flush=True)
    else:
        logger.info(message)
