"""Folders without tokenizer.json."""

import base64
import json
import shutil
from random import Random

import pytest
import sentencepiece
import tiktoken
import transformers
from tokenizers import Tokenizer
from transformers.integrations.mistral.tokenizer import MistralConverter

from tests.support.checkpoints import edit_json
from tests.support.stored import MULTILINGUAL
from tests.support.tokenizers import byte_level, train_sentence_piece
from tokenmill import ModelLoadError
from tokenmill.loaders.sources.locate import locate
from tokenmill.loaders.tokenizers.folder import read_vocabulary
from tokenmill.loaders.tokenizers.pre_tokenizers import PRE_TOKENIZERS
from tokenmill.text.byte_level import BYTE_OF_SYMBOL

TEXT = MULTILINGUAL + " Hello there, the quick brown fox."


def token_bytes():
    vocabulary = byte_level().get_vocab()
    return [
        bytes(map(BYTE_OF_SYMBOL.get, text)) for text in sorted(vocabulary, key=vocabulary.get)[3:]
    ]


def settings(folder, **values):
    (folder / "tokenizer_config.json").write_text(json.dumps(values))


@pytest.mark.parametrize("kind", ["GPT2Tokenizer", "RobertaTokenizer"])
def test_vocabulary_and_merges(tmp_path, kind):
    tokenizer = byte_level()
    tokenizer.model.save(str(tmp_path))
    vocabulary = json.loads((tmp_path / "vocab.json").read_text())
    for text in ("<s>", "</s>", "<pad>", "<mask>", "<|endoftext|>"):
        vocabulary[text] = len(vocabulary)
    (tmp_path / "vocab.json").write_text(json.dumps(vocabulary))
    settings(
        tmp_path,
        tokenizer_class=kind,
        bos_token="</s>" if kind == "GPT2Tokenizer" else "<s>",
        add_bos_token=True,
    )
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path)(TEXT).input_ids
    assert read_vocabulary(tmp_path).tokenizer.encode(TEXT).ids == expected


def test_word_pieces(tmp_path):
    source = locate("sentence-transformers/all-MiniLM-L6-v2")
    whole = Tokenizer.from_file(str(source / "tokenizer.json"))
    whole.no_padding()
    whole.no_truncation()
    whole.model.save(str(tmp_path))
    shutil.copy(source / "tokenizer_config.json", tmp_path)
    own, expected = (
        t.encode(TEXT + " [MASK]", "a pair") for t in (read_vocabulary(tmp_path).tokenizer, whole)
    )
    assert (own.ids, own.type_ids) == (expected.ids, expected.type_ids)


def test_ranks(tmp_path):
    ranks = {token: rank for rank, token in enumerate(token_bytes())}
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items())
    (tmp_path / "qwen.tiktoken").write_text("".join(lines))
    special = {
        text: len(ranks) + n
        for n, text in enumerate(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    }
    (pattern,) = PRE_TOKENIZERS["qwen2"].patterns
    library = tiktoken.Encoding(
        "test", pat_str=pattern, mergeable_ranks=ranks, special_tokens=special
    )
    vocabulary, text = read_vocabulary(tmp_path), f"<|im_start|>{TEXT}<|im_end|>"
    assert vocabulary.tokenizer.encode(text).ids == library.encode(text, allowed_special="all")
    assert vocabulary.end_tokens == {special["<|endoftext|>"], special["<|im_end|>"]}


def test_tekken(tmp_path):
    ranked = [base64.b64encode(token).decode() for token in token_bytes()]
    controls = ["<unk>", "<s>", "</s>", "[INST]", "<pad>"]
    config = {"default_vocab_size": len(ranked) - 12, "default_num_special_tokens": 8}
    stored = {
        "config": config | {"pattern": r" ?\p{L}{1,5}|\s+|.", "version": "v13"},
        "vocab": [{"rank": n, "token_bytes": token} for n, token in enumerate(ranked)],
        "special_tokens": [{"rank": n, "token_str": text} for n, text in enumerate(controls)],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(stored))
    library = MistralConverter(str(tmp_path / "tekken.json")).converted()
    vocabulary, text = read_vocabulary(tmp_path), f"[INST]{TEXT}<SPECIAL_6>"
    expected = library.encode(text, add_special_tokens=False).ids
    assert vocabulary.tokenizer.encode(text).ids == [1, *expected]
    assert vocabulary.tokenizer.get_vocab() == library.get_vocab()
    assert vocabulary.end_tokens == {2}
    edit_json(tmp_path / "tekken.json", vocab=stored["vocab"][:9])
    with pytest.raises(ModelLoadError, match=r"tekken\.json is damaged"):
        read_vocabulary(tmp_path)


def test_the_world_tokenizer_takes_the_longest_token(tmp_path):
    random, data = Random(0), TEXT.encode()
    cuts = (random.randrange(len(data)) for _ in range(400))
    tokens = list(
        dict.fromkeys([*token_bytes(), *(data[at : at + random.randint(2, 9)] for at in cuts)])
    )
    lines = (
        f"{n} {token.decode() if token.isascii() else token!r} {len(token)}\n"
        for n, token in enumerate(tokens, 1)
    )
    (tmp_path / "rwkv_vocab_v20230424.txt").write_text("".join(lines))
    expected = []
    while data:
        longest = max((token for token in tokens if data.startswith(token)), key=len)
        expected.append(1 + tokens.index(longest))
        data = data[len(longest) :]
    vocabulary = read_vocabulary(tmp_path)
    assert vocabulary.tokenizer.encode(TEXT).ids == expected
    assert vocabulary.tokenizer.decode(expected) == TEXT
    assert vocabulary.end_tokens == {0}


def test_declared_tokens_keep_their_ids(tmp_path):
    train_sentence_piece(tmp_path / "tokenizer.model")
    declared = {"439": "<|im_end|>", "450": "<|im_start|>"}
    settings(
        tmp_path,
        added_tokens_decoder={
            n: {"content": text, "special": True} for n, text in declared.items()
        },
    )
    assert read_vocabulary(tmp_path).tokenizer.encode("<|im_start|><|im_end|>").ids == [1, 450, 439]


def test_chatglm_opens_with_its_own_tokens(tmp_path):
    train_sentence_piece(tmp_path / "tokenizer.model")
    settings(tmp_path, tokenizer_class="ChatGLMTokenizer")
    pieces = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model")).encode(
        "philosophy"
    )
    assert read_vocabulary(tmp_path).tokenizer.encode("philosophy<|user|>").ids == [
        441,
        443,
        *pieces,
        446,
    ]


@pytest.mark.parametrize("name", ["qwen.tiktoken", "rwkv_vocab_v20230424.txt", "vocab.txt"])
def test_a_damaged_file_is_named(tmp_path, name):
    (tmp_path / name).write_text("1 __import__('os') 3\n")
    with pytest.raises(ModelLoadError, match=f"{name} is damaged"):
        read_vocabulary(tmp_path)


@pytest.mark.parametrize(
    ("name", "message"),
    [("vocab.txt", "BertJapaneseTokenizer, whose rules"), ("spiece.model", "cannot be read here")],
)
def test_unknown_rules_are_not_guessed(tmp_path, name, message):
    (tmp_path / name).write_text("[UNK]\n[SEP]\n[CLS]\n")
    settings(tmp_path, tokenizer_class="BertJapaneseTokenizer")
    with pytest.raises(ModelLoadError, match=f"{message}.*Add the tokenizer.json"):
        read_vocabulary(tmp_path)


def test_settings_can_add_a_space_to_a_whole_tokenizer(tmp_path):
    byte_level().save(str(tmp_path / "tokenizer.json"))
    settings(tmp_path, tokenizer_class="GPT2Tokenizer", add_prefix_space=True)
    assert read_vocabulary(tmp_path).tokenizer.encode("the").ids == byte_level().encode(" the").ids
