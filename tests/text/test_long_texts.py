"""Long texts are handled in sections. The tokenizers library, given all at once, is the oracle."""

import random
from functools import cache
from pydoc_data.topics import topics

import pytest
import tokenizers
from huggingface_hub import hf_hub_download

from tests.support.checkpoints import SMOL
from tests.support.tokenizers import CORPUS, FAMILIES
from tokenmill.contracts import limits
from tokenmill.contracts.errors import BadRequestError, ContextLengthError
from tokenmill.loaders.tokenizers.building import TokenKind, byte_level, sentence_piece
from tokenmill.loaders.tokenizers.pre_tokenizers import PRE_TOKENIZERS
from tokenmill.text import control_tokens, long_texts
from tokenmill.text.byte_level import SYMBOL_OF_BYTE
from tokenmill.text.control_tokens import ControlTokenGuard
from tokenmill.text.tokenizer import Tokenizer

T5 = "google-t5/t5-small"
REAL = [SMOL, "sentence-transformers/all-MiniLM-L6-v2", T5]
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
    assert spelled.tokens == whole.ids
    assert list(map(tuple, spelled.spans)) == whole.offsets
    assert Tokenizer(backend).encode(text) == backend.encode(text).ids


def sentence_piece_with_runs():
    """As in Llama 2, a space at each section's start shifts a run. It drops other characters."""
    pieces = ["▁", "x", "a", "▁a", "aa", "aaaa"]
    kinds, scores = [TokenKind.NORMAL] * len(pieces), range(0, -len(pieces), -1)
    return sentence_piece(pieces, kinds, scores, adds_space=True)


def thousands():
    """Digits are grouped from the right, and a line break joins the spaces before the next one."""
    merges = ["7 7", "77 7", "Ċ Ġ"]
    pieces = [*SYMBOL_OF_BYTE, *(merge.replace(" ", "") for merge in merges)]
    return byte_level(pieces, [TokenKind.NORMAL] * len(pieces), merges, PRE_TOKENIZERS["afmoe"])


def assert_same_as_whole(backend, text):
    sections = list(long_texts.sections_of(backend, text))
    tokens = [token for section in sections for token in section.tokens]
    assert tokens == backend.encode(text, add_special_tokens=False).ids
    return max(section.end - section.start for section in sections)


@pytest.mark.parametrize("source", [*FAMILIES, *REAL, sentence_piece_with_runs, thousands])
@pytest.mark.parametrize("run", ["a", " ", "7"])
def test_a_run_that_spans_several_sections_keeps_its_tokens(source, run):
    for extra in range(3):
        assert_same_as_whole(backend_of(source), "x" * extra + "\n" + run * (9000 + extra) + "\nx")


@pytest.mark.parametrize("source", [SMOL, sentence_piece_with_runs])
def test_bpe_takes_a_word_of_any_length(source, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNBROKEN_CHARACTERS", 5000)
    assert assert_same_as_whole(backend_of(source), "x" + "a" * 20_000) == 4096


def test_long_words_are_joined_where_one_starts(monkeypatch):
    """Chinese has a space only where the normalizer makes one of a line break."""
    monkeypatch.setattr(limits, "MAX_UNBROKEN_CHARACTERS", 5000)
    rng = random.Random(0)
    text = "\n".join("".join(rng.choices("abcde", k=1500)) for _ in range(20))
    assert assert_same_as_whole(backend_of(T5), text) <= 4096 + 256


@pytest.mark.parametrize(("source", "run"), [(SMOL, " "), (T5, "ab"), (thousands, "7")])
def test_what_cannot_be_cut_is_refused_beyond_its_limit(source, run, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNBROKEN_CHARACTERS", 5000)
    assert_same_as_whole(backend_of(source), "x " * 2000 + run * (4999 // len(run)) + " x" * 2000)
    with pytest.raises(BadRequestError, match="more than 5000 characters"):
        Tokenizer(backend_of(source)).encode(run * 12_000)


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
