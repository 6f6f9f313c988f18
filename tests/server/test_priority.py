"""Every dialect hands a request's priority to the engine."""

import pytest

from tests.support.checkpoints import HELLO
from tokenmill.engine.loop import EngineLoop

CHAT = {"model": "tiny", "messages": HELLO, "max_tokens": 1, "priority": -7}
PROMPT = {"model": "tiny", "prompt": "Hi", "max_tokens": 1, "priority": -7}
OLLAMA = {"model": "tiny", "stream": False, "options": {"priority": -7, "num_predict": 1}}
BODIES = {
    "/v1/chat/completions": CHAT,
    "/v1/completions": PROMPT,
    "/v1/messages": CHAT,
    "/v1/responses": {"model": "tiny", "input": "Hi", "priority": -7},
    "/completion": PROMPT,
    "/api/chat": OLLAMA | {"messages": HELLO},
    "/api/generate": OLLAMA | {"prompt": "Hi"},
    "/v1/embeddings": {"model": "embedder", "input": "Hi", "priority": -7},
    "/pooling": {"model": "embedder", "input": "Hi", "priority": -7},
}


@pytest.mark.parametrize("path", BODIES)
def test_the_priority_reaches_the_engine(theatre, monkeypatch, path):
    priorities, submit = [], EngineLoop.submit

    def watched(loop, request, deliver):
        priorities.append(request.priority)
        return submit(loop, request, deliver)

    monkeypatch.setattr(EngineLoop, "submit", watched)
    response = theatre.http.post(path, json=BODIES[path])
    assert response.status_code == 200, response.text
    assert priorities[-1] == -7
