"""Tokenizers of folders without tokenizer.json, whose rules live in their classes' code."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, normalizers, processors

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.loaders.files import damaged, read_json, read_text
from tokenmill.loaders.tokenizers import building, world_file
from tokenmill.loaders.tokenizers.building import ADD_WHOLE_FILE, TokenKind, TokenList
from tokenmill.loaders.tokenizers.pre_tokenizers import PRE_TOKENIZERS
from tokenmill.loaders.tokenizers.rank_file import read_ranks, read_tekken
from tokenmill.loaders.tokenizers.sentence_piece_file import read_sentence_piece

Settings = Mapping[str, Any]

_ROBERTA_CLASSES = ("roberta", "bart", "led", "longformer")
BYTE_PAIR_CLASSES = (*_ROBERTA_CLASSES, "gpt2", "gptj", "gpt_neo", "opt", "codegen")
_PIECES, _RANKS, _WORDS = "tokenizer.model", "qwen.tiktoken", "vocab.txt"
_KIMI_RANKS, _TEKKEN = "tiktoken.model", "tekken.json"
_WORLD, _PAIRS = "rwkv_vocab_v20230424.txt", ("vocab.json", "merges.txt")
_MLC_WORLD = "tokenizer_model"
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_GLM_TURNS = ("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>")
_ROBERTA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"} | {
    f"{role}_token": f"<{role}>" for role in ("pad", "unk", "mask")
}
_BERT_TOKENS = {
    f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")
}


@dataclass(frozen=True)
class ClassDefaults:
    """What a tokenizer's class does where its settings are silent."""

    named_tokens: Mapping[str, str] = field(default_factory=dict)
    adds_bos: bool = False
    opening: tuple[str, ...] = ()
    """Tokens ahead of every text, in place of BOS."""
    chat_template: str | None = None
    end_tokens: tuple[str, ...] = ()
    end_strings: tuple[str, ...] = ()


Reader = Callable[[Path, Settings], tuple[TokenList, ClassDefaults]]


def class_of(settings: Settings) -> str:
    """The name of the tokenizer's class, in the form of a `model_type`."""
    return str(settings.get("tokenizer_class")).lower().partition("tokenizer")[0]


def _require_class(path: Path, settings: Settings, known: Collection[str]) -> None:
    if settings.get("tokenizer_class") is not None and class_of(settings) not in known:
        raise ModelLoadError(
            f"{path} is for {settings['tokenizer_class']}, whose rules are unknown. "
            f"{ADD_WHOLE_FILE}"
        )


def _pieces(folder: Path, settings: Settings) -> tuple[TokenList, ClassDefaults]:
    kind, glm_ends = class_of(settings), ("<|user|>", "<|observation|>")
    if kind == "chatglm4":
        listed = read_ranks(folder / _PIECES, PRE_TOKENIZERS["glm4"])
        return listed, ClassDefaults(opening=("[gMASK]", "<sop>"), end_tokens=glm_ends)
    listed, named = read_sentence_piece(folder / _PIECES), {"bos_token": "<s>", "eos_token": "</s>"}
    if kind != "chatglm":
        return listed, ClassDefaults(named, adds_bos=True)
    listed.append_controls("[MASK]", "[gMASK]", "[sMASK]", "sop", "eop", *_GLM_TURNS)
    return listed, ClassDefaults(named, opening=("[gMASK]", "sop"), end_tokens=glm_ends)


def _qwen(folder: Path, settings: Settings) -> tuple[TokenList, ClassDefaults]:
    listed = read_ranks(folder / _RANKS, replace(PRE_TOKENIZERS["qwen2"], ignore_merges=True))
    extras = (f"<|extra_{number}|>" for number in range(205))
    listed.append_controls("<|endoftext|>", "<|im_start|>", "<|im_end|>", *extras)
    return listed, ClassDefaults(
        {"eos_token": "<|endoftext|>"}, chat_template=_CHATML, end_tokens=("<|im_end|>",)
    )


def _kimi(folder: Path, settings: Settings) -> tuple[TokenList, ClassDefaults]:
    """Kimi K2 and Moonlight, whose settings declare all of their control tokens."""
    _require_class(folder / _KIMI_RANKS, settings, ("tiktoken",))
    listed = read_ranks(folder / _KIMI_RANKS, PRE_TOKENIZERS["kimi-k2"])
    return listed, ClassDefaults(end_tokens=("<|im_end|>",))


def _tekken(folder: Path, settings: Settings) -> tuple[TokenList, ClassDefaults]:
    named = {"bos_token": "<s>", "eos_token": "</s>"}
    return read_tekken(folder / _TEKKEN), ClassDefaults(named, adds_bos=True)


def _world(folder: Path, settings: Settings) -> tuple[TokenList, ClassDefaults]:
    path = folder / _WORLD if (folder / _WORLD).exists() else folder / _WORDS
    defaults = ClassDefaults(
        {"eos_token": world_file.END}, chat_template=world_file.CHAT, end_strings=("\n\nUser:",)
    )
    if not path.exists():
        return world_file.read_packed_world(folder / _MLC_WORLD), defaults
    return world_file.read_world(path), defaults


def _pairs(folder: Path, settings: Settings) -> tuple[TokenList, ClassDefaults]:
    _require_class(folder / _PAIRS[0], settings, (*BYTE_PAIR_CLASSES, "qwen2"))
    lines = read_text(folder / _PAIRS[1]).split("\n")
    # A byte-level token holds no white space.
    merges = [
        " ".join(line.split()) for line in lines if line.strip() and not line.startswith("#version")
    ]
    spec = PRE_TOKENIZERS["qwen2" if class_of(settings) == "qwen2" else "gpt-2"]
    spec = replace(spec, adds_space=settings.get("add_prefix_space") is True)
    is_roberta = class_of(settings) in _ROBERTA_CLASSES

    def build(tokens: Sequence[str], kinds: Sequence[int]) -> Tokenizer:
        try:
            tokenizer = building.byte_level(tokens, kinds, merges, spec)
        except ValueError as error:
            raise damaged(folder / _PAIRS[1], str(error)) from None
        if is_roberta:
            last, first = ((text, tokens.index(text)) for text in ("</s>", "<s>"))
            tokenizer.post_processor = processors.RobertaProcessing(last, first)
        return tokenizer

    listed = TokenList([], [], build)
    for text, token in read_json(folder / _PAIRS[0]).items():
        listed.place(token, text, TokenKind.NORMAL)
    if is_roberta:
        return listed, ClassDefaults(_ROBERTA_TOKENS)
    return listed, ClassDefaults(
        {"eos_token": "<|endoftext|>"} if "<|endoftext|>" in listed.tokens else {}
    )


def _words(folder: Path, settings: Settings) -> tuple[TokenList, ClassDefaults]:
    if class_of(settings).startswith("rwkv"):
        return _world(folder, settings)
    _require_class(folder / _WORDS, settings, ("bert", "distilbert", "electra", "mobilebert"))
    words = read_text(folder / _WORDS).removesuffix("\n").split("\n")
    if not {"[UNK]", "[SEP]", "[CLS]"} <= set(words):
        raise damaged(folder / _WORDS, "it lacks [UNK], [SEP] or [CLS]")

    def build(tokens: Sequence[str], kinds: Sequence[int]) -> Tokenizer:
        normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=settings.get("tokenize_chinese_chars") is not False,
            strip_accents=settings.get("strip_accents"),
            lowercase=settings.get("do_lower_case") is not False,
        )
        tokenizer = building.word_piece(tokens, kinds, normalizer)
        tokenizer.post_processor = processors.BertProcessing(
            *[(text, tokens.index(text)) for text in ("[SEP]", "[CLS]")]
        )
        return tokenizer

    named = {role: text for role, text in _BERT_TOKENS.items() if text in words}
    return TokenList(words, [int(TokenKind.NORMAL)] * len(words), build), ClassDefaults(named)


_READERS: dict[tuple[str, ...], Reader] = {
    (_PIECES,): _pieces,
    (_RANKS,): _qwen,
    (_KIMI_RANKS,): _kimi,
    (_TEKKEN,): _tekken,
    (_WORLD,): _world,
    _PAIRS: _pairs,
    (_WORDS,): _words,
    (_MLC_WORLD,): _world,
}


def find_reader(names: Collection[str]) -> tuple[tuple[str, ...], Reader] | None:
    """The files among these that hold a tokenizer, and what reads them."""
    return next(
        (entry for entry in _READERS.items() if all(name in names for name in entry[0])), None
    )
