"""LoRA adapters, as PEFT saves them."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill.contracts.backend import WeightPart, WeightSource
from tokenmill.contracts.batch import F32
from tokenmill.contracts.errors import ModelLoadError
from tokenmill.ir.adapters import adaptable_weights, adapter_weights, with_adapters
from tokenmill.ir.naming import Source
from tokenmill.ir.plan import ModelPlan, WeightSpec
from tokenmill.loaders.arrays import ArrayCatalog
from tokenmill.loaders.digest import digest_files
from tokenmill.loaders.files import changed, damaged, read_json, require_flags, stamp_of
from tokenmill.loaders.huggingface.safetensors_files import list_arrays
from tokenmill.quant.formats import FLOATS, Matrix

ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
_PREFIX = "base_model.model."
_UNSUPPORTED = (
    *("use_dora", "use_qalora", "lora_bias", "modules_to_save", "layer_replication"),
    *("alora_invocation_tokens", "target_parameters", "trainable_token_indices"),
)
# These take their start out of the base model's weights, and so need that changed base.
_CHANGING_STARTS = ("pissa", "olora", "corda", "loftq", "lora_ga")


def attach_adapters(
    plan: ModelPlan, weights: WeightSource, folders: Sequence[Path]
) -> tuple[ModelPlan, "AdaptedWeights"]:
    matrices: dict[str, F32] = {}
    ranks, digests = [], []
    for index, folder in enumerate(folders):
        adapter = _Adapter(folder, plan)
        factors = adapter.factors()
        digests.append(adapter.digest())
        ranks.append({weight: len(down) for weight, (down, _) in factors.items()})
        for weight, pair in factors.items():
            matrices.update(zip(adapter_weights(index, weight), pair, strict=True))
    return with_adapters(plan, ranks), AdaptedWeights(weights, matrices, tuple(digests))


class _Adapter:
    def __init__(self, folder: Path, plan: ModelPlan) -> None:
        self._plan = plan
        self._config_path, weights_path = (folder / name for name in ADAPTER_FILES)
        self._config = read_json(self._config_path)
        self._config_stamp = stamp_of(self._config_path.stat())
        self._check_config()
        if not weights_path.exists() and (pickled := weights_path.with_suffix(".bin")).exists():
            raise ModelLoadError(
                f"{pickled} is pickled, and could run code when it is read. "
                "Save the adapter as safetensors."
            )
        self._arrays = ArrayCatalog(folder, "the base model", list_arrays(weights_path))
        self._arrays.rename(lambda name: plan.naming.usual_name(name.removeprefix(_PREFIX)))

    def digest(self) -> str:
        content = digest_files(self._config_path.with_name(name) for name in ADAPTER_FILES)
        self._arrays.require_unchanged()
        if stamp_of(self._config_path.stat()) != self._config_stamp:
            raise changed(self._config_path)
        return content

    def factors(self) -> dict[str, tuple[F32, F32]]:
        """For each weight that changes, the matrix that narrows and the one that widens."""
        found = {
            name: self._of_weight(self._plan.weights[name])
            for name in adaptable_weights(self._plan)
        }
        if unused := self._arrays.untaken:
            if any(".base_layer." in array.name for array in unused):
                raise ModelLoadError(
                    f"{unused[0].path} also holds the base's embedding or head. "
                    "Save the adapter with save_embedding_layers=False, or merge it with PEFT."
                )
            raise ModelLoadError(
                f"{unused[0]} adapts no linear layer of the model outside its experts. "
                "Check that the adapter is for this model, or merge it with PEFT."
            )
        return {name: pair for name, pair in found.items() if pair is not None}

    def _of_weight(self, spec: WeightSpec) -> tuple[F32, F32] | None:
        """The layers of a fused weight get a block each."""
        downs, blocks, first_row = [], [], 0
        for segment, rows in spec.segments.items():
            for name in (segment, *spec.copies):
                if pair := self._of_layer(self._plan.naming.source(name), rows, spec.columns or 0):
                    downs.append(pair[0])
                    blocks.append(
                        np.pad(pair[1], [(first_row, spec.rows - first_row - rows), (0, 0)])
                    )
            first_row += rows
        return (np.vstack(downs), np.hstack(blocks)) if downs else None

    def _of_layer(self, source: Source, rows: int, columns: int) -> tuple[F32, F32] | None:
        arrays, layer = self._arrays, source.name.removesuffix(".weight")
        down_name, up_name = f"{layer}.lora_A.weight", f"{layer}.lora_B.weight"
        if down_name not in arrays:
            return None
        rank = max((*arrays.look(down_name).shape[:1], 1))
        down = arrays.take(down_name, FLOATS, (rank, columns))
        up = arrays.take(up_name, FLOATS, (source.pick.total if source.pick else rows, rank))
        module = down.name.removeprefix(_PREFIX).removesuffix(".lora_A.weight")
        narrowing = down.read().astype(np.float32)
        widening = up.read(source.pick.rows() if source.pick else ...).astype(np.float32)
        if not (np.isfinite(narrowing).all() and np.isfinite(widening).all()):
            raise damaged(down.path, f"{module} holds values that are not finite")
        return narrowing, widening * np.float32(self._scale(module, rank))

    def _scale(self, module: str, rank: int) -> float:
        config = self._config
        try:
            patterns: Mapping[str, Any] = config.get("alpha_pattern") or {}
            own = (
                alpha
                for pattern, alpha in patterns.items()
                if re.fullmatch(rf"(.*\.)?({pattern})", module)
            )
            alpha = float(next(own, config.get("lora_alpha", 8)))
            if not math.isfinite(alpha):
                raise ValueError(f"{alpha} is not finite")
        except (AttributeError, OverflowError, TypeError, ValueError, re.error) as error:
            raise damaged(
                self._config_path, f"lora_alpha or alpha_pattern is malformed: {error}"
            ) from None
        return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)

    def _check_config(self) -> None:
        config = self._config
        require_flags(config, ["use_rslora"], self._config_path)
        refused = [key for key in _UNSUPPORTED if config.get(key)]
        refused += [
            key
            for key, usual in (("peft_type", "LORA"), ("bias", "none"))
            if config.get(key, usual) != usual
        ]
        if str(config.get("init_lora_weights")).startswith(_CHANGING_STARTS):
            refused.append("init_lora_weights")
        if refused:
            raise ModelLoadError(
                f"{self._config_path}: {refused[0]} {config[refused[0]]!r} is not supported. "
                "Merge the adapter into the model with PEFT."
            )


class AdaptedWeights:
    def __init__(
        self, base: WeightSource, matrices: Mapping[str, F32], adapter_digests: tuple[str, ...]
    ) -> None:
        self.adapter_digests = adapter_digests
        self.description = base.description
        self._base = base
        self._matrices = matrices

    def digest(self) -> str | None:
        """Of the base alone: back ends do not cache the weights of adapters."""
        return self._base.digest()

    def vector(self, name: str) -> F32:
        return self._base.vector(name)

    def parts(self, name: str) -> Sequence[WeightPart]:
        if name not in self._matrices:
            return self._base.parts(name)
        matrix = Matrix(FLOATS["f32"], self._matrices[name])
        return [WeightPart(len(matrix), matrix.format, lambda: iter([matrix]))]
