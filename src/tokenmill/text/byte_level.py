"""The characters in which byte-level tokenizers spell bytes."""

# Printable bytes stand for themselves, and the others take the code points from 256 up.
_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_OTHERS = sorted(set(range(256)) - _PRINTABLE)

SYMBOL_OF_BYTE = [
    chr(byte if byte in _PRINTABLE else 256 + _OTHERS.index(byte)) for byte in range(256)
]
BYTE_OF_SYMBOL = {symbol: byte for byte, symbol in enumerate(SYMBOL_OF_BYTE)}


def bytes_of_symbols(text: str) -> bytes | None:
    """None if a character is no symbol."""
    try:
        return bytes(map(BYTE_OF_SYMBOL.__getitem__, text))
    except KeyError:
        return None
