"""The ways to write the name of a model on a hub."""

import re
from dataclasses import dataclass

HUB_PREFIX = re.compile(r"hf://|(https://)?(huggingface\.co|hf\.co)/", re.IGNORECASE)
_TAGGED = re.compile(r"(?P<name>.*/(?![^/]*/)[^/]*?):(?P<tag>[\w.-]+)(?P<revision>@[^/]+)?")
_REPOSITORY = re.compile(
    r"(?P<repository>\w[\w.-]*/\w[\w.-]*?)(\.git|/)?"
    r"((@|/tree/)(?P<revision>\S+?)/?|/(blob|resolve)/(?P<file_revision>[^/]+)/(?P<file>[^?]+\.gguf)(\?.*)?)?"
)


@dataclass(frozen=True)
class HubName:
    repository: str
    """org/name"""
    revision: str | None
    tag: str | None
    """Picks one of the repository's GGUF files."""
    has_prefix: bool


def parse_hub_name(model: str, prefix: re.Pattern[str] = HUB_PREFIX) -> HubName | None:
    name, tag = split_tag(model)
    start = prefix.match(name)
    match = _REPOSITORY.fullmatch(name[start.end() :] if start else name)
    if match is None or (not start and name.lower().endswith(".gguf")):
        return None
    revision = match["revision"] or match["file_revision"]
    return HubName(match["repository"], revision, tag or match["file"], start is not None)


def split_tag(model: str) -> tuple[str, str | None]:
    """Ollama's clients add `:latest` to a name that has no tag."""
    tagged = _TAGGED.fullmatch(model)
    # Straight after a URL's host, the colon starts a port.
    if tagged is None or tagged["name"].rpartition("/")[0].endswith(":/"):
        return model, None
    tag = None if tagged["tag"].lower() == "latest" else tagged["tag"]
    return tagged["name"] + (tagged["revision"] or ""), tag
