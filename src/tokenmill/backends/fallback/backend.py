"""Finds what transformers can make of a folder, and loads it."""

import contextlib
import copy
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from tokenmill.backends.fallback.executor import FallbackExecutor
from tokenmill.contracts.backend import Capacity, Footprint
from tokenmill.contracts.errors import ModelLoadError
from tokenmill.ir.arrays import F32
from tokenmill.ir.plan import ModelPlan, SourceInput, Task
from tokenmill.ir.state import PAGE_TOKENS, StateGroup
from tokenmill.system import host

_SAFE = {"trust_remote_code": False, "local_files_only": True}
_CAPTIONERS = ("vision-encoder-decoder", "blip")
_GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "MTModel")
_WINDOW_KEYS = ("max_position_embeddings", "max_seq_len", "context_length", "n_positions")
_USUAL_WINDOW = 2048
_QUESTION_WINDOW = 384
_WHOLE_FILE, _INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
# Older checkpoints store constant masks and tables, and a pooler that these tasks do not read.
_UNUSED_TENSOR = re.compile(
    r"(^|\.)pooler\.|\.(attn|attention)\.bias$|\.(masked_bias|causal_mask|position_ids|inv_freq)$"
)


class FallbackBackend:
    def __init__(
        self, folder: Path, architecture: str, threads: int | None, window: int | None
    ) -> None:
        self._folder = folder
        self._architecture = architecture
        self._threads = threads or host.thread_budget().count
        self.description = f"cpu (transformers), {self._threads} threads"
        with self._explained():
            self._config = config = _read_config(folder)
            task, self._kind = _task_of(config)
            has_decoder = config.model_type == "vision-encoder-decoder"
            self._text = config.decoder if has_decoder else config.get_text_config()
            with torch.device("meta"):
                outline = self._kind.from_config(copy.deepcopy(config), trust_remote_code=False)
            self._parameters = outline.num_parameters()
            if task == "caption":
                self._processor = transformers.AutoImageProcessor.from_pretrained(folder, **_SAFE)
            stated = (getattr(self._text, key, None) for key in _WINDOW_KEYS)
            window = next(filter(None, stated), window or _USUAL_WINDOW)
            if task == "answer":
                window = min(_QUESTION_WINDOW, window - 2)  # RoBERTa skips two positions.
            has_source = task == "caption" or (task == "generate" and config.is_encoder_decoder)
            source = SourceInput(self._start_tokens()) if has_source else None
        state = () if task == "answer" else (StateGroup("full"),)
        self.plan = ModelPlan(
            {}, {}, state, window, self._text.vocab_size, task=task, source=source
        )

    @property
    def end_tokens(self) -> frozenset[int]:
        key = "sep_token_id" if self._config.model_type == "blip" else "eos_token_id"
        ends = getattr(self._text, key, None)
        return frozenset(ends if isinstance(ends, list) else [] if ends is None else [ends])

    def pixel_values(self, image: Any) -> F32:
        return np.asarray(self._processor(image, return_tensors="pt").pixel_values[0], np.float32)

    def footprint(self, capacity: Capacity) -> Footprint:
        """Bytes of memory. Those of a page are an estimate of transformers' own caches."""
        width, layers = (
            getattr(self._text, key, None) or 1 for key in ("hidden_size", "num_hidden_layers")
        )
        page = 2 * 4 * width * layers * PAGE_TOKENS
        return Footprint(
            4 * self._parameters,
            4 * capacity.out_rows * self.plan.vocabulary_size,
            (page,) * len(self.plan.state),
        )

    def load(self, capacity: Capacity) -> FallbackExecutor:
        with self._explained():
            model, report = self._kind.from_pretrained(
                self._folder,
                config=self._config,
                dtype=torch.float32,
                use_safetensors=True,
                output_loading_info=True,
                **_SAFE,
            )
            # The library would fill them with random numbers.
            if missing := sorted(key for key in report["missing_keys"] if ".pooler." not in key):
                raise ValueError(f"the tensor {missing[0]} is missing")
            # The library would leave them out, and so run another model than the one saved.
            unexpected = (
                key for key in report["unexpected_keys"] if not _UNUSED_TENSOR.search(key)
            )
            if name := min(unexpected, default=None):
                raise ValueError(f"the tensor {name} is unexpected, so config.json does not fit it")
        return FallbackExecutor(
            model.eval(), self.plan, sum(capacity.pages) * PAGE_TOKENS, self._threads
        )

    def _start_tokens(self) -> tuple[int, ...]:
        owners = [self._config, self._text]
        if (self._folder / "generation_config.json").exists():
            owners.insert(0, transformers.GenerationConfig.from_pretrained(self._folder))

        def first(*keys: str) -> list[int]:
            found = (getattr(owner, key, None) for key in keys for owner in owners)
            return [token for token in found if token is not None][:1]

        if not (start := first("decoder_start_token_id", "bos_token_id")):
            raise ValueError("decoder_start_token_id is missing")
        return (*start, *first("forced_bos_token_id"))

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The library's errors share no base.
            reason = " ".join(str(error).split())[:300]
            if isinstance(error.__context__ or error, json.JSONDecodeError | UnicodeError):
                reason += " Save the JSON files as UTF-8 without a byte-order mark."
            raise ModelLoadError(
                f"{self._folder}: {self._architecture} has no native kernels, "
                f"and transformers cannot run it: {reason}"
            ) from error


def refusal_of(config: Mapping[str, Any]) -> str | None:
    """Why transformers cannot run a config.json and what would, or None if it may run it."""
    if config.get("model_type") in transformers.CONFIG_MAPPING:
        return None
    unknown = f"transformers {transformers.__version__} does not know it"
    if config.get("auto_map"):
        return (
            f"{unknown}. It comes with code of its own, which tokenmill never runs. "
            "transformers would run that with trust_remote_code=True"
        )
    return f"{unknown}. If it is new, `pip install --upgrade tokenmill transformers`"


def _read_config(folder: Path) -> Any:
    if (folder / "adapter_config.json").exists():
        raise ValueError("it would also load the adapter in this folder. Move that elsewhere")
    config = transformers.AutoConfig.from_pretrained(folder, **_SAFE)
    # Left to itself, the library prefers a stray whole file, or a pickle that the config names.
    config.transformers_weights = _INDEX_FILE if (folder / _INDEX_FILE).exists() else _WHOLE_FILE
    return config


def _task_of(config: Any) -> tuple[Task, Any]:
    name = (config.architectures or [_GENERATORS[0]])[0]
    if name.endswith("ForQuestionAnswering"):
        return "answer", transformers.AutoModelForQuestionAnswering
    if config.model_type in _CAPTIONERS:
        return "caption", transformers.AutoModelForImageTextToText
    if not name.endswith(_GENERATORS):
        raise ValueError(
            "only text generation, question answering and image-to-text take this path"
        )
    if config.is_encoder_decoder:
        return "generate", transformers.AutoModelForSeq2SeqLM
    return "generate", transformers.AutoModelForCausalLM
