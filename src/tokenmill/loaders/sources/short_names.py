"""Short names for leading models. They follow Ollama's, and lead to repositories on the hub."""

import re

from tokenmill.loaders.sources.local_model import plain_name

SHORT_NAMES = {
    "deepseek-r1:7b": "bartowski/DeepSeek-R1-Distill-Qwen-7B-GGUF:Q4_K_M",
    "deepseek-r1:14b": "bartowski/DeepSeek-R1-Distill-Qwen-14B-GGUF:Q4_K_M",
    "deepseek-r1:32b": "bartowski/DeepSeek-R1-Distill-Qwen-32B-GGUF:Q4_K_M",
    "embeddinggemma:300m": "ggml-org/embeddinggemma-300M-qat-q4_0-GGUF:Q4_0",
    "gemma3:4b": "ggml-org/gemma-3-4b-it-GGUF:Q4_K_M",
    "gemma3:1b": "ggml-org/gemma-3-1b-it-GGUF:Q4_K_M",
    "gemma3:12b": "ggml-org/gemma-3-12b-it-GGUF:Q4_K_M",
    "gemma3:27b": "ggml-org/gemma-3-27b-it-GGUF:Q4_K_M",
    "gemma4:e4b": "bartowski/google_gemma-4-E4B-it-GGUF:Q4_K_M",
    "gemma4:e2b": "bartowski/google_gemma-4-E2B-it-GGUF:Q4_K_M",
    "gemma4:12b": "bartowski/gemma-4-12B-it-GGUF:Q4_K_M",
    "gemma4:26b": "unsloth/gemma-4-26B-A4B-it-GGUF:UD-Q4_K_M",
    "gemma4:31b": "unsloth/gemma-4-31B-it-GGUF:Q4_K_M",
    "glm-4.7-flash:30b": "ggml-org/GLM-4.7-Flash-GGUF:Q4_K_M",
    "gpt-oss:20b": "ggml-org/gpt-oss-20b-GGUF:MXFP4",
    "gpt-oss:120b": "ggml-org/gpt-oss-120b-GGUF:MXFP4",
    "granite4.1:3b": "ibm-granite/granite-4.1-3b-GGUF:Q4_K_M",
    "llama3.1:8b": "bartowski/Meta-Llama-3.1-8B-Instruct-GGUF:Q4_K_M",
    "llama3.2:3b": "bartowski/Llama-3.2-3B-Instruct-GGUF:Q4_K_M",
    "llama3.2:1b": "bartowski/Llama-3.2-1B-Instruct-GGUF:Q4_K_M",
    "llama3.3:70b": "bartowski/Llama-3.3-70B-Instruct-GGUF:Q4_K_M",
    "mistral:7b": "bartowski/Mistral-7B-Instruct-v0.3-GGUF:Q4_K_M",
    "mistral-nemo:12b": "bartowski/Mistral-Nemo-Instruct-2407-GGUF:Q4_K_M",
    "nomic-embed-text:v1.5": "nomic-ai/nomic-embed-text-v1.5-GGUF:F16",
    "phi4:14b": "bartowski/phi-4-GGUF:Q4_K_M",
    "phi4-mini:3.8b": "bartowski/microsoft_Phi-4-mini-instruct-GGUF:Q4_K_M",
    "qwen2.5:7b": "bartowski/Qwen2.5-7B-Instruct-GGUF:Q4_K_M",
    "qwen2.5-coder:7b": "bartowski/Qwen2.5-Coder-7B-Instruct-GGUF:Q4_K_M",
    "qwen3:8b": "Qwen/Qwen3-8B-GGUF:Q4_K_M",
    "qwen3:0.6b": "bartowski/Qwen_Qwen3-0.6B-GGUF:Q4_K_M",
    "qwen3:1.7b": "bartowski/Qwen_Qwen3-1.7B-GGUF:Q4_K_M",
    "qwen3:4b": "Qwen/Qwen3-4B-GGUF:Q4_K_M",
    "qwen3:14b": "Qwen/Qwen3-14B-GGUF:Q4_K_M",
    "qwen3:30b": "unsloth/Qwen3-30B-A3B-Instruct-2507-GGUF:Q4_K_M",
    "qwen3:32b": "Qwen/Qwen3-32B-GGUF:Q4_K_M",
    "qwen3-coder:30b": "unsloth/Qwen3-Coder-30B-A3B-Instruct-GGUF:Q4_K_M",
    "qwen3-embedding:0.6b": "Qwen/Qwen3-Embedding-0.6B-GGUF:Q8_0",
    "qwen3.5:9b": "lmstudio-community/Qwen3.5-9B-GGUF:Q4_K_M",
    "qwen3.5:0.8b": "bartowski/Qwen_Qwen3.5-0.8B-GGUF:Q4_K_M",
    "qwen3.5:2b": "bartowski/Qwen_Qwen3.5-2B-GGUF:Q4_K_M",
    "qwen3.5:4b": "unsloth/Qwen3.5-4B-GGUF:Q4_K_M",
    "qwen3.5:27b": "unsloth/Qwen3.5-27B-GGUF:Q4_K_M",
    "qwen3.5:35b": "unsloth/Qwen3.5-35B-A3B-GGUF:Q4_K_M",
    "qwen3.8:27b": "ggml-org/Qwen3.8-27B-GGUF:Q4_K_M",
    "smollm3:3b": "HuggingFaceTB/SmolLM3-3B",
    "whisper:small": "openai/whisper-small",
    "whisper:tiny": "openai/whisper-tiny",
    "whisper:base": "openai/whisper-base",
    "whisper:medium": "openai/whisper-medium",
    "whisper:large": "openai/whisper-large-v3",
    "whisper:turbo": "openai/whisper-large-v3-turbo",
    "whisper:tiny.en": "openai/whisper-tiny.en",
    "whisper:base.en": "openai/whisper-base.en",
    "whisper:small.en": "openai/whisper-small.en",
    "whisper:medium.en": "openai/whisper-medium.en",
}
"""A name without a size, such as qwen3, means the first size that is listed for it."""

_WITH_QUANTIZATION = re.compile(r"(?P<name>[^:]+:[^:-]+)-(?P<tag>(i?q\d|b?fp?16)\w*)")


def full_short_name(name: str) -> str | None:
    """`qwen3:8b` for `Qwen3` and `qwen3:latest`."""
    wanted = plain_name(name)
    return next((own for own in SHORT_NAMES if wanted in (own, own.partition(":")[0])), None)


def expand_short_name(name: str) -> str | None:
    """The name on the hub. As in Ollama, `qwen3:8b-q8_0` picks another quantization."""
    if (full := full_short_name(name)) is not None:
        return f"hf://{SHORT_NAMES[full]}"
    parts = _WITH_QUANTIZATION.fullmatch(name.lower())
    if parts is None or ":" not in SHORT_NAMES.get(parts["name"], ""):
        return None
    repository = SHORT_NAMES[parts["name"]].partition(":")[0]
    return f"hf://{repository}:{parts['tag'].upper().replace('FP', 'F')}"
