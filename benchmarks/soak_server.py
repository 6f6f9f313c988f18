"""Runs `tokenmill` with small caches, which fill in the soak's first minutes and then evict.

At their usual sizes they fill for hours, and that growth would hide a leak.
"""

from unittest.mock import patch

_SMALL_LIMITS = {
    # This one comes first, since the other modules copy it when they are imported.
    "tokenmill.contracts.pictures.KEPT_PICTURE_BYTES": 2 * 2**20,
    "tokenmill.text.grammar.compiler.KEPT_GRAMMAR_BYTES": 2 * 2**20,
    "tokenmill.loading.sizing._LOOKUP_TOKENS": {"local": 2**13},
}


def main() -> None:
    for name, limit in _SMALL_LIMITS.items():
        patch(name, limit).start()

    from tokenmill.cli.main import main as tokenmill

    tokenmill()


if __name__ == "__main__":
    main()
