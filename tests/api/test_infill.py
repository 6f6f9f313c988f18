"""Filling in the middle."""

import shutil

import pytest
from tokenizers import AddedToken

from tests.loaders.test_gguf_tokenizers import metadata_of
from tests.support.checkpoints import quiet_engine
from tests.support.puppet import Puppet
from tests.support.tokenizers import byte_fallback, byte_level
from tokenmill import BadRequestError
from tokenmill.loaders.gguf.header import Metadata
from tokenmill.loaders.gguf.vocabulary import read_vocabulary
from tokenmill.text.infill import Infiller, SourceFile
from tokenmill.text.tokenizer import Tokenizer

QWEN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]
STARCODER = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]


def with_markers(backend, markers, special=True):
    backend.add_tokens([AddedToken(text, special=special, normalized=False) for text in markers])
    return backend


def coder_folder(tiny, folder):
    shutil.copytree(tiny, folder)
    with_markers(byte_level(), QWEN).save(str(folder / "tokenizer.json"))
    return folder


def prompt_of(backend, prefix, suffix, files=None, most=None, named=None):
    tokens, lost = Infiller(Tokenizer(backend), named or {}).prompt([], prefix, suffix, files, most)
    return backend.decode(tokens, skip_special_tokens=False), tokens, lost


def test_a_suffix_makes_the_prompt_of_the_model_card_and_a_marker_ends_the_reply(tiny, tmp_path):
    with quiet_engine(coder_folder(tiny, tmp_path / "coder"), speculative_mode="disable") as engine:
        puppet = Puppet(engine)
        puppet.will_write(" a + b<|file_sep|>other.py")
        (choice,) = engine.completions.create(prompt="return", suffix="\nend").choices
        assert puppet.prompt == "<|fim_prefix|>return<|fim_suffix|>\nend<|fim_middle|>"
        assert (choice.text, choice.finish_reason) == (" a + b", "stop")
        with pytest.raises(BadRequestError, match="echo cannot be used with suffix"):
            engine.completions.create(prompt="a", suffix="b", echo=True)


def test_a_model_without_the_tokens_says_so(engine):
    with pytest.raises(BadRequestError, match="no token to mark the prefix or the suffix") as error:
        engine.completions.create(prompt="a", suffix="b")
    assert error.value.param == "suffix"


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("markers", [QWEN, STARCODER])
def test_the_users_text_stays_text(markers, special):
    backend = with_markers(byte_level(), markers, special)
    spelled = "".join(markers) + backend.id_to_token(2)
    hostile, plain = (
        prompt_of(backend, text, text, [SourceFile(text, text)]) for text in (spelled, "a")
    )
    added = backend.get_added_tokens_decoder()
    assert [t for t in hostile[1] if t in added] == [t for t in plain[1] if t in added]
    assert hostile[0].count(spelled) >= 3


def test_sentence_piece_gives_only_the_prefix_a_space():
    backend = with_markers(byte_fallback(), ["<PRE>", "<SUF>", "<MID>"])
    assert prompt_of(backend, "the", "the")[0] == "<PRE> the<SUF>the<MID>"


def test_named_tokens_need_no_usual_spelling():
    markers = ["[PREFIX]", "[SUFFIX]", "[MIDDLE]"]
    named = dict(zip(("fim_pre_token", "fim_suf_token", "fim_mid_token"), markers, strict=True))
    text, _, _ = prompt_of(with_markers(byte_level(), markers), "a", "b", named=named)
    assert text == "[SUFFIX]b[PREFIX]a"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "keys", "markers"),
    [
        ("starcoder", {}, [1, 3, 2]),
        ("deepseek-coder", {}, [32016, 32015, 32017]),
        ("starcoder", {"fim_pre": 7, "prefix": 9, "suffix": 8}, [7, 8, 2]),
    ],
)
def test_the_vocabularies_of_real_gguf_files(name, keys, markers):
    metadata = metadata_of(name)
    values = metadata.values | {f"tokenizer.ggml.{key}_token_id": id for key, id in keys.items()}
    vocabulary = read_vocabulary(Metadata(metadata.path, values))
    backend = vocabulary.tokenizer
    spelled = "".join(map(backend.id_to_token, markers))
    tokens = prompt_of(backend, spelled, spelled, named=vocabulary.named_tokens)[1]
    assert [token for token in tokens if token in markers] == markers


def test_a_cut_keeps_what_is_nearest_to_the_gap():
    backend, files = with_markers(byte_level(), QWEN), [SourceFile("f", "#" * 50)]
    whole = prompt_of(backend, "@" * 50 + "{", "}" + "%" * 50, files)[1]
    text, tokens, lost = prompt_of(backend, "@" * 50 + "{", "}" + "%" * 50, files, most=11)
    assert text == "<|fim_prefix|>@@@@@{<|fim_suffix|>}%<|fim_middle|>"
    assert lost == len(whole) - len(tokens)
