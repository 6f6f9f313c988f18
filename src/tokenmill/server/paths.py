"""What a path says about its request, ahead of any route."""

from typing import Literal

# KubeRay sends traffic only to a pod that answers on the second.
HEALTH_PATHS = ("/health", "/-/healthz")
_SERVING_PATHS = {f"/api/{verb}_serving" for verb in ("start", "list", "update", "stop")}
AUDIO_PATHS = ("/v1/audio/transcriptions", "/v1/audio/translations")
_LLAMA_CPP_PATHS = ("/completion", "/embedding", "/infill", "/apply-template", "/props")


def dialect_of(path: str) -> Literal["openai", "anthropic", "ollama", "llama_cpp"]:
    if path in _LLAMA_CPP_PATHS:
        return "llama_cpp"
    if path.startswith("/v1/messages"):
        return "anthropic"
    if path.endswith("/chat/completions"):  # llm-inference has this route under /api too.
        return "openai"
    return "ollama" if path.startswith("/api/") else "openai"


def is_page_path(path: str) -> bool:
    return path == "/" or path.startswith("/assets/")


def is_upload_path(path: str) -> bool:
    """Its body is a model's file, a batch's or a recording, which the route reads in pieces."""
    return path.startswith("/api/blobs/") or path in ("/v1/files", *AUDIO_PATHS)


def is_admin_path(path: str) -> bool:
    return path.startswith("/admin/") or path in _SERVING_PATHS
