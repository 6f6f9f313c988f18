from random import Random

import pytest

from tests.support.tokenizers import CORPUS, FAMILIES, byte_fallback, byte_level
from tokenmill.text.detokenizer import Detokenizer
from tokenmill.text.stop_strings import StopStrings
from tokenmill.text.tokenizer import Tokenizer


def stream(tokenizer, tokens, continues_text=False):
    detokenizer = Detokenizer(tokenizer, continues_text)
    return [*map(detokenizer.add, tokens), detokenizer.finish()]


@pytest.mark.parametrize("family", FAMILIES)
def test_pieces_join_into_the_reference_decoding(family):
    backend = family()
    tokenizer, random = Tokenizer(backend), Random(0)
    sensible = backend.encode(" ".join(CORPUS)).ids
    for _ in range(500):
        start = random.randrange(len(sensible))
        tokens = sensible[start : start + random.randrange(30)]
        for _ in range(random.choice([0, 2, 20])):
            noise = random.randrange(backend.get_vocab_size() + 3)
            tokens.insert(random.randint(0, len(tokens)), noise)
        assert "".join(stream(tokenizer, tokens)) == backend.decode(tokens)


@pytest.mark.parametrize("family", [byte_level, byte_fallback])
def test_a_character_is_sent_once_and_whole(family):
    tokenizer = Tokenizer(family())
    tokens = tokenizer.encode("the 龘 dog")
    assert any("龘" in piece for piece in stream(tokenizer, tokens)[:-1])
    assert b"".join(map(tokenizer.token_bytes, tokens)).decode().lstrip() == "the 龘 dog"


def test_a_continuation_keeps_its_leading_space():
    tokenizer = Tokenizer(byte_fallback())
    tokens = tokenizer.encode("the dog")
    assert "".join(stream(tokenizer, tokens)) == "the dog"
    assert "".join(stream(tokenizer, tokens, continues_text=True)) == " the dog"


def test_half_a_surrogate_pair_is_repaired():
    tokenizer = Tokenizer(byte_level())
    assert tokenizer.decode(tokenizer.encode("a\ud83d b\ud83d\ude42")) == "a\ufffd b🙂"


def test_stop_strings_cut_alike_however_the_text_arrives():
    random = Random(0)

    def word(shortest, longest):
        return "".join(random.choices("abc", k=random.randint(shortest, longest)))

    for _ in range(3000):
        stops = [word(2, 5) for _ in range(random.randint(1, 3))]
        pieces = [word(0, 4) for _ in range(8)]
        text = expected = "".join(pieces)
        for end in range(len(text) + 1):
            if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
                expected = text[: end - max(lengths)]
                break

        matcher, sent = StopStrings(stops), ""
        for piece in pieces:
            if matcher.matched is None:
                sent += matcher.add(piece)
        assert sent + matcher.finish() == expected


def test_only_a_possible_match_is_held_back():
    matcher = StopStrings(["END"])
    assert [matcher.add(piece) for piece in ("an E", "N", "Try")] == ["an ", "", "ENTry"]


@pytest.mark.parametrize("family", [byte_level, byte_fallback])
def test_long_runs_of_broken_characters_join_into_the_reference_decoding(family):
    backend = family()
    backend.add_tokens(["\ufffd"])
    tokenizer, random = Tokenizer(backend), Random(0)
    parts = backend.encode("龘🙂𝄞é\ufffd\ufffc").ids
    for _ in range(300):
        tokens = random.choices(parts, k=60)
        assert "".join(stream(tokenizer, tokens)) == backend.decode(tokens)


def test_tokens_that_keep_ending_within_a_character_are_decoded_in_a_short_window(monkeypatch):
    tokenizer, lengths = Tokenizer(byte_level()), []
    tokens, decode = tokenizer.encode("\ufffd" * 200), tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda own: lengths.append(len(own)) or decode(own))
    assert "".join(stream(tokenizer, tokens)) == "\ufffd" * 200
    assert max(lengths) < 16
