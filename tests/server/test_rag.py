"""A RAG library with its default settings indexes the project's docs over Ollama's API."""

from pathlib import Path

import pytest
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_ollama import ChatOllama, OllamaEmbeddings

from tests.support.checkpoints import SMOL
from tests.support.servers import server_in_thread

DOCS = Path(__file__).parents[2] / "docs"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.mark.slow
def test_langchain_indexes_and_queries_the_docs(smol_folder):
    pages = {path.name: path.read_text("utf-8") for path in DOCS.glob("*.md")}
    question = "How do I transcribe a recording of speech with Whisper?"
    entries = [
        {"model": EMBEDDER},
        {"model": SMOL, "quantization": "q8", "defaults": {"max_tokens": 48}},
    ]
    with server_in_thread(entries) as server:
        store = InMemoryVectorStore(OllamaEmbeddings(model=EMBEDDER, base_url=server.url))
        store.add_texts(pages.values(), ids=list(pages))  # Each is longer than the window.
        (found,) = store.similarity_search(question, k=1)
        prompt = f"{found.page_content}\n\n{question}"
        answer = ChatOllama(model=SMOL, base_url=server.url).invoke(prompt)
    assert found.id == "speech.md"
    assert answer.text.strip()
    assert answer.usage_metadata["input_tokens"] > len(found.page_content.split())
