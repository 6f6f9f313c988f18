"""Measures how deeply a JSON-like value is nested, before recursive code reads it."""

_CONTAINERS = (dict, list, tuple)


def is_nested_deeper(value: object, depth: int) -> bool:
    level = [value]
    for _ in range(depth + 1):
        # By identity, since YAML can name one value any number of times.
        containers = {id(item): item for item in level if isinstance(item, _CONTAINERS)}
        if not containers:
            return False
        level = []
        for container in containers.values():
            level += container.values() if isinstance(container, dict) else container
    return True
