"""Rotary position frequencies, from the old and the new spellings in a config."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenmill.models.config import Config

Frequencies = NDArray[np.float64]

_LARGEST_HEAD = 8192


@dataclass(frozen=True)
class Rope:
    frequencies: Frequencies
    context_window: int
    scale: float = 1.0


def read_rope(config: Config, head_size: int, context_window: int) -> Rope:
    kind, settings, theta = rope_settings(config)
    if head_size % 2 or head_size > _LARGEST_HEAD:
        raise config.error(f"the head size must be even and up to {_LARGEST_HEAD}, not {head_size}")
    if settings.number("partial_rotary_factor", config.number("partial_rotary_factor", 1)) != 1:
        raise config.error("partial_rotary_factor is not supported for this family")
    frequencies = plain_frequencies(theta, head_size)
    if "divisors" in settings:  # GGUF stores Llama 3's scaling as its result.
        frequencies /= settings.numbers("divisors", len(frequencies))
    return _SCALINGS[kind](Rope(frequencies, context_window), settings, theta)


def plain_frequencies(theta: float, head_size: int) -> Frequencies:
    return theta ** -(np.arange(0, head_size, 2) / head_size)


def rope_settings(config: Config) -> tuple[str, Config, float]:
    """The kind of scaling, its settings, and the base."""
    settings = _settings(config)
    # Users add rope_scaling by hand, also to configs that keep the base under rope_parameters.
    theta = config.number("rope_theta", 10_000)
    for section in (config.section("rope_parameters"), settings):
        theta = section.number("rope_theta", theta)
    if theta <= 1:
        raise config.error(f"rope_theta must be above 1, not {theta}")
    key = "rope_type" if "rope_type" in settings or "type" not in settings else "type"
    return settings.choice(key, tuple(_SCALINGS), "default"), settings, theta


def _settings(config: Config) -> Config:
    settings = config.section("rope_scaling")
    if not settings.values:
        settings = config.section("rope_parameters")
    by_layer_type = any(isinstance(value, dict) for value in settings.values.values())
    if by_layer_type and "full_attention" not in settings:
        raise settings.error("there are no settings for full_attention layers")
    return settings.section("full_attention") if by_layer_type else settings


def _unscaled(plain: Rope, settings: Config, theta: float) -> Rope:
    return plain


def _linear(plain: Rope, settings: Config, theta: float) -> Rope:
    return Rope(plain.frequencies / settings.number("factor"), plain.context_window)


def _slow_down(frequencies: Frequencies, factor: float, share: Frequencies) -> Frequencies:
    """Divide by `factor` where `share` is 1 or more, not at all from 0 down, and blend between."""
    share = np.clip(share, 0, 1)
    return frequencies * (1 - share + share / factor)


def _llama3(plain: Rope, settings: Config, theta: float) -> Rope:
    trained_window = settings.size("original_max_position_embeddings", plain.context_window)
    few, many = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    if few > many:
        raise settings.error("low_freq_factor must not exceed high_freq_factor")
    turns = trained_window * plain.frequencies / (2 * math.pi)
    share = (many - turns) / max(many - few, 1e-9)
    frequencies = _slow_down(plain.frequencies, settings.number("factor"), share)
    return Rope(frequencies, plain.context_window)


def _yarn(plain: Rope, settings: Config, theta: float) -> Rope:
    trained_window = settings.size("original_max_position_embeddings", plain.context_window)
    factor = settings.number("factor", plain.context_window / trained_window)
    pairs = len(plain.frequencies)

    def pair_with(turns: float) -> float:
        """The index of the frequency that turns this often within the trained window."""
        return pairs * math.log(trained_window / (2 * math.pi * turns), theta)

    first = pair_with(settings.number("beta_fast", 32))
    last = pair_with(settings.number("beta_slow", 1))
    if settings.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    share = (np.arange(pairs, dtype=np.float64) - first) / ((last - first) or 0.001)

    def magnitude(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    scale = magnitude(1)
    if settings.values.get("mscale") and settings.values.get("mscale_all_dim"):
        scale = magnitude(settings.number("mscale")) / magnitude(settings.number("mscale_all_dim"))
    # Qwen's instructions add the scaling and leave max_position_embeddings as it was.
    window = max(plain.context_window, int(trained_window * factor))
    frequencies = _slow_down(plain.frequencies, factor, share)
    return Rope(frequencies, window, settings.number("attention_factor", scale))


_SCALINGS: dict[str, Callable[[Rope, Config, float], Rope]] = {
    "default": _unscaled,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
}
