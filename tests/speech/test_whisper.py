"""Whisper beside transformers, through the Python API."""

import asyncio
import io
import sys

import numpy as np
import pytest
import torch
import transformers

from benchmarks.recordings import RATE, as_wav, spoken, story, word_errors
from tests.support.checkpoints import quiet_engine
from tests.support.commands import tokenmill
from tests.support.recordings import ENGLISH, GERMAN, decoded
from tokenmill import AsyncEngine
from tokenmill.contracts.errors import BadRequestError, ConfigError, GenerationError
from tokenmill.frontend.speech import transcriber
from tokenmill.frontend.speech.window import WindowPass
from tokenmill.loaders.sources.locate import locate
from tokenmill.models.family import plan_model


def generated(folder, content, **options):
    """transformers' greedy segments."""
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    extractor, samples = transformers.AutoFeatureExtractor.from_pretrained(folder), decoded(content)
    inputs = extractor(
        samples,
        sampling_rate=16_000,
        truncation=False,
        padding="longest" if len(samples) > extractor.n_samples else "max_length",
        return_attention_mask=True,
        return_tensors="pt",
    )
    result = model.generate(**inputs, return_timestamps=True, return_segments=True, **options)
    return result["segments"][0]


def verbose(calls, content, **options):
    return calls.create(file=content, response_format="verbose_json", **options)


@pytest.fixture(scope="module")
def folder(family_folder):
    return family_folder("whisper")


@pytest.fixture(scope="module")
def engine(folder):
    with quiet_engine(folder) as engine:
        yield engine


@pytest.fixture(scope="module")
def recording():
    return as_wav(spoken(ENGLISH + ENGLISH.lower())[: 7 * RATE])


@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        *(pytest.param(d, marks=pytest.mark.slow) for d in ("reference", "torch-cpu", "vulkan")),
    ],
)
@pytest.mark.parametrize("task", ["transcribe", "translate"])
def test_a_random_model_gives_the_tokens_of_transformers(
    folder, recording, monkeypatch, device, task
):
    # transformers has neither guard, and a random model meets both.
    monkeypatch.setattr(transcriber, "_RETRY_TEMPERATURES", ())
    monkeypatch.setattr(transcriber, "_LEAST_ADVANCE", 0)
    ours, theirs = {}, {"task": task}
    with quiet_engine(folder, device=device, prefill_chunk_size=37) as engine:
        calls = engine.audio.transcriptions
        if task == "translate":
            calls, ours = engine.audio.translations, {"language": "de", "prompt": "lazy dog"}
            hint = [407, *engine.tokenizer.encode(" lazy dog")]
            theirs |= {"language": "de", "prompt_ids": torch.tensor(hint)}
        found = verbose(calls, recording, **ours).segments
    expected = generated(folder, recording, **theirs)
    assert len({one.seek for one in found}) > 3
    for one, other in zip(found[:-1], expected, strict=False):
        assert one.tokens == other["tokens"].tolist()[: len(one.tokens)]
        assert len(other["tokens"]) - len(one.tokens) <= 1  # They keep the next one's start.


def test_an_english_model_gets_no_language_or_task(folder, recording, tmp_path, monkeypatch):
    monkeypatch.setattr(transcriber, "_RETRY_TEMPERATURES", ())
    for file in folder.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    settings = transformers.GenerationConfig.from_pretrained(folder, is_multilingual=False)
    del settings.lang_to_id, settings.task_to_id
    settings.save_pretrained(tmp_path)
    with quiet_engine(tmp_path) as engine:
        result = verbose(engine.audio.transcriptions, recording)
        with pytest.raises(BadRequestError, match="'de' is not one that this model knows: en"):
            engine.audio.transcriptions.create(file=recording, language="de")
        with pytest.raises(BadRequestError, match="cannot translate"):
            engine.audio.translations.create(file=recording)
    tokens = result.segments[0].tokens
    assert tokens == generated(tmp_path, recording)[0]["tokens"].tolist()[: len(tokens)]
    assert result.language == "english"


@pytest.mark.parametrize(("decoder_layers", "parameters"), [(32, 1_543_490_560), (4, 808_878_080)])
def test_large_v3_and_turbo_have_their_published_sizes(decoder_layers, parameters):
    sizes = {"layers": 32, "attention_heads": 20, "ffn_dim": 5120}
    config = {f"{side}coder_{key}": sizes[key] for side in ("en", "de") for key in sizes}
    config |= {"decoder_layers": decoder_layers, "num_mel_bins": 128, "vocab_size": 51866}
    weights = plan_model(transformers.WhisperConfig(d_model=1280, **config).to_dict()).weights
    assert sum(spec.rows * (spec.columns or 1) for spec in weights.values()) == parameters


def test_load_changes_no_bit(folder, recording):
    cases = [(recording[: len(recording) - 9000 * n], {"temperature": n % 2}) for n in range(6)]
    with quiet_engine(folder, quantization="q8", prefix_cache_mode="disable") as engine:
        alone = [verbose(engine.audio.transcriptions, file, **options) for file, options in cases]

    async def together(calls):
        return await asyncio.gather(*(verbose(calls, file, **options) for file, options in cases))

    limits = {"prefill_chunk_size": 33, "max_total_sequence_length": 400}
    with quiet_engine(folder, AsyncEngine, quantization="q8", threads=2, **limits) as engine:
        assert asyncio.run(together(engine.audio.transcriptions)) == alone


def test_a_recording_that_is_decoded_twice_gives_the_same(engine, recording, monkeypatch):
    kept = verbose(engine.audio.transcriptions, recording)
    monkeypatch.setattr(transcriber, "_MOST_KEPT_FRAMES", 300)
    assert verbose(engine.audio.transcriptions, recording) == kept


def test_a_stuck_window_is_sampled_again(engine, recording, monkeypatch):
    monkeypatch.setattr(WindowPass, "is_stuck", property(lambda self: self.temperature < 0.4))
    segments = verbose(engine.audio.transcriptions, recording).segments
    assert {one.temperature for one in segments} == {0.4}


def test_streams_files_and_progress(engine, recording, tmp_path):
    create, progress = engine.audio.transcriptions.create, []
    (path := tmp_path / "a.mp3").write_bytes(recording)
    text = create(file=path, on_progress=lambda *seconds: progress.append(seconds)).text
    assert progress == sorted(progress)
    assert progress[-1] == (7, 7)
    *deltas, done = create(file=("a.wav", io.BytesIO(recording)), stream=True)
    assert "".join(one.delta for one in deltas) == done.text == text

    with create(file=recording, stream=True, request_id="mine") as stream:
        next(stream)
        engine.abort("mine")
        with pytest.raises(GenerationError, match="aborted"):
            list(stream)


def test_other_uses_are_refused(engine, folder, tiny, recording):
    with pytest.raises(BadRequestError, match="This model transcribes speech"):
        engine.completions.create(prompt="Hello")
    with quiet_engine(tiny) as other, pytest.raises(BadRequestError, match="generates text"):
        other.audio.transcriptions.create(file=recording)
    with pytest.raises(ConfigError, match="this speech model needs 160"):
        quiet_engine(folder, max_total_sequence_length=128)


def test_the_command_and_a_converted_model(folder, recording, tmp_path, capsys):
    good, bad, model = tmp_path / "good.wav", tmp_path / "bad.wav", tmp_path / "model.gguf"
    good.write_bytes(recording)
    bad.write_text("Dear diary")
    tokenmill("convert", folder, "-q", "f32", "-o", model)
    assert tokenmill("transcribe", good, "-m", model) == tokenmill("transcribe", good, "-m", folder)

    command = "transcribe", bad, good, "-m", model, "-f", "srt", "-o", tmp_path / "out"
    tokenmill(*command)
    assert f"error: {bad}: file is not audio" in capsys.readouterr().err
    assert (tmp_path / "out" / "good.srt").read_text("utf-8").startswith("1\n00:00:00,")
    with pytest.raises(ConfigError, match="good.srt exists"):
        tokenmill(*command)


def test_a_missing_extra_is_named_before_a_model_is_sought(recording, tmp_path, monkeypatch):
    (file := tmp_path / "a.wav").write_bytes(recording)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(BadRequestError, match=r"tokenmill\[audio\]"):
        tokenmill("transcribe", file, "-m", tmp_path / "absent")


@pytest.mark.slow
@pytest.mark.parametrize("size", ["tiny", "base"])
@pytest.mark.parametrize("case", ["english", "german", "translation", "five minutes"])
def test_real_models_give_the_greedy_text_of_transformers(size, case):
    folder, (text, samples) = locate(f"openai/whisper-{size}"), story(300 if "five" in case else 12)
    is_german = case in ("german", "translation")
    content = as_wav(spoken(GERMAN, "de") if is_german else samples)
    task = "translate" if case == "translation" else "transcribe"
    with quiet_engine(folder) as engine:
        calls = engine.audio.translations if task == "translate" else engine.audio.transcriptions
        result = verbose(calls, content)
    segments = generated(folder, content, task=task)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = np.concatenate([one["tokens"] for one in segments])
    assert result.text == tokenizer.decode(tokens, skip_special_tokens=True).strip()
    assert [one.start for one in result.segments] == pytest.approx(
        [float(one["start"]) for one in segments]
    )
    assert result.language == ("german" if case == "german" else "english")
    assert is_german or word_errors(text, result.text) < 0.25 * len(text.split())
