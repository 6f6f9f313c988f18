"""LoRA adapters (arXiv:2106.09685) as PEFT saves them, with whole modules and trained tokens."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.ir.arrays import F32
from tokenmill.ir.naming import Source
from tokenmill.ir.plan import ModelPlan
from tokenmill.loaders.arrays import ArrayCatalog, StoredArray
from tokenmill.loaders.checkpoint import Checkpoint, Vocabulary
from tokenmill.loaders.digest import digest_files
from tokenmill.loaders.files import changed, damaged, read_json, require_flags, stamp_of, token_ids
from tokenmill.loaders.huggingface.safetensors_files import ADAPTER_FILES, list_arrays
from tokenmill.loaders.huggingface.store import SafetensorsStore
from tokenmill.loaders.tensors import Tensor, shape_of
from tokenmill.loaders.tokenizers.folder import read_chat_settings, read_vocabulary, tokenizer_names
from tokenmill.quant.formats import FLOATS

_PREFIX = "base_model.model."
# PEFT's wrappers around a module, which some releases leave in the saved names.
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|modules_to_save(\.default)?)(?=\.)")
_UNSUPPORTED = re.compile(
    r"use_(?!rslora$).*|(?!loftq|eva|corda|lora_ga|megatron).*_config"
    "|lora_bias|layer_replication|alora_invocation_tokens|target_parameters"
)
# These initializations change the base model's weights, and so need that changed base.
_BASE_CHANGING_INITS = ("pissa", "olora", "corda", "loftq", "lora_ga")
_CLASSIFIERS = ("score.weight", "classifier.weight", "classifier.out_proj.weight")


@dataclass(frozen=True)
class Change:
    """What an adapter does to one of the plan's tensors, in this order."""

    saved: Tensor | None = None
    """Takes the tensor's place. A table of the vocabulary may have another number of rows."""
    tokens: tuple[list[int], F32] | None = None
    """Rows of such a table, and their new values."""
    factors: tuple[F32, F32] | None = None
    """down of [rank, columns] and the scaled up of [rows, rank], whose product is added."""


class AdapterConfig:
    """adapter_config.json, checked for what would run wrongly."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / ADAPTER_FILES[0]
        self.values = values = read_json(self.path)
        self.stamp = stamp_of(self.path)
        require_flags(values, ["use_rslora", "ensure_weight_tying"], self.path)
        refused = [key for key, value in values.items() if value and _UNSUPPORTED.fullmatch(key)]
        if values.get("peft_type", "LORA") != "LORA":
            refused.append("peft_type")
        if str(values.get("init_lora_weights")).startswith(_BASE_CHANGING_INITS):
            refused.append("init_lora_weights")
        if refused:
            raise ModelLoadError(
                f"{self.path}: {refused[0]} {values[refused[0]]!r} is not supported. "
                "Merge the adapter into the model with PEFT."
            )

    def scale(self, module: str, rank: int) -> float:
        try:
            patterns: Mapping[str, Any] = self.values.get("alpha_pattern") or {}
            own = (
                alpha
                for pattern, alpha in patterns.items()
                if re.fullmatch(rf"(.*\.)?({pattern})", module)
            )
            alpha = float(next(own, self.values.get("lora_alpha", 8)))
            if not math.isfinite(alpha):
                raise ValueError(f"{alpha} is not finite")
        except (AttributeError, OverflowError, TypeError, ValueError, re.error) as error:
            raise damaged(self.path, f"lora_alpha or alpha_pattern is malformed: {error}") from None
        return alpha / (math.sqrt(rank) if self.values.get("use_rslora") else rank)

    def trained_tokens(self, module: str, rows: int) -> list[int]:
        tokens = self.values.get("trainable_token_indices")
        if isinstance(tokens, dict):
            tokens = next((own for name, own in tokens.items() if module.endswith(name)), None)
        if not isinstance(tokens, list) or not all(type(t) is int and t >= 0 for t in tokens):
            raise damaged(self.path, f"trainable_token_indices lists no tokens for {module}")
        if max(tokens, default=0) >= rows:
            raise ModelLoadError(
                f"{self.path} trains the token {max(tokens)}, and the embedding has {rows} rows. "
                "Save the adapter with save_embedding_layers=True."
            )
        return tokens

    def unties(self, module: str) -> bool:
        """Whether PEFT trained a copy of this module, which a tied head does not follow."""
        copied = self.values.get("modules_to_save")
        is_copied = isinstance(copied, list) and module.endswith(tuple(map(str, copied)))
        return is_copied and not self.values.get("ensure_weight_tying")


class Adapter:
    """An adapter's tensors, under the names of its base model's plan."""

    def __init__(self, folder: Path, plan: ModelPlan) -> None:
        self.folder = folder
        self._config = AdapterConfig(folder)
        self._naming = naming = plan.naming
        path = folder / ADAPTER_FILES[1]
        if not path.exists() and (pickled := path.with_suffix(".bin")).exists():
            raise ModelLoadError(
                f"{pickled} is pickled, and could run code when it is read. "
                "Save the adapter as safetensors."
            )
        self._arrays = ArrayCatalog(folder, "the base model", list_arrays(path))
        self._arrays.rename(lambda name: naming.usual_name(_unwrapped(name)))
        self._arrays.skip_all(lambda name: ".original_module." in name)
        self._saved = SafetensorsStore(self._arrays, {}, self._config.path)
        self._saved.naming = naming

        tables = [spec for spec in plan.weights.values() if spec.role == "vocabulary"]
        self._tied_to = {head: spec.name for spec in tables for head in spec.copies}
        names = [*(spec.name for spec in tables), *self._tied_to]
        saved_rows = (rows for name in names if (rows := self._saved_rows(name)))
        self.vocabulary_size = next(saved_rows, plan.vocabulary_size)
        self._is_grown = self.vocabulary_size > plan.vocabulary_size
        self._tables = names

    @property
    def classes(self) -> int | None:
        """The number of classes, if the adapter makes a classifier of its base."""
        if self._config.values.get("task_type") != "SEQ_CLS":
            return None
        return next(filter(None, map(self._saved_rows, _CLASSIFIERS)), None)

    @property
    def changes_tied_head(self) -> bool:
        """Whether the adapter has a tensor for an embedding or a head that the base ties."""
        names = (*self._tied_to, *self._tied_to.values())
        modules = tuple(f"{_module(self._naming.source(name))}." for name in names)
        stored = (self._naming.usual_name(_unwrapped(array.name)) for array in self._arrays.all)
        return any(name.startswith(modules) for name in stored)

    def digest(self) -> str:
        content = digest_files(self.folder / name for name in ADAPTER_FILES)
        self._arrays.require_unchanged()
        if stamp_of(self._config.path) != self._config.stamp:
            raise changed(self._config.path)
        return content

    def change(self, name: str, rows: int, columns: int | None) -> Change:
        """`rows` and `columns` are those of the plan's tensor `name`."""
        if name in self._tables or (name == "lm_head.bias" and self._saved.has(name)):
            rows = self.vocabulary_size
        change = self._own_change(name, rows, columns)
        if change.saved is None and (embedding := self._tied_to.get(name)):
            shared = self._own_change(embedding, rows, columns)
            if shared.saved is None or not self._config.unties(_trained(shared.saved.origin)):
                change = replace(change, saved=shared.saved, tokens=change.tokens or shared.tokens)
        if change.saved is None and self._is_grown and name in self._tables:
            raise ModelLoadError(
                f"{self.folder} adds tokens, but holds no {self._naming.source(name).name} for "
                "them. Save the adapter with save_embedding_layers=True."
            )
        return change

    def finish(self, remedy: str = "merge it with PEFT") -> None:
        """Refuses the adapter if `change` has not taken all its tensors."""
        if unused := self._arrays.untaken:
            raise ModelLoadError(
                f"{unused[0]} adapts no layer of the model that can be adapted. "
                f"Check that the adapter is for this model, or {remedy}."
            )

    def _saved_rows(self, name: str) -> int | None:
        if not self._saved.has(name):
            return None
        return next(iter(self._arrays.look(self._naming.source(name).name).shape), None)

    def _own_change(self, name: str, rows: int, columns: int | None) -> Change:
        saved = self._saved.tensor(name, shape_of(rows, columns)) if self._saved.has(name) else None
        if columns is None:
            return Change(saved)
        source = self._naming.source(name)
        tokens = self._tokens(source, rows, columns)
        return Change(saved, tokens, self._factors(source, rows, columns))

    def _tokens(self, source: Source, rows: int, columns: int) -> tuple[list[int], F32] | None:
        if (name := f"{_module(source)}.trainable_tokens_delta") not in self._arrays:
            return None
        tokens = self._config.trained_tokens(_trained(self._arrays.look(name)), rows)
        # Despite its name, the tensor holds the rows themselves.
        return tokens, self._read(name, (len(tokens), columns))

    def _factors(self, source: Source, rows: int, columns: int) -> tuple[F32, F32] | None:
        module = _module(source)
        is_lookup = f"{module}.lora_embedding_A" in self._arrays
        first = f"{module}.lora_embedding_A" if is_lookup else f"{module}.lora_A.weight"
        if first not in self._arrays:
            return None
        rank = max((*self._arrays.look(first).shape[:1], 1))
        if is_lookup:
            up = self._read(first, (rank, rows)).T
            down = self._read(f"{module}.lora_embedding_B", (columns, rank)).T
        else:
            down = self._read(first, (rank, columns))
            total = source.pick.total if source.pick else rows
            up = self._read(f"{module}.lora_B.weight", (total, rank))
            up = up[source.pick.rows()] if source.pick else up
        trained = _trained(self._arrays.look(first)).removesuffix(".lora_A")
        return down, up * np.float32(self._config.scale(trained, rank))

    def _read(self, name: str, shape: tuple[int, int]) -> F32:
        array = self._arrays.take(name, FLOATS, shape)
        values = array.read().astype(np.float32)
        if not np.isfinite(values).all():
            raise damaged(array.path, f"{array.name} holds values that are not finite")
        return values


def _unwrapped(stored: str) -> str:
    return _WRAPPERS.sub("", stored.removeprefix(_PREFIX))


def _module(source: Source) -> str:
    return source.name.removesuffix(".weight")


def _trained(array: StoredArray) -> str:
    """The array's module under the trainer's name, by which adapter_config.json knows it."""
    return _unwrapped(array.name).rpartition(".")[0]


def with_adapter_settings(base: Checkpoint, folder: Path) -> Checkpoint:
    """The checkpoint with an adapter's tokenizer, template, end tokens and sampling defaults."""
    vocabulary = _with_own_tokenizer(base.vocabulary, folder)
    named, templates = read_chat_settings(folder)
    end_tokens = vocabulary.end_tokens
    if (end := named.get("eos_token")) is not None:
        if (token := vocabulary.tokenizer.token_to_id(end)) is None:
            raise ModelLoadError(
                f"{folder}: the adapter's eos_token {end!r} is not a token of the base model. "
                "Check that the adapter is for this model, and save its tokenizer with it."
            )
        end_tokens |= {token}
    if (path := folder / "generation_config.json").exists():
        base = replace(base, generation_config=read_json(path), generation_origin=str(path))
        end_tokens |= token_ids(base.generation_config, "eos_token_id", path)
    if templates:  # Such a template writes its own first tokens.
        vocabulary = replace(vocabulary, chat_templates=templates, chat_prefix=())
    named_tokens = {**vocabulary.named_tokens, **named}
    return replace(
        base, vocabulary=replace(vocabulary, named_tokens=named_tokens, end_tokens=end_tokens)
    )


def _with_own_tokenizer(base: Vocabulary, folder: Path) -> Vocabulary:
    """An adapter that adds no token shares the base's tokenizer, and what is built on it."""
    names = [path.name for path in folder.iterdir()]
    if not set(tokenizer_names(names)) <= set(names):
        return base
    own = read_vocabulary(folder).tokenizer
    tokens = [
        (tokenizer.get_vocab_size(), tokenizer.get_added_tokens_decoder())
        for tokenizer in (own, base.tokenizer)
    ]
    return base if tokens[0] == tokens[1] else replace(base, tokenizer=own)
