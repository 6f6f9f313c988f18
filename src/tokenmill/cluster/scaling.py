"""How many replicas a model wants. Serve adds the delays and the bounds."""

from typing import Any

# The share of its KV cache that a replica's running and queued tokens should fill.
_WANTED_DEMAND = 0.8


def wanted_replicas(context: Any) -> tuple[float, dict[str, Any]]:
    """The replicas that the open requests need, by their number or else by their KV cache."""
    if context.current_num_replicas == 0:
        return context.target_num_replicas, {}
    requests = context.total_num_requests
    demands = (context.aggregated_metrics or {}).get("demand", {})
    by_requests = requests / context.config.get_target_ongoing_requests()
    by_tokens = sum(demands.values()) / _WANTED_DEMAND
    return max(by_requests, min(by_tokens, requests)), {}
