"""The classes of results, for annotations."""

from tokenmill.api.openai.audio import (
    Transcription,
    TranscriptionDelta,
    TranscriptionDone,
    TranscriptionSegment,
    TranscriptionVerbose,
)
from tokenmill.api.openai.results import (
    ChatCompletion,
    ChatCompletionChunk,
    ChatMessage,
    Classifications,
    Completion,
    Embeddings,
    EncodedTexts,
    Ranking,
    ToolCall,
    Usage,
)

__all__ = [
    "ChatCompletion",
    "ChatCompletionChunk",
    "ChatMessage",
    "Classifications",
    "Completion",
    "Embeddings",
    "EncodedTexts",
    "Ranking",
    "ToolCall",
    "Transcription",
    "TranscriptionDelta",
    "TranscriptionDone",
    "TranscriptionSegment",
    "TranscriptionVerbose",
    "Usage",
]
