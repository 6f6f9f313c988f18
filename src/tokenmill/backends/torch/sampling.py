"""Sampling on the device. Nothing here waits for it, and only tokens come back."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from tokenmill.backends.reference.sampling import uniform
from tokenmill.backends.torch.target import Target
from tokenmill.contracts.sampling import (
    GREEDY_TEMPERATURE,
    INVALID_LOGITS,
    NOTHING_ALLOWED,
    Records,
    SamplingMetadata,
)

# Bounds the memory of sorting, and of log probabilities.
_ROWS_AT_ONCE = 32
BYTES_A_LOGIT = 88 * _ROWS_AT_ONCE
# The kernels need 12 bytes for a logit.
_KERNEL_ROWS = 128


@dataclass(frozen=True)
class Sampled:
    tokens: torch.Tensor
    """Of each row, on the device."""
    _sampling: SamplingMetadata
    _on_host: list[torch.Tensor]
    _arrival: "torch.cuda.Event | None"

    def records(self) -> Records:
        """Waits for these alone, and not for work that was queued after them."""
        if self._arrival is not None:
            self._arrival.synchronize()
        result = self._sampling.empty_result()
        tokens, *scored = (tensor.numpy() for tensor in self._on_host)
        if scored:
            counts = np.where(tokens < 0, -1, self._sampling.params["top_logprobs"])
            is_wanted = np.arange(result.shape[1]) <= counts[:, None]
            for name, values in zip(("token", "logprob"), scored, strict=True):
                result[name] = np.where(is_wanted, values, 0)
        result["token"][:, 0] = tokens
        return result


def sample(logits: torch.Tensor, sampling: SamplingMetadata, target: Target) -> Sampled:
    rules = sampling.params
    adjusted = _adjusted(logits, sampling, target)
    if rules["first_timestamp"].any():
        adjusted = _favouring_timestamps(adjusted, target.upload(rules["first_timestamp"][:, None]))
    tokens = _chosen(adjusted, rules, target)
    if adjusted is not logits:
        highest = adjusted.amax(dim=1)
        tokens = torch.where(highest.isfinite(), tokens, INVALID_LOGITS)
        tokens = torch.where(highest == -math.inf, NOTHING_ALLOWED, tokens)
    if has_given := (rules["given_token"] >= 0).any():
        given = target.upload(rules["given_token"])
        tokens = torch.where(given >= 0, given, tokens)
    # The kernel's own check holds only where it saw the model's logits and its tokens are kept.
    if has_given or adjusted is not logits or not target.uses_triton:
        tokens = torch.where(logits.amax(dim=1).isfinite(), tokens, INVALID_LOGITS)
    results = [tokens]
    if (most := int(rules["top_logprobs"].max(initial=-1))) >= 0:
        step = _KERNEL_ROWS if target.uses_triton else _ROWS_AT_ONCE
        pairs = zip(logits.split(step), tokens.split(step), strict=True)
        scored = (_scored(*pair, most, target) for pair in pairs)
        results += map(torch.cat, zip(*scored, strict=True))
    on_host = [result.to("cpu", non_blocking=target.is_cuda) for result in results]
    return Sampled(
        tokens,
        sampling,
        on_host,
        torch.cuda.current_stream().record_event() if target.is_cuda else None,
    )


def _adjusted(logits: torch.Tensor, sampling: SamplingMetadata, target: Target) -> torch.Tensor:
    if not len(sampling.adjustments) and not len(sampling.masks):
        return logits
    logits = logits.clone()
    rows = np.arange(len(logits)).repeat(sampling.params["adjustments"])
    waiting = np.arange(len(rows))
    while len(waiting):  # A token may be adjusted twice, and then in order.
        places = rows[waiting] * logits.shape[1] + sampling.adjustments["token"][waiting]
        firsts = np.unique(places, return_index=True)[1]
        now, waiting = waiting[firsts], np.delete(waiting, firsts)
        tokens, penalty, bias = (
            target.upload(sampling.adjustments[n][now]) for n in ("token", "penalty", "bias")
        )
        at = target.upload(rows[now]), tokens
        values = logits[at]
        logits[at] = torch.where(values > 0, values / penalty, values * penalty) + bias
    if len(sampling.masks):
        masked = target.upload(np.flatnonzero(sampling.params["masked"]))
        shifts = torch.arange(8, dtype=torch.uint8, device=logits.device)
        bits = (target.upload(sampling.masks.view(np.uint8))[:, :, None] >> shifts & 1).flatten(1)
        logits[masked] = logits[masked].masked_fill(bits[:, : logits.shape[1]] == 0, -math.inf)
    return logits


def _favouring_timestamps(logits: torch.Tensor, first: torch.Tensor) -> torch.Tensor:
    """Forbids text where the timestamps together are likelier than any other token."""
    is_text = torch.arange(logits.shape[1], device=logits.device) < first
    together = logits.masked_fill(is_text, -math.inf).logsumexp(dim=1, keepdim=True)
    likeliest = logits.masked_fill(~is_text, -math.inf).amax(dim=1, keepdim=True)
    return logits.masked_fill(is_text & (together > likeliest), -math.inf)


def _chosen(logits: torch.Tensor, rules: Records, target: Target) -> torch.Tensor:
    is_random = rules["temperature"] >= np.float32(GREEDY_TEMPERATURE)
    uniforms = np.zeros(len(rules), np.float64 if target.widest == torch.float64 else np.float32)
    for row in np.flatnonzero(is_random):
        uniforms[row] = uniform(int(rules["seed"][row]), int(rules["position"][row]))
    if target.uses_triton:
        from tokenmill.backends.torch.kernels.sampling import RULES, draw

        columns = target.upload(np.column_stack([*(rules[name] for name in RULES), uniforms]))
        if len(logits) <= _KERNEL_ROWS:
            return draw(logits, columns)
        pairs = zip(logits.split(_KERNEL_ROWS), columns.split(_KERNEL_ROWS), strict=True)
        return torch.cat([draw(*pair) for pair in pairs])
    is_filtered = (rules["top_k"] > 0) | (rules["top_p"] < 1) | (rules["min_p"] > 0)
    is_filtered = is_random & (is_filtered | (rules["typical_p"] > 0))
    tokens = logits.argmax(dim=1)
    for is_of_kind, sorts in ((is_filtered, True), (is_random & ~is_filtered, False)):
        every = np.flatnonzero(is_of_kind)
        for start in range(0, len(every), _ROWS_AT_ONCE):
            rows = every[start : start + _ROWS_AT_ONCE]
            own, draws = target.upload(rows), target.upload(uniforms[rows])
            tokens[own] = _drawn(logits[own], rules[rows], draws, sorts, target)
    return tokens


def _drawn(
    logits: torch.Tensor, rules: Records, uniforms: torch.Tensor, sorts: bool, target: Target
) -> torch.Tensor:
    def column(name: str) -> torch.Tensor:
        return target.upload(rules[name][:, None])

    size, order = logits.shape[1], None
    if sorts:
        logits, order = logits.sort(descending=True, stable=True)
    shifted = logits.to(target.widest) - logits.amax(dim=1, keepdim=True)
    weights = (shifted / column("temperature")).exp()
    if sorts:
        top_k, top_p = column("top_k"), column("top_p")
        weights *= (torch.arange(size, device=logits.device) < top_k) | (top_k == 0)
        mass = weights.cumsum(dim=1)
        is_kept = (mass.roll(1, dims=1) < top_p * mass[:, -1:]) | (top_p >= 1)
        is_kept[:, 0] = True
        weights *= is_kept & (weights >= column("min_p"))
        if rules["typical_p"].any():
            weights *= _is_typical(weights, column("typical_p"))
    mass = weights.cumsum(dim=1)
    is_past = (mass > uniforms[:, None] * mass[:, -1:]) & (weights > 0)
    # Where rounding leaves no token past the draw, the likeliest stands in.
    drawn = torch.where(is_past.any(dim=1), is_past.byte().argmax(dim=1), weights.argmax(dim=1))
    return drawn if order is None else order.gather(1, drawn[:, None])[:, 0]


def _is_typical(weights: torch.Tensor, typical_p: torch.Tensor) -> torch.Tensor:
    """Marks the tokens whose surprise is nearest to its mean, until they reach `typical_p`."""
    mean = weights.xlogy(weights).sum(dim=1, keepdim=True) / weights.sum(dim=1, keepdim=True)
    distances = (weights.log() - mean).abs()
    ranked, order = distances.sort()
    mass = weights.gather(1, order).cumsum(dim=1)
    last = (mass < typical_p * mass[:, -1:]).sum(dim=1, keepdim=True)
    return (distances <= ranked.gather(1, last)) | (typical_p == 0)


def _scored(
    logits: torch.Tensor, tokens: torch.Tensor, most: int, target: Target
) -> list[torch.Tensor]:
    if target.uses_triton:
        from tokenmill.backends.torch.kernels.sampling import score

        return score(logits, tokens, most)
    listed = tokens.clamp(min=0)[:, None]
    if most:
        listed = torch.cat([listed, logits.sort(descending=True, stable=True)[1][:, :most]], dim=1)
    return [listed, logits.log_softmax(dim=1).gather(1, listed)]
