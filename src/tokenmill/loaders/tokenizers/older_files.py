"""Tokenizers of folders without tokenizer.json, whose rules live in their classes' code."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.loaders.files import damaged, read_json, read_text
from tokenmill.loaders.tokenizers import building, world_file
from tokenmill.loaders.tokenizers.building import ADD_WHOLE_FILE, TokenKind, TokenList
from tokenmill.loaders.tokenizers.rank_file import read_ranks
from tokenmill.loaders.tokenizers.sentence_piece_file import read_sentence_piece
from tokenmill.loaders.tokenizers.splitting import SPLITTINGS

Settings = Mapping[str, Any]

_ROBERTA_CLASSES = ("roberta", "bart", "led", "longformer")
BYTE_PAIR_CLASSES = (*_ROBERTA_CLASSES, "gpt2", "gptj", "gpt_neo", "opt", "codegen")
_PIECES, _RANKS, _WORDS = "tokenizer.model", "qwen.tiktoken", "vocab.txt"
_WORLD, _PAIRS = "rwkv_vocab_v20230424.txt", ("vocab.json", "merges.txt")
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# A blank line ends a turn, so none may stand within one.
_WORLD_CHAT = (
    "{% for m in messages %}{{ m.role | capitalize }}: "
    "{{ m.content.strip().split('\\n') | select | join('\\n') }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
_GLM_TURNS = ("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>")
_ROBERTA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"} | {
    f"{role}_token": f"<{role}>" for role in ("pad", "unk", "mask")
}
_BERT_TOKENS = {
    f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")
}


@dataclass(frozen=True)
class Habits:
    """What a tokenizer's class does where its settings are silent."""

    named_tokens: Mapping[str, str] = field(default_factory=dict)
    adds_bos: bool = False
    opening: tuple[str, ...] = ()
    """Tokens ahead of every text, in place of BOS."""
    chat_template: str | None = None
    end_tokens: tuple[str, ...] = ()
    end_strings: tuple[str, ...] = ()


Reader = Callable[[Path, Settings], tuple[TokenList, Habits]]


def class_of(settings: Settings) -> str:
    """The name of the tokenizer's class, in the form of a `model_type`."""
    return str(settings.get("tokenizer_class")).lower().partition("tokenizer")[0]


def _require_class(path: Path, settings: Settings, known: Collection[str]) -> None:
    if settings.get("tokenizer_class") is not None and class_of(settings) not in known:
        raise ModelLoadError(
            f"{path} is for {settings['tokenizer_class']}, whose rules are unknown. "
            f"{ADD_WHOLE_FILE}"
        )


def _pieces(folder: Path, settings: Settings) -> tuple[TokenList, Habits]:
    kind, glm_ends = class_of(settings), ("<|user|>", "<|observation|>")
    if kind == "chatglm4":
        listed = read_ranks(folder / _PIECES, SPLITTINGS["glm4"])
        return listed, Habits(opening=("[gMASK]", "<sop>"), end_tokens=glm_ends)
    listed, named = read_sentence_piece(folder / _PIECES), {"bos_token": "<s>", "eos_token": "</s>"}
    if kind != "chatglm":
        return listed, Habits(named, adds_bos=True)
    listed.append_controls("[MASK]", "[gMASK]", "[sMASK]", "sop", "eop", *_GLM_TURNS)
    return listed, Habits(named, opening=("[gMASK]", "sop"), end_tokens=glm_ends)


def _qwen(folder: Path, settings: Settings) -> tuple[TokenList, Habits]:
    listed = read_ranks(folder / _RANKS, replace(SPLITTINGS["qwen2"], prefers_whole_words=True))
    extras = (f"<|extra_{number}|>" for number in range(205))
    listed.append_controls("<|endoftext|>", "<|im_start|>", "<|im_end|>", *extras)
    return listed, Habits(
        {"eos_token": "<|endoftext|>"}, chat_template=_CHATML, end_tokens=("<|im_end|>",)
    )


def _world(folder: Path, settings: Settings) -> tuple[TokenList, Habits]:
    path = folder / _WORLD if (folder / _WORLD).exists() else folder / _WORDS
    habits = Habits(
        {"eos_token": world_file.END}, chat_template=_WORLD_CHAT, end_strings=("\n\nUser:",)
    )
    return world_file.read_world(path), habits


def _pairs(folder: Path, settings: Settings) -> tuple[TokenList, Habits]:
    _require_class(folder / _PAIRS[0], settings, (*BYTE_PAIR_CLASSES, "qwen2"))
    lines = read_text(folder / _PAIRS[1]).split("\n")
    # A byte-level token holds no white space.
    merges = [
        " ".join(line.split()) for line in lines if line.strip() and not line.startswith("#version")
    ]
    splitting = SPLITTINGS["qwen2" if class_of(settings) == "qwen2" else "gpt-2"]
    splitting = replace(splitting, adds_space=settings.get("add_prefix_space") is True)
    is_roberta = class_of(settings) in _ROBERTA_CLASSES

    def build(tokens: Sequence[str], kinds: Sequence[int]) -> Tokenizer:
        try:
            tokenizer = building.byte_level(tokens, kinds, merges, splitting)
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
        return listed, Habits(_ROBERTA_TOKENS)
    return listed, Habits(
        {"eos_token": "<|endoftext|>"} if "<|endoftext|>" in listed.tokens else {}
    )


def _words(folder: Path, settings: Settings) -> tuple[TokenList, Habits]:
    if class_of(settings).startswith("rwkv"):
        return _world(folder, settings)
    _require_class(folder / _WORDS, settings, ("bert", "distilbert", "electra", "mobilebert"))
    words = read_text(folder / _WORDS).removesuffix("\n").split("\n")
    if not {"[UNK]", "[SEP]", "[CLS]"} <= set(words):
        raise damaged(folder / _WORDS, "it lacks [UNK], [SEP] or [CLS]")

    def build(tokens: Sequence[str], kinds: Sequence[int]) -> Tokenizer:
        tokenizer = Tokenizer(
            models.WordPiece(building.token_ids(tokens, kinds), unk_token="[UNK]")
        )
        tokenizer.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=settings.get("tokenize_chinese_chars") is not False,
            strip_accents=settings.get("strip_accents"),
            lowercase=settings.get("do_lower_case") is not False,
        )
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        tokenizer.post_processor = processors.BertProcessing(
            *[(text, tokens.index(text)) for text in ("[SEP]", "[CLS]")]
        )
        tokenizer.decoder = decoders.WordPiece()
        return tokenizer

    named = {role: text for role, text in _BERT_TOKENS.items() if text in words}
    return TokenList(words, [int(TokenKind.NORMAL)] * len(words), build), Habits(named)


_READERS: dict[tuple[str, ...], Reader] = {
    (_PIECES,): _pieces,
    (_RANKS,): _qwen,
    (_WORLD,): _world,
    _PAIRS: _pairs,
    (_WORDS,): _words,
}


def find_reader(names: Collection[str]) -> tuple[tuple[str, ...], Reader] | None:
    """The files among these that hold a tokenizer, and what reads them."""
    return next(
        (entry for entry in _READERS.items() if all(name in names for name in entry[0])), None
    )
