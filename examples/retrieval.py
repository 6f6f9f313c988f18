"""Finds passages by their embeddings, reranks them, and answers from the best."""

import numpy as np

from tokenmill import Engine

PASSAGES = [
    "The office opens at nine and closes at five.",
    "Visitors park behind the bakery on Mill Street.",
    "Staff park in the underground garage, with a badge.",
    "Lunch is served on the third floor.",
    "The printer takes only A4 paper.",
]
QUESTION = "Where do visitors park?"

with Engine("sentence-transformers/all-MiniLM-L6-v2") as embedder:
    rows = embedder.embeddings.create(input=[QUESTION, *PASSAGES]).data
question, *passages = np.array([row.embedding for row in rows])
nearest = [PASSAGES[index] for index in np.argsort(-np.dot(passages, question))[:3]]

with Engine("cross-encoder/ms-marco-MiniLM-L6-v2") as reranker:
    best = reranker.rerank(QUESTION, nearest, top_n=1).results[0].document.text
print(f"Passage: {best}")

with Engine("HuggingFaceTB/SmolLM2-360M-Instruct", quantization="q8") as engine:
    messages = [{"role": "user", "content": f"{best}\n\n{QUESTION}"}]
    reply = engine.chat.completions.create(messages=messages, temperature=0, max_tokens=24)
print(f"Answer: {reply.choices[0].message.content}")
