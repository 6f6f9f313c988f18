"""The frequencies of rotary position embeddings (RoPE, arXiv:2104.09864), and their scalings."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenmill.models.config import Config

Frequencies = NDArray[np.float64]

_WITHOUT_EFFECT = (
    # Each of these belongs to some of the scalings, and means nothing to the others.
    *("type", "rope_type", "factor", "original_max_position_embeddings", "attention_factor"),
    *("low_freq_factor", "high_freq_factor", "long_factor", "short_factor", "truncate"),
    *("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "finetuned", "max_position_embeddings"),
    # Text has the same position on every axis. A vision model reads the sections itself.
    *("mrope_section", "mrope_interleaved"),
)


@dataclass(frozen=True)
class Rope:
    frequencies: Frequencies
    """[rotated values of a head / 2], in radians for each position."""
    context_window: int
    scale: float = 1.0
    """A factor on the cosines and sines, which transformers calls `attention_factor`."""


def read_rope(
    config: Config, head_size: int, context_window: int, is_sliding: bool = False
) -> Rope:
    """The RoPE of a config's full-attention layers, or of its sliding-window layers."""
    kind, settings, theta = rope_settings(config, is_sliding)
    share = config.number("partial_rotary_factor", 1)
    for section in (config.section("rope_parameters"), settings):
        share = section.number("partial_rotary_factor", share)
    rotated = int(head_size * min(share, 2) + 1e-6)
    if rotated % 2 or not 0 < rotated <= head_size:
        raise config.error(f"{rotated} values of a head of {head_size} cannot be rotated in pairs")
    frequencies = theta ** -(np.arange(0, rotated, 2) / rotated)
    if kind == "proportional":  # Gemma 4 pairs the whole head, and holds its slowest pairs still.
        frequencies = theta ** -(np.arange(0, head_size, 2) / head_size)
        frequencies[rotated // 2 :] = 0
    if "divisors" in settings:  # GGUF stores Llama 3's scaling as its result.
        frequencies /= settings.numbers("divisors", len(frequencies))
    return _SCALINGS[kind](Rope(frequencies, context_window), settings, theta)


def rope_settings(config: Config, is_sliding: bool = False) -> tuple[str, Config, float]:
    """The `rope_type`, its settings and the base, from `rope_scaling` or `rope_parameters`."""
    settings = config.section("rope_scaling")
    if not settings.values:
        settings = config.section("rope_parameters")
    else:  # It replaces rope_parameters, but for the base and the rotated share.
        replaced = config.section("rope_parameters")
        replaced.ignore(*replaced.values)
    settings.ignore(*_WITHOUT_EFFECT)
    is_local = is_sliding and "rope_local_base_freq" in config
    if any(isinstance(value, dict) for value in settings.values.values()):
        layer_type = "sliding_attention" if is_sliding else "full_attention"
        if layer_type not in settings:
            raise settings.error(f"there are no settings for {layer_type} layers")
        settings = settings.section(layer_type)
        settings.ignore(*_WITHOUT_EFFECT)
    elif is_local:
        return "default", Config({}), config.number("rope_local_base_freq")
    # Users add rope_scaling by hand, also to configs that keep the base under rope_parameters.
    theta = config.number("rope_local_base_freq" if is_local else "rope_theta", 10_000)
    for section in (config.section("rope_parameters"), settings):
        theta = section.number("rope_theta", theta)
    if theta <= 1:
        raise config.error(f"rope_theta must be above 1, not {theta}")
    key = "rope_type" if "rope_type" in settings or "type" not in settings else "type"
    kind = settings.choice(key, tuple(_SCALINGS), "default")
    if _SCALINGS[kind] is _longrope:
        trained = "original_max_position_embeddings"
        settings = settings.with_values(**{trained: config.values.get(trained)})
    return kind, settings, theta


def _unscaled(plain: Rope, settings: Config, theta: float) -> Rope:
    return plain


def _linear(plain: Rope, settings: Config, theta: float) -> Rope:
    return Rope(plain.frequencies / settings.number("factor"), plain.context_window)


def _proportional(plain: Rope, settings: Config, theta: float) -> Rope:
    return _linear(plain, settings.with_defaults(factor=1), theta)


def _slow_down(frequencies: Frequencies, factor: float, share: Frequencies) -> Frequencies:
    """Divide by `factor` where `share` is 1 or more, not at all from 0 down, and blend between."""
    share = np.clip(share, 0, 1)
    return frequencies * (1 - share + share / factor)


def _llama3(plain: Rope, settings: Config, theta: float) -> Rope:
    """Llama 3.1 slows the frequencies that turn only a few times within the trained window."""
    trained_window = settings.size("original_max_position_embeddings", plain.context_window)
    few, many = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    if few > many:
        raise settings.error("low_freq_factor must not exceed high_freq_factor")
    turns = trained_window * plain.frequencies / (2 * math.pi)
    share = (many - turns) / max(many - few, 1e-9)
    frequencies = _slow_down(plain.frequencies, settings.number("factor"), share)
    return Rope(frequencies, plain.context_window)


def _yarn(plain: Rope, settings: Config, theta: float) -> Rope:
    """YaRN (arXiv:2309.00071) slows the low frequencies, and sharpens attention."""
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
    if settings.values.get("mscale_all_dim"):
        scale = magnitude(settings.number("mscale")) / magnitude(settings.number("mscale_all_dim"))
    elif settings.values.get("mscale"):  # Alone, DeepSeek's code uses it and transformers does not.
        settings.refuse("mscale", unless=1)
    scale *= settings.number("attn_factor", 1)  # As in vLLM and llama.cpp.
    settings.refuse("extrapolation_factor", unless=1)
    # Qwen's instructions add the scaling and leave max_position_embeddings as it was.
    window = max(plain.context_window, int(trained_window * factor))
    frequencies = _slow_down(plain.frequencies, factor, share)
    return Rope(frequencies, window, settings.number("attention_factor", scale))


def _longrope(plain: Rope, settings: Config, theta: float) -> Rope:
    """LongRoPE (arXiv:2402.13753) has a divisor for each frequency, for short and for long texts.

    transformers switches between them as a text grows. Here the context window decides, once.
    """
    trained_window = settings.size("original_max_position_embeddings", plain.context_window)
    is_long = (settings.overrides.context_window or 0) > trained_window
    divisors = settings.numbers(
        "long_factor" if is_long else "short_factor", len(plain.frequencies)
    )
    factor = max(1, settings.number("factor", plain.context_window / trained_window))
    scale = math.sqrt(1 + math.log(factor) / math.log(max(2, trained_window)))
    window = plain.context_window if is_long else trained_window
    return Rope(plain.frequencies / divisors, window, settings.number("attention_factor", scale))


_SCALINGS: dict[str, Callable[[Rope, Config, float], Rope]] = {
    "default": _unscaled,
    "mrope": _unscaled,
    "dynamic": _unscaled,  # It scales only past the window.
    "linear": _linear,
    "proportional": _proportional,
    "longrope": _longrope,
    "su": _longrope,
    "llama3": _llama3,
    "yarn": _yarn,
}
