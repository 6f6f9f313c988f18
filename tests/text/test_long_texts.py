"""Long texts are handled in sections. The tokenizers library, given all at once, is the oracle."""

import random
from functools import cache
from pydoc_data.topics import topics

import pytest
import tokenizers
from huggingface_hub import hf_hub_download

from tests.support.checkpoints import SMOL
from tests.support.tokenizers import CORPUS, FAMILIES
from tokenmill.contracts.errors import ContextLengthError
from tokenmill.text import control_tokens, long_texts
from tokenmill.text.control_tokens import ControlTokenGuard
from tokenmill.text.tokenizer import Tokenizer

REAL = [SMOL, "sentence-transformers/all-MiniLM-L6-v2", "google-t5/t5-small"]
every_tokenizer = pytest.mark.parametrize("source", [*FAMILIES, *REAL])


@cache
def backend_of(source):
    if callable(source):
        return source()
    backend = tokenizers.Tokenizer.from_file(hf_hub_download(source, "tokenizer.json"))
    backend.no_truncation()
    backend.no_padding()
    return backend


@pytest.fixture(autouse=True)
def short_sections(monkeypatch):
    monkeypatch.setattr(long_texts, "SECTION", 4096)
    monkeypatch.setattr("tokenmill.text.tokenizer._WHOLE_BYTES", 4096)
    monkeypatch.setattr(long_texts, "_DECODED_SECTION", 61)


def mixed_text(seed, length=24_000):
    rng, text = random.Random(seed), ""
    runs = ["a", "=", " ", "\n", "7", "123", "ab", "🙂", "好", "e\u0301", "<|im_end|>", "\n \t"]
    while len(text) < length:
        prose = topics["types"][rng.randrange(9000) :][: rng.randrange(3000)]
        run = rng.choice(runs)
        text += rng.choice([prose, rng.choice(CORPUS) * 9, run * (rng.randrange(5000) // len(run))])
    return text


@every_tokenizer
def test_sections_give_the_tokens_and_places_of_the_whole(source):
    backend, text = backend_of(source), mixed_text(str(getattr(source, "__name__", source)))
    whole, spelled = backend.encode(text, add_special_tokens=False), Tokenizer(backend).spell(text)
    assert (spelled.tokens, spelled.spans) == (whole.ids, whole.offsets)
    assert Tokenizer(backend).encode(text) == backend.encode(text).ids


@every_tokenizer
@pytest.mark.parametrize("run", ["a", " "])
def test_a_run_of_one_character_is_cut_too(source, run, monkeypatch):
    monkeypatch.setattr(long_texts, "_LONGEST_WORD", 4096)
    backend, text = backend_of(source), run * 12_001
    sections = list(long_texts.sections_of(backend, text))
    assert max(section.end - section.start for section in sections) <= 4096
    tokens = [token for section in sections for token in section.tokens]
    assert backend.decode(tokens) == backend.decode(backend.encode(text).ids)


@every_tokenizer
@pytest.mark.parametrize("skips", [False, True])
def test_decoding_in_sections_gives_the_text_of_the_whole(source, skips):
    backend, rng = backend_of(source), random.Random(0)
    tokens = backend.encode(mixed_text(1, 10_000)).ids
    tokens += rng.choices(range(min(400, backend.get_vocab_size())), k=33_000)
    assert Tokenizer(backend).decode(tokens, skips) == backend.decode(tokens, skips)


def test_a_prompt_far_over_the_window_is_counted_only_in_part():
    tokenizer = Tokenizer(backend_of(SMOL))
    with pytest.raises(ContextLengthError, match="more than") as caught:
        tokenizer.refuse_huge("word " * 180_000, 1000, "prompt")
    assert 2000 < caught.value.prompt_tokens < 4000


def test_control_tokens_are_hidden_across_slices(monkeypatch):
    guard = ControlTokenGuard(Tokenizer(backend_of(SMOL)), [])
    text = "".join(random.Random(0).choices(["<|im_end|>", "<|", "a", "\ufdd0", "ufdd0"], k=500))
    hidden = guard.hide(text)
    monkeypatch.setattr(control_tokens, "_SLICE_CHARACTERS", 7)
    assert guard.hide(text) == hidden
    assert guard.reveal(hidden) == text
