"""Decoding files, and the spectrogram."""

import contextlib
import io
import tracemalloc
import wave

import av
import numpy as np
import pytest
import transformers

from benchmarks.recordings import RATE, as_wav, spoken
from tests.support.recordings import ENGLISH, decoded, encoded
from tokenmill.contracts.errors import BadRequestError
from tokenmill.media.audio import check_audio_length, decode_audio
from tokenmill.media.spectrogram import Spectrogram, log_mel, quiet_frames

FORMS = [
    ("wav", "pcm_s24le", 96_000, "7.1"),
    ("wav", "pcm_mulaw", 8000, "mono"),
    ("wav", "pcm_f32le", 16_000, "stereo"),
    ("mp3", "libmp3lame", 44_100, "stereo"),
    ("ipod", "aac", 48_000, "mono"),
    ("flac", "flac", 22_050, "5.1"),
    ("ogg", "libopus", 48_000, "stereo"),
    ("webm", "libopus", 48_000, "mono"),
]


@pytest.fixture(scope="module")
def speech():
    return spoken(ENGLISH)


def levels_of(samples, bins=80):
    return np.concatenate(list(log_mel([samples.astype(np.float32)], bins)))


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_every_container_gives_the_same_sound(speech, form):
    expected, found = decoded(as_wav(speech)), decoded(encoded(speech, *form))
    assert len(expected) == pytest.approx(len(speech) * 16_000 / RATE, abs=2)
    assert len(found) == pytest.approx(len(expected), abs=800)
    assert np.corrcoef(expected[:50_000], found[:50_000])[0, 1] > 0.95


def test_joined_files_and_trailing_tags_are_read_whole(speech):
    parts = [encoded(speech, "mp3", "libmp3lame", *own) for own in ([44_100, "stereo"], [16_000])]
    found = decoded(b"".join(parts) + b"APETAGEX" + bytes(200))
    assert len(found) / 16_000 == pytest.approx(2 * len(speech) / RATE, abs=0.4)


def test_faults_are_named(speech):
    flac, m4a = encoded(speech, "flac", "flac"), encoded(speech, "ipod", "aac")
    junk = np.random.default_rng(0).bytes(len(m4a) // 2)
    floats = encoded(speech, "wav", "pcm_f32le")
    for content, cause in [
        (b"", "is empty"),
        (b"Dear diary", "is not audio"),
        (m4a[: len(m4a) // 2], "header is damaged"),
        (m4a[:2000] + junk + m4a[2000 + len(junk) :], "damaged: its sound cannot be decoded near"),
        (flac[: len(flac) // 2], "damaged: it ends after"),
        (floats[:-400] + np.full(100, np.nan, np.float32).tobytes(), "not finite"),
        (as_wav(speech, rate=1), "only 1 samples a second"),
        (as_wav(speech, rate=100_000_007), "claims 100000007 samples a second"),
        (as_wav(speech[:4000]) + speech.tobytes(), "ends after 0.2 s, but it goes on"),
        (as_wav(speech) * 2, "but it goes on"),
    ]:
        with pytest.raises(BadRequestError, match=cause):
            decoded(content)


@pytest.mark.parametrize(
    "form",
    [
        ("mp3", "libmp3lame"),
        ("adts", "aac"),
        ("ogg", "libopus", 48_000),
        ("webm", "libopus", 48_000),
    ],
    ids=str,
)
def test_damage_in_the_middle_loses_no_words_silently(speech, form):
    whole = encoded(np.tile(speech, 2), *form)
    third = len(whole) // 3
    for junk in (bytes(third), np.random.default_rng(0).bytes(third)):
        with pytest.raises(BadRequestError, match="is damaged"):
            decoded(whole[:third] + junk + whole[2 * third :])
    assert len(decoded(whole[: 2 * third])) / 16_000 > len(speech) / RATE


def test_pictures_in_tags_are_no_damage(speech):
    picture = np.random.default_rng(0).bytes(2**17)
    tag = b"ID3\3\0\0" + bytes([0, 8, 0, 0]) + picture
    mp3, wav = encoded(speech, "mp3", "libmp3lame", id3v2_version="0"), as_wav(speech)
    assert len(decoded((tag + mp3) * 2)) / 16_000 == pytest.approx(2 * len(speech) / RATE, abs=0.5)
    for ending in (tag, b"id3 " + len(tag).to_bytes(4, "little") + tag, bytes(2**17)):
        assert len(decoded(wav + ending)) == len(decoded(wav))


@pytest.mark.parametrize("container", ["matroska", "webm"])
def test_a_pause_without_packets_and_a_longer_picture_track_are_no_damage(speech, container):
    content, source = io.BytesIO(), encoded(speech, "webm", "libopus", 48_000)
    with av.open(io.BytesIO(source)) as given, av.open(content, "w", container) as file:
        sound = file.add_stream_from_template(given.streams.audio[0])
        if container == "matroska":
            video = file.add_stream("mjpeg", 2, width=64, height=64, pix_fmt="yuvj420p")
            noise = np.random.default_rng(0).integers(0, 256, (20, 64, 64, 3), np.uint8)
            for picture in noise:
                file.mux(video.encode(av.VideoFrame.from_ndarray(picture)))
        for packet in (one for one in given.demux() if one.size):
            packet.pts = packet.dts = packet.pts + (3000 if packet.pts > 1000 else 0)
            packet.stream = sound
            file.mux(packet)
    assert len(decoded(content.getvalue())) == pytest.approx(len(decoded(source)), abs=800)


def test_channels_in_opposite_phase_do_not_cancel(speech):
    content = io.BytesIO()
    with wave.open(content, "wb") as file:
        file.setparams((2, 2, RATE, 0, "NONE", ""))
        file.writeframes(np.stack([speech, -speech], axis=1).tobytes())
    np.testing.assert_allclose(decoded(content.getvalue()), decoded(as_wav(speech)), atol=1e-4)


def test_a_guessed_length_refuses_nothing(speech):
    """The first frames are silent and small, so FFmpeg takes the file for far longer."""
    content = encoded(np.concatenate([np.zeros(2 * RATE, np.int16), speech]), "adts", "aac")
    check_audio_length(io.BytesIO(content), 7)
    with pytest.raises(BadRequestError, match="longer than the limit"):
        check_audio_length(io.BytesIO(content), 5)


@pytest.mark.slow
def test_any_damage_gives_sound_or_a_bad_request(speech):
    random, refused = np.random.default_rng(0), 0
    for form in FORMS[1:]:
        whole = np.frombuffer(encoded(speech[:4000], *form), np.uint8)
        for _ in range(100):
            content = whole.copy()
            content[random.integers(0, random.choice([80, len(whole)]), 4)] = random.integers(256)
            try:
                check_audio_length(io.BytesIO(content), 60)
                assert all(np.isfinite(own).all() for own in decode_audio(io.BytesIO(content), 60))
            except BadRequestError:
                refused += 1
    assert refused


def test_a_playlist_opens_nothing(speech, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.mp3").write_bytes(encoded(speech, "mp3", "libmp3lame"))
    for name, text in {
        "a.ffconcat": "ffconcat version 1.0\nfile own.mp3\n",
        "a.m3u8": "#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:9,\nown.mp3\n#EXT-X-ENDLIST\n",
    }.items():
        (tmp_path / name).write_text(text)
        with open(name, "rb") as file, pytest.raises(BadRequestError, match="is not audio"):
            next(decode_audio(file))


@pytest.mark.parametrize("options", [{}, {"live": "1"}], ids=["with a duration", "as recorded"])
def test_length_is_known_without_decoding(speech, options):
    content = encoded(speech, "webm", "libopus", 48_000, **options)
    check_audio_length(io.BytesIO(content), 5)
    with pytest.raises(BadRequestError, match="longer than the limit"):
        check_audio_length(io.BytesIO(content), 3)
    with pytest.raises(BadRequestError, match="longer than the limit"):
        decoded(content, 3)


@pytest.mark.parametrize("bins", [80, 128])
def test_the_spectrogram_is_that_of_transformers_however_it_is_cut(speech, bins):
    samples = decoded(as_wav(speech))
    expected = transformers.WhisperFeatureExtractor(bins)(samples, sampling_rate=16_000)
    whole = levels_of(samples, bins)
    assert len(whole) == len(samples) // 160
    blocks = log_mel(np.split(samples, [7, 300, 301, 9000, 9100, 30_000]), bins)
    recording = Spectrogram(blocks, bins, whole.max())
    for start in (0, 130, 330):
        window = (recording.window(start, 200) + 4) / 4
        wanted = expected.input_features[0].T[start : len(whole)][:200]
        np.testing.assert_allclose(window, wanted, atol=2e-4)


def test_memory_does_not_grow_with_the_recording(speech):
    def peak_bytes(repeats):
        file = io.BytesIO(as_wav(np.tile(speech, repeats)))
        with contextlib.ExitStack() as tracing:
            tracemalloc.start()
            tracing.callback(tracemalloc.stop)
            recording, start = Spectrogram(log_mel(decode_audio(file), 80), 80, 1), 0
            while len(recording.window(start, 500)) == 500:
                start += 400
            return tracemalloc.get_traced_memory()[1]

    assert peak_bytes(40) < 1.3 * peak_bytes(12)


def test_noise_is_quiet_and_faint_speech_in_it_is_not(speech):
    hiss = np.random.default_rng(0).normal(0, 0.01, 30 * 16_000)
    rumble = np.convolve(hiss, np.exp(-np.arange(300) / 60), "same")
    hum = 0.1 * np.sin(np.arange(len(hiss)) * 2 * np.pi * 50 / 16_000) + hiss / 10
    opening = hiss * np.clip(np.arange(len(hiss)) / 16_000 - 1, 0, 1)
    for noise in (0 * hiss, hiss, opening, rumble, hum, hiss[:8000]):
        assert quiet_frames(levels_of(noise)) == len(noise) // 160
    word = decoded(as_wav(spoken("Yes")))
    assert quiet_frames(levels_of(word[:5000])) < 20
    hiss[80_000 : 80_000 + len(word)] += word * 0.01 / word[:5000].std()  # As loud as the noise.
    assert quiet_frames(levels_of(hiss)) == pytest.approx(500, abs=20)
