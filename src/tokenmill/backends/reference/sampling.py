"""Sampling as `contracts.sampling` describes it, with a full sort for each row."""

import numpy as np
from numpy.typing import NDArray

from tokenmill.contracts.constraint import Mask
from tokenmill.contracts.sampling import (
    GREEDY_TEMPERATURE,
    INVALID_LOGITS,
    NOTHING_ALLOWED,
    Records,
    SamplingMetadata,
)
from tokenmill.ir.arrays import F32

_WORD = 2**64


def sample(logits: F32, sampling: SamplingMetadata) -> Records:
    result = sampling.empty_result()
    adjustments = np.split(sampling.adjustments, np.cumsum(sampling.params["adjustments"]))
    masks = iter(sampling.masks)
    for row, rule in enumerate(sampling.params):
        mask = next(masks) if rule["masked"] else None
        if not np.isfinite(logits[row].max()):
            token = INVALID_LOGITS
        elif rule["given_token"] >= 0:
            token = int(rule["given_token"])
        else:
            adjusted = _adjust(logits[row], adjustments[row], mask)
            if first := rule["first_timestamp"]:
                _favour_timestamps(adjusted[:first], adjusted[first:])
            token = _choose(adjusted, rule)
        result["token"][row, 0] = token
        if token >= 0 and rule["top_logprobs"] >= 0:
            shifted = logits[row].astype(np.float64) - logits[row].max()
            logprobs = shifted - np.log(np.exp(shifted).sum())
            tokens = [token, *np.argsort(-logprobs, kind="stable")[: rule["top_logprobs"]]]
            result["token"][row, : len(tokens)] = tokens
            result["logprob"][row, : len(tokens)] = logprobs[tokens]
    return result


def uniform(seed: int, position: int) -> float:
    """SplitMix64, addressed by position."""
    bits = _mix((_mix(seed) + (position + 1) * 0x9E3779B97F4A7C15) % _WORD)
    return (bits >> 11) / 2**53


def _mix(value: int) -> int:
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % _WORD
    value = (value ^ value >> 27) * 0x94D049BB133111EB % _WORD
    return value ^ value >> 31


def _adjust(logits: F32, adjustments: Records, mask: Mask | None) -> F32:
    logits = logits.copy()
    for token, penalty, bias in adjustments:
        logit = logits[token]
        logits[token] = (logit / penalty if logit > 0 else logit * penalty) + bias
    if mask is not None:
        allowed = np.unpackbits(mask.view(np.uint8), count=len(logits), bitorder="little")
        logits[allowed == 0] = -np.inf
    return logits


def _favour_timestamps(text: F32, timestamps: F32) -> None:
    if np.logaddexp.reduce(timestamps.astype(np.float64)) > text.max():
        text[:] = -np.inf


def _choose(logits: F32, rule: np.void) -> int:
    if logits.max() == -np.inf:
        return NOTHING_ALLOWED
    if not np.isfinite(logits.max()):
        return INVALID_LOGITS
    if rule["temperature"] < np.float32(GREEDY_TEMPERATURE):
        return int(logits.argmax())

    weights = np.exp((logits.astype(np.float64) - logits.max()) / rule["temperature"])
    tokens = np.arange(len(logits))
    if rule["top_k"] > 0 or rule["top_p"] < 1 or rule["min_p"] > 0 or rule["typical_p"] > 0:
        tokens = np.argsort(-weights, kind="stable")[: rule["top_k"] or None]
        if rule["top_p"] < 1:
            mass = np.cumsum(weights[tokens])
            tokens = tokens[: np.searchsorted(mass, rule["top_p"] * mass[-1]) + 1]
        tokens = tokens[weights[tokens] >= rule["min_p"]]
    if rule["typical_p"] > 0:
        tokens = tokens[weights[tokens] > 0]
        tokens = tokens[_is_typical(weights[tokens], rule["typical_p"])]
    mass = np.cumsum(weights[tokens])
    target = uniform(int(rule["seed"]), int(rule["position"])) * mass[-1]
    return int(tokens[np.searchsorted(mass, target, side="right")])


def _is_typical(weights: NDArray[np.float64], typical_p: float) -> NDArray[np.bool_]:
    """Marks the tokens whose surprise is nearest to its mean, until they reach `typical_p`."""
    distances = np.abs(np.log(weights) - np.average(np.log(weights), weights=weights))
    order = np.argsort(distances)
    mass = np.cumsum(weights[order])
    return np.asarray(distances <= distances[order[np.searchsorted(mass, typical_p * mass[-1])]])
