"""Offers of an upgrade, base URLs without /v1, and paths without a route."""

import json
import re
import socket
import subprocess
import time

import openai
import pytest

from tests.support.checkpoints import HELLO
from tests.support.servers import server_in_thread

BODY = json.dumps({"prompt": "a b c"}).encode()
FRAMINGS = {
    "fixed": b"Content-Length: %d\r\n\r\n%s" % (len(BODY), BODY),
    "chunked": b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" % (len(BODY), BODY),
}
JAVA = """
import java.net.URI;
import java.net.http.*;

public class Post {
    public static void main(String[] args) throws Exception {
        var client = HttpClient.newHttpClient();
        var fixed = HttpRequest.BodyPublishers.ofString(args[1]);
        var chunked = HttpRequest.BodyPublishers.fromPublisher(fixed);
        for (var body : java.util.List.of(fixed, chunked, fixed)) {
            var request = HttpRequest.newBuilder(URI.create(args[0])).POST(body).build();
            System.out.println(client.send(request, HttpResponse.BodyHandlers.ofString()).body());
        }
    }
}
"""


@pytest.fixture(scope="module")
def server(tiny):
    with server_in_thread([{"name": "org/tiny", "model": str(tiny)}]) as server:
        yield server


@pytest.mark.parametrize("piece", [7, 10_000])
@pytest.mark.parametrize("framing", FRAMINGS)
def test_an_upgrade_is_declined_and_the_body_read(server, framing, piece):
    head = b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nUpgrade: h2c\r\nConnection: %s\r\n"
    sent = b"".join(head % one + FRAMINGS[framing] for one in (b"Upgrade", b"Upgrade, close"))
    with socket.create_connection(("127.0.0.1", server.http.base_url.port), 30) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for start in range(0, len(sent), piece):
            connection.sendall(sent[start : start + piece])
            time.sleep(0.001)
        received = connection.makefile("rb").read()
    assert re.findall(rb"HTTP/1.1 (\d+)", received) == [b"200", b"200"]
    assert received.count(server.http.post("/tokenize", content=BODY).content) == 2


@pytest.mark.slow
def test_javas_default_client(server, tmp_path):
    (tmp_path / "Post.java").write_text(JAVA)
    command = ["java", tmp_path / "Post.java", f"{server.url}/tokenize", BODY]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed.splitlines() == [server.http.post("/tokenize", content=BODY).text] * 3


def test_a_base_url_may_lack_v1(server):
    def answers(client):
        options = {"model": "org/tiny", "temperature": 0}
        response = client.responses.create(input="a", max_output_tokens=2, **options)
        return (
            client.models.list().data,
            client.models.retrieve("org/tiny"),
            client.chat.completions.create(messages=HELLO, max_tokens=2, **options).choices,
            client.completions.create(prompt="a", max_tokens=2, **options).choices,
            client.responses.retrieve(response.id).output_text,
        )

    with openai.OpenAI(base_url=server.url, api_key="none") as bare:
        assert answers(bare) == answers(server.client)
        with pytest.raises(openai.BadRequestError, match="This model generates text"):
            bare.embeddings.create(model="org/tiny", input="a")
        with pytest.raises(openai.BadRequestError, match="This model generates text"):
            bare.audio.transcriptions.create(model="org/tiny", file=("a.wav", b"RIFF"))
    assert server.http.post("/messages", json={}).json()["type"] == "error"  # Anthropic's shape.


@pytest.mark.parametrize(
    ("path", "advice"),
    [
        ("/v1/chat/completion", "POST /v1/chat/completions."),
        ("/v1/v1/messages", "POST /v1/messages."),
        ("/v1/api/chat", "POST /api/chat."),
        ("/openai/deployments/a/v1/embeddings", "POST /v1/embeddings."),
        ("/api/tag", "GET /api/tags."),
        ("/V1/MODELS", "GET /v1/models."),
        ("/api/push", "cannot be pushed to a registry."),
    ],
)
def test_an_unknown_path_is_told_the_nearest_route(server, path, advice):
    response = server.http.post(path, json={})
    assert response.status_code == 404
    assert advice in response.text
