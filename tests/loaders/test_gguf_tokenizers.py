"""GGUF's tokenizers, against the vocabularies, vectors and patterns in llama.cpp's source."""

import base64
import json
import re
from pathlib import Path

import pytest
import transformers
from tokenizers import Regex, Tokenizer, pre_tokenizers

from benchmarks import llama_cpp
from tokenmill import ModelLoadError
from tokenmill.loaders.gguf.header import Metadata, read_header
from tokenmill.loaders.gguf.settings import read_generation_config
from tokenmill.loaders.gguf.vocabulary import read_vocabulary
from tokenmill.loaders.tokenizers import folder
from tokenmill.loaders.tokenizers.building import to_byte_level
from tokenmill.loaders.tokenizers.pre_tokenizers import PRE_TOKENIZERS

WITH_VECTORS = (
    *("bert-bge", "command-r", "deepseek-coder", "deepseek-llm", "falcon", "gemma-4", "gpt-2"),
    *("llama-bpe", "llama-spm", "mpt", "phi-3", "qwen2", "qwen35", "refact", "starcoder"),
)
END_OF_CASE = "\n__ggml_vocab_test__\n"


def source(name):
    return llama_cpp.converter().parent / name


def metadata_of(name):
    return read_header(source(f"models/ggml-vocab-{name}.gguf"))[0]


def cases(name):
    text = source(f"models/ggml-vocab-{name}.gguf.inp").read_bytes().decode()
    return text.removesuffix(END_OF_CASE).split(END_OF_CASE)


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False).ids


def listed(tokens, **keys):
    """A vocabulary of control tokens."""
    values = {"model": "gpt2", "pre": "gpt-2", "merges": [], "token_type": [3] * len(tokens)}
    values |= {"tokens": tokens, **keys}
    return Metadata(Path("a.gguf"), {f"tokenizer.ggml.{key}": v for key, v in values.items()})


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_VECTORS)
def test_vectors(name):
    tokenizer = read_vocabulary(metadata_of(name)).tokenizer
    lines = source(f"models/ggml-vocab-{name}.gguf.out").read_text().splitlines()
    for text, line in zip(cases(name), lines, strict=True):
        assert encode(tokenizer, text) == list(map(int, line.split())), text


@pytest.mark.slow
def test_no_vectors_are_left_out():
    names = [path.name for path in source("models").glob("ggml-vocab-*.gguf.out")]
    assert sorted(names) == sorted(f"ggml-vocab-{name}.gguf.out" for name in WITH_VECTORS)


def test_phi_3s_control_tokens_strip_the_space_after_them():
    metadata = metadata_of("phi-3")
    metadata.values["general.name"] = "A fine-tune"
    tokenizer = read_vocabulary(metadata).tokenizer
    for own in (tokenizer, Tokenizer.from_str(tokenizer.to_str())):
        chat = "<|user|>\nHi there<|end|>\n<|assistant|>\n"
        assert encode(own, chat) == [32010, 6324, 727, 32007, 32001]
        assert encode(own, "<|endoftext|>\n") == [32000, 29871, 13]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("nomic-bert-moe", "FacebookAI/xlm-roberta-base"),
        ("bert-bge", "sentence-transformers/all-MiniLM-L6-v2"),
    ],
)
def test_encoders_frame_texts_and_pairs_as_transformers_does(name, model):
    tokenizer = read_vocabulary(metadata_of(name)).tokenizer
    expected = transformers.AutoTokenizer.from_pretrained(model)
    for text in [*cases("bert-bge"), f"ﬁne ① Ｗ\u00a0x {expected.mask_token} y"]:
        assert tokenizer.encode(text).ids == expected(text).input_ids, text
    pair, wanted = tokenizer.encode("Who?", "She."), expected("Who?", "She.")
    assert pair.ids == wanted.input_ids
    assert pair.type_ids == wanted.get("token_type_ids", [0] * len(pair.ids))


@pytest.mark.slow
def test_a_file_without_a_pre_tokenizer_opens_only_where_its_architecture_has_just_one():
    neox, mpt = (read_vocabulary(metadata_of(name)).tokenizer for name in ("gpt-neox", "mpt"))
    text = "I've been told he's 3333333 years old."
    assert encode(neox, text) == encode(mpt, text)
    with pytest.raises(ModelLoadError, match="names no pre-tokenizer"):
        read_vocabulary(metadata_of("aquila"))


def llama_cpp_patterns():
    """By the name of a pre-tokenizer, its regular expressions in llama-vocab.cpp."""
    code = re.sub(r"(?m)(^\s*|(?<=,) +)//.*", "", source("src/llama-vocab.cpp").read_text())
    by_type = {}
    for labels, body in re.findall(
        r"(?s)((?:case \w+_PRE_TYPE_\w+:\s*)+)(regex_exprs.*?)break;", code
    ):
        if "byte_encode = false" not in body:
            patterns = list(map(json.loads, re.findall(r'"(?:[^"\\]|\\.)*"', body)))
            by_type |= dict.fromkeys(re.findall(r"case (\w+)", labels), patterns)
    choices = re.findall(r'((?:tokenizer_pre == "[^"]+"[\s|]*)+)\) \{\s*pre_type = (\w+);', code)
    return {
        name: by_type[kind]
        for names, kind in choices
        for name in re.findall(r'"(.+?)"', names)
        if kind in by_type
    }


@pytest.mark.slow
def test_every_byte_level_pre_tokenizer_cuts_as_llama_cpps_patterns_do():
    patterns = llama_cpp_patterns()
    assert patterns.keys() == PRE_TOKENIZERS.keys()
    # llama.cpp has code for these two, and knows the case of ASCII letters only in some others.
    del patterns["kimi-k2"], patterns["afmoe"]
    texts = [re.sub("[ÄА-Я]", "", text) for text in cases("gpt-2")]
    texts.append("getHTTPValue(a/b):/\r\n\n .x 12345678x किताब‌ها カナ，한글" + " " * 21 + "y  ")
    for name, own in patterns.items():
        steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in own]
        for text in texts:
            pieces = pre_tokenizers.Sequence(steps).pre_tokenize_str(text)
            assert cut(name, text) == [to_byte_level(piece.encode()) for piece, _ in pieces], name


def cut(name, text):
    return [piece for piece, _ in PRE_TOKENIZERS[name].pre_tokenizer().pre_tokenize_str(text)]


@pytest.mark.parametrize(
    ("name", "pieces"),
    [
        ("kimi-k2", ["He's", " ", "中文", "and", "More", " ", "123", "4", ".\n", "/a"]),
        ("afmoe", ["a", " ", "1", "234", "567", "中文", ".py"]),
    ],
)
def test_pre_tokenizers_that_llama_cpp_has_as_code(name, pieces):
    assert cut(name, "".join(pieces)) == [to_byte_level(piece.encode()) for piece in pieces]


def test_end_does_not_end_a_reply_of_gpt_oss():
    assert read_vocabulary(listed(["<|end|>", "<|user|>"])).end_tokens == {0}
    assert read_vocabulary(listed(["<|end|>", "<|return|>", "<|call|>"])).end_tokens == {1, 2}


def test_a_file_may_ask_for_normalization():
    tokens, options = ["e", "Ì", "ģ", "Ã", "©"], {"pre": "qwen35", "token_type": [1] * 5}
    for stated, expected in (({}, [0, 1, 2]), ({"normalizer.nfc": True}, [3, 4])):
        tokenizer = read_vocabulary(listed(tokens, **options, **stated)).tokenizer
        assert encode(tokenizer, "e\u0301") == expected


def test_suppressed_tokens_become_a_default():
    assert read_generation_config(listed(["a"], suppress_tokens=[0])) == {"suppress_tokens": [0]}


def test_kimis_folder(tmp_path):
    pieces = [*(bytes([byte]) for byte in range(256)), b"bc", b"ab", b"aB"]
    lines = (f"{base64.b64encode(piece).decode()} {rank}" for rank, piece in enumerate(pieces))
    (tmp_path / "tiktoken.model").write_text("\n".join(lines))
    added = {"261": {"content": "<|im_end|>", "special": True}}
    settings = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    vocabulary = folder.read_vocabulary(tmp_path)
    assert encode(vocabulary.tokenizer, "abc<|im_end|>aB") == [97, 256, 261, 97, 66]
    assert vocabulary.end_tokens == {261}


def test_kimis_merges_follow_from_its_ranks():
    metadata = listed(["a", "b", "c", "bc", "ab"], pre="kimi-k2", token_type=[1] * 5)
    del metadata.values["tokenizer.ggml.merges"]
    assert encode(read_vocabulary(metadata).tokenizer, "abc") == [0, 3]


def test_a_cased_word_piece_file_that_does_not_say_so():
    roles = {"unknown_token_id": 0, "cls_token_id": 1, "seperator_token_id": 2}
    tokens = ["[UNK]", "[CLS]", "[SEP]", "▁a", "▁A", "b"]
    metadata = listed(tokens, model="bert", token_type=[3, 3, 3, 1, 1, 1], **roles)
    assert read_vocabulary(metadata).tokenizer.encode("Ab a c").ids == [1, 4, 5, 3, 0, 2]


@pytest.mark.parametrize("merge", ["a c", "b a", "ab ab", "é é"])
def test_a_merge_outside_the_vocabulary_is_named_without_a_panic(merge, capfd):
    metadata = listed(["a", "b", "ab", "é"], model="gpt2", pre="gpt-2", merges=["a b", merge])
    left, right = merge.split()
    with pytest.raises(ModelLoadError, match=f"the merge of '{left}' and '{right}' is not in"):
        read_vocabulary(metadata)
    assert "panic" not in capfd.readouterr().err


@pytest.mark.parametrize("charsmap", [[], [1, 2], [0, 4, 0, 0, *[0] * 1024, 255]])
def test_a_damaged_character_map_is_refused(charsmap):
    metadata = listed(["a", "b", "c"], model="t5", scores=[0.0] * 3, precompiled_charsmap=charsmap)
    with pytest.raises(ModelLoadError, match="precompiled_charsmap"):
        read_vocabulary(metadata)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "keys", "prefix"),
    [
        ("llama-bpe", {}, (128000,)),
        ("llama-bpe", {"tokenizer.chat_template": "{{ bos_token }}{{ messages }}"}, ()),
        ("llama-bpe", {"tokenizer.ggml.add_bos_token": False}, ()),
        ("llama-bpe", {"tokenmill.format_version": 1}, ()),
        ("llama-spm", {}, ()),
    ],
)
def test_a_chat_gets_the_bos_that_was_taken_out_of_its_template(name, keys, prefix):
    metadata = metadata_of(name)
    metadata.values.update({"tokenizer.chat_template": "{{ messages }}"} | keys)
    assert read_vocabulary(metadata).chat_prefix == prefix
