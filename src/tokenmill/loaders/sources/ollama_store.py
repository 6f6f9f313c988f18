"""Models in Ollama's store. They are used where they lie, and never changed.

A manifest at manifests/HOST/NAMESPACE/MODEL/TAG lists layers, each a file in blobs/.
"""

import json
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenmill.loaders.sources.local_model import LocalModel, plain_name
from tokenmill.system import variables

logger = logging.getLogger(__name__)

_DEFAULT_PLACES = re.compile(r"^(registry\.ollama\.ai/|ollama\.com/)?(library/)?", re.IGNORECASE)
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_LAYER_PREFIX = "application/vnd.ollama.image."
# Where Ollama's service on Linux keeps its models.
_SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")
_HUB_HOSTS = ("hf.co", "huggingface.co")


def list_store(wanted: str | None = None) -> Iterator[LocalModel]:
    """With a `wanted` name, only that model's manifest is read."""
    for root in _roots():
        for manifest in _manifests(root):
            host, namespace, model, tag = manifest.parts[-4:]
            name = _shortest(f"{host}/{namespace}/{model}:{tag}")
            if wanted is not None and plain_name(name) != plain_name(_shortest(wanted)):
                continue
            repository = f"{namespace}/{model}" if host.lower() in _HUB_HOSTS else None
            try:
                yield from _read_manifest(root, manifest, name, repository)
            except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
                logger.warning("Ollama's model %s cannot be read, and is left out: %r", name, error)


def _roots() -> list[Path]:
    if chosen := variables.OLLAMA_MODELS.read().strip().strip("\"'"):
        return [Path(chosen).expanduser().absolute()]
    return [Path.home() / ".ollama" / "models", _SERVICE_STORE]


def _manifests(root: Path) -> list[Path]:
    if not os.path.isdir(root / "manifests"):  # The service's may be closed to this user.
        return []
    paths = sorted(root.glob("manifests/*/*/*/*"))
    return [path for path in paths if os.path.isfile(path) and not path.name.startswith(".")]


def _shortest(name: str) -> str:
    return _DEFAULT_PLACES.sub("", name)


def _read_manifest(
    root: Path, manifest: Path, name: str, repository: str | None
) -> Iterator[LocalModel]:
    """Yields nothing for a model without a GGUF file, such as one in Ollama's cloud."""
    layers: dict[str, list[Path]] = {}
    for layer in json.loads(manifest.read_bytes())["layers"] or ():
        if (digest := _DIGEST.fullmatch(layer["digest"])) is None:
            raise ValueError(f"{manifest} has a layer without a SHA-256")
        kind = layer["mediaType"].removeprefix(_LAYER_PREFIX)
        layers.setdefault(kind, []).append(root / "blobs" / f"sha256-{digest[1]}")
    if "model" not in layers:
        return
    path = layers["model"][0]
    yield LocalModel(
        name=name,
        store="Ollama",
        path=path,
        source=str(path),
        size=sum(blob.stat().st_size for blob in (path, *layers.get("projector", ()))),
        modified=manifest.stat().st_mtime,
        repository=repository,
        file=repository and f"{manifest.name}.gguf",
        settings=_settings(layers),
    )


def _settings(layers: dict[str, list[Path]]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for kind, blobs in layers.items():
        if kind in ("system", "template", "license"):
            texts = (blob.read_bytes().decode(errors="replace") for blob in blobs)
            settings[kind] = "\n".join(texts)
        elif kind in ("params", "messages"):
            settings[kind] = json.loads(blobs[-1].read_bytes())
        elif kind in ("adapter", "projector"):
            settings[kind] = str(blobs[0])
    return settings
