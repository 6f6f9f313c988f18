"""The real whisper-tiny behind the server, with OpenAI's client."""

import gc
import io
import re
import tempfile
import time
from functools import partial

import av
import httpx
import numpy as np
import openai
import pytest

from benchmarks.recordings import RATE, as_wav, spoken, word_errors
from tests.support.faults import wait_until
from tests.support.recordings import ENGLISH, GERMAN, encoded
from tests.support.servers import key_tokens, server_in_thread
from tokenmill.contracts import limits
from tokenmill.frontend.speech.transcriber import Transcriber
from tokenmill.media.audio import decode_audio

ROUTE = "/v1/audio/transcriptions"


@pytest.fixture(scope="module")
def server(family_folder):
    real = {"name": "real", "model": "whisper:tiny", "quantization": "q8"}
    with server_in_thread(
        [real, {"name": "random", "model": str(family_folder("whisper"))}]
    ) as own:
        yield own


@pytest.fixture(scope="module")
def english():
    return as_wav(spoken(ENGLISH))


def test_a_full_disk_is_named(server, english, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", partial(open, "/dev/full", "r+b"))
    reply = server.http.post(ROUTE, data={"model": "real"}, files={"file": english})
    assert (reply.status_code, reply.json()["error"]["code"]) == (507, "disk_full")


def test_decoding_frees_its_buffers_without_a_garbage_collection(english):
    def graphs():
        return sum(type(one) is av.filter.Graph for one in gc.get_objects())

    gc.collect()
    before = graphs()
    assert list(decode_audio(io.BytesIO(english)))
    abandoned = decode_audio(io.BytesIO(english))
    next(abandoned)
    assert graphs() == before + 1
    abandoned.close()
    assert graphs() == before


def test_every_format_has_the_text(server, english):
    def create(**options):
        return server.client.audio.transcriptions.create(model="real", file=english, **options)

    result = create(response_format="verbose_json", timestamp_granularities=["segment"])
    assert word_errors(ENGLISH, result.text) <= 2
    assert (result.language, result.duration) == ("english", pytest.approx(3.8, abs=0.3))
    assert create(language="en-US").text == result.text
    assert create(response_format="text") == result.text + "\n"
    *deltas, done = create(stream=True)
    assert "".join(one.delta for one in deltas) == done.text == result.text
    for format in ("srt", "vtt"):
        with av.open(io.BytesIO(create(response_format=format).encode())) as subtitles:
            cues = [one for one in subtitles.demux() if one.size]
            found = [(bytes(one).decode(), one.pts, one.pts + one.duration) for one in cues]
        times = [(round(1000 * one.start), round(1000 * one.end)) for one in result.segments]
        assert [cue[1:] for cue in found] == times
        assert " ".join(cue[0] for cue in found) == result.text
    assert key_tokens(server.http).total() > 1500


def test_german_is_detected_and_translated(server):
    arguments = {"model": "real", "file": encoded(spoken(GERMAN, "de"), "webm", "libopus", 48_000)}
    result = server.client.audio.transcriptions.create(response_format="verbose_json", **arguments)
    assert result.language == "german"
    assert word_errors(GERMAN, result.text) <= 5
    assert "good morning" in server.client.audio.translations.create(**arguments).text.lower()


def test_speech_after_a_pause_is_whole_and_on_time(server):
    """The second sentence lies across the end of the first window."""
    sentence, samples = spoken(ENGLISH), np.zeros(50 * RATE)
    for start in (10, 38):
        samples[start * RATE :][: len(sentence)] = sentence
    arguments = {"model": "real", "file": as_wav(samples), "response_format": "verbose_json"}
    result = server.client.audio.transcriptions.create(**arguments)
    assert word_errors(f"{ENGLISH} {ENGLISH}", result.text) <= 2
    assert result.segments[0].start == pytest.approx(10, abs=1)


def test_silence_gives_nothing(server):
    hiss = np.random.default_rng(0).normal(0, 100, 35 * RATE)
    for samples in (0 * hiss, hiss, hiss[:10], hiss[:0]):
        reply = server.http.post(ROUTE, files={"file": as_wav(samples)}, data={"model": "real"})
        assert reply.json()["text"] == ""


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"timestamp_granularities": ["word", "segment"]}, "times for each word are not supported"),
        ({"include": ["logprobs"]}, "include is not supported"),
        ({"chunking_strategy": {"type": "server_vad"}}, "chunking_strategy"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"response_format": "srt", "stream": True}, "stream needs the response_format json"),
        ({"language": "Klingon"}, "language 'Klingon' is not one"),
        ({"temperature": float("nan")}, "temperature"),
        ({"file": b"Dear diary", "stream": True}, "file is not audio"),
        ({}, "file is longer than the limit"),
    ],
)
def test_refusals_name_their_cause(server, english, monkeypatch, options, message):
    monkeypatch.setattr(limits, "MAX_AUDIO_SECONDS", 3)
    with pytest.raises(openai.BadRequestError, match=re.escape(message)):
        server.client.audio.transcriptions.create(**{"model": "random", "file": english} | options)


def test_openais_names_mean_the_only_speech_model(server, family_folder, tiny, english):
    with pytest.raises(openai.NotFoundError, match="real"):
        server.client.audio.transcriptions.create(model="whisper-1", file=english)
    speech = {"name": "speech", "model": str(family_folder("whisper"))}
    with server_in_thread([{"name": "text", "model": str(tiny)}, speech]) as own:
        create, file = own.client.audio.transcriptions.create, english[:40_000]
        assert create(model="whisper-1", file=file) == create(model="speech", file=file)


def test_forms_that_are_not_whole(server, english):
    assert "multipart" in server.http.post(ROUTE, json={"model": "random"}).text
    assert server.http.post(ROUTE, files={"audio": b"x"}).json()["error"]["param"] == "file"
    assert server.http.post(ROUTE, files={"file": english}, data={"model": "x"}).status_code == 404
    fields = {"model": "random", "prompt": "<|en|> fox" * 50, "future": "1", "language": ""}
    headers = server.http.post(ROUTE, files={"file": english}, data=fields).headers
    assert int(headers["x-tokenmill-truncated-tokens"]) > 200
    assert headers["x-tokenmill-ignored"] == "future"


@pytest.mark.parametrize("stream", ["true", "false"])
def test_work_ends_when_the_client_leaves(server, english, monkeypatch, stream):
    passes, real = [], Transcriber._pass

    def slow_pass(*arguments):
        passes.append(time.sleep(0.1))
        return real(*arguments)

    monkeypatch.setattr(Transcriber, "_pass", slow_pass)
    form = {"files": {"file": as_wav(np.tile(spoken(ENGLISH), 25))}, "timeout": 0.5}
    fields = {"model": "random", "stream": stream}
    try:
        with server.http.stream("POST", ROUTE, data=fields, **form):
            wait_until(lambda: passes)
    except httpx.ReadTimeout:
        pass
    wait_until(lambda: server.service.load.in_progress == 0)
    assert len(passes) < 25  # The recording has about 50 windows.
