"""The classes of results, for annotations."""

from tokenmill.api.pooled_results import Classifications, Embeddings, Ranking
from tokenmill.api.results import (
    ChatCompletion,
    ChatCompletionChunk,
    ChatMessage,
    Completion,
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
    "Ranking",
    "ToolCall",
    "Usage",
]
