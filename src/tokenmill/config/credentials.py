"""Hides the credentials in URLs, for messages and for saved settings."""

import re

MASK = "***"
# In each pattern, the secret follows the first group.
_CREDENTIALS = (
    r"([?&]\w*password=)[^&]*",  # Redis takes a password in the query too.
    r"(rediss?://[^:]*:).*(?=@)",  # Its password may hold a slash that nobody escaped.
    r"(://[^/:@]*:)[^/]*(?=@)",  # A user's password.
    r"(https?://)[^/:]*(?=@)",  # A token in the user's place.
    r"(https?://[^?]*\?).*",  # The query of a signed URL.
)


def masked(value: object) -> object:
    """A text or a list of texts, with `MASK` in place of each credential."""
    if isinstance(value, list | tuple):
        return [masked(item) for item in value]
    if isinstance(value, str):
        for pattern in _CREDENTIALS:
            value = re.sub(pattern, rf"\1{MASK}", value)
    return value


def is_masked(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(is_masked, value))
    return isinstance(value, str) and "://" in value and MASK in value and masked(value) == value
