"""Assembles a running model from a name and settings."""

import logging
import math
import os
import sys
from dataclasses import dataclass

from tokenmill.api.config import EngineConfig
from tokenmill.api.opening import open_model
from tokenmill.api.sampling_options import SamplingResolver
from tokenmill.api.sizing import size_engine
from tokenmill.backends.select import open_backend
from tokenmill.contracts.errors import ConfigError
from tokenmill.engine.core import CoreSettings, EngineCore
from tokenmill.engine.loop import EngineLoop
from tokenmill.loaders.sources.downloads import without_secrets
from tokenmill.text.chat_template import ChatTemplate
from tokenmill.text.grammar.compiler import GrammarCompiler
from tokenmill.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_STALL_SECONDS = 120


@dataclass(frozen=True)
class LoadOptions:
    config: EngineConfig
    device: str
    quantization: str | None
    threads: int | None
    enable_tracing: bool


@dataclass(frozen=True)
class LoadedModel:
    name: str
    config: EngineConfig
    device: str
    context_window: int
    vocabulary_size: int
    tokenizer: Tokenizer
    chat_template: ChatTemplate
    sampling: SamplingResolver
    grammars: GrammarCompiler
    loop: EngineLoop


def load_model(options: LoadOptions) -> LoadedModel:
    name = str(options.config.model)
    stall_seconds = _stall_seconds()
    backend = open_backend(options.device, options.threads)
    model = open_model(name, options.quantization)
    plan = model.plan.with_cache_format(options.config.kv_cache_dtype)
    weights, vocabulary = model.weights, model.checkpoint.vocabulary
    tokenizer = Tokenizer(vocabulary.tokenizer)
    resolver = SamplingResolver(model.checkpoint, tokenizer.control_ids, plan.vocabulary_size)
    sizing = size_engine(
        options.config,
        plan.context_window,
        backend.available_memory(),
        lambda rows, out_rows: backend.footprint(plan, weights, rows, out_rows),
        options.quantization,
    )
    summary = f"{without_secrets(name)} ({model.formats}) on {backend.description}"
    _announce(f"{summary}\n{sizing.describe()}", options.config.verbose)

    settings = CoreSettings(
        limits=sizing.limits,
        context_window=sizing.context_window,
        state_groups=len(plan.state),
        shares_prefixes=options.config.prefix_cache_mode != "disable",
        tracing=options.enable_tracing,
    )
    core = EngineCore(backend.load(plan, weights, sizing.limits.capacity), tokenizer, settings)
    return LoadedModel(
        name=without_secrets(name),
        config=sizing.config,
        device=backend.description,
        context_window=sizing.context_window,
        vocabulary_size=plan.vocabulary_size,
        tokenizer=tokenizer,
        chat_template=ChatTemplate(
            vocabulary.chat_templates, vocabulary.named_tokens, tokenizer, vocabulary.chat_prefix
        ),
        sampling=resolver,
        grammars=GrammarCompiler(tokenizer, resolver.end_tokens, plan.vocabulary_size),
        loop=EngineLoop(core, stall_seconds),
    )


def _announce(message: str, verbose: bool) -> None:
    if verbose:
        print("tokenmill: " + message.replace("\n", "\n  "), file=sys.stderr, flush=True)
    else:
        logger.info(message)


def _stall_seconds() -> float:
    text = os.environ.get("TOKENMILL_STALL_SECONDS") or str(_STALL_SECONDS)
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 1e6:
        raise ConfigError(f"TOKENMILL_STALL_SECONDS must be above 0 and up to 1e6, not {text!r}.")
    return seconds
