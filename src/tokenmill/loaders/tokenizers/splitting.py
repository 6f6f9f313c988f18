"""How byte-level tokenizers cut a text into words, under the names that GGUF files use."""

from dataclasses import dataclass

from tokenizers import Regex, pre_tokenizers

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(number: str, letter: str = r"\p{L}") -> str:
    signs = rf" ?[^\s{letter}\p{{N}}]+[\r\n]*"
    return "|".join([_CONTRACTION, f"{_LEAD}[{letter}]+", number, signs, _SPACES])


def _cased_words(number: str, ending: str = "") -> str:
    words = [f"{_LEAD}{_UPPER}*{_LOWER}+{ending}", f"{_LEAD}{_UPPER}+{_LOWER}*{ending}"]
    return "|".join([*words, number, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


@dataclass(frozen=True)
class Splitting:
    patterns: tuple[str, ...]
    """Each cuts the pieces that those before it left."""
    composes: bool = False
    """Whether text is brought into Unicode's composed form first."""
    prefers_whole_words: bool = False
    adds_bos: bool = False
    """Where the file does not say."""
    adds_space: bool = False

    def pre_tokenizer(self) -> pre_tokenizers.PreTokenizer:
        cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        if self.adds_space:
            # Only GPT-2's pattern comes with this, and the library has it built in.
            return pre_tokenizers.ByteLevel(add_prefix_space=True)
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        return pre_tokenizers.Sequence([*cuts, to_bytes])


_PUNCTUATION = r"[\p{P}\$\+<=>\^~\|`]+"
_BY_NAMES = {
    "gpt-2 phi-2 jais trillion exaone4 mellum granite-docling": Splitting((_GPT2,)),
    "mpt olmo": Splitting((_GPT2,), composes=True),
    "smollm starcoder refact codeshell minerva-7b": Splitting((_DIGIT, _GPT2)),
    "command-r": Splitting((_DIGIT, _GPT2), composes=True),
    "llama-bpe llama3 llama-v3 falcon3 midm-2.0": Splitting(
        (_words(_DIGITS),), prefers_whole_words=True, adds_bos=True
    ),
    "glm4": Splitting((_words(_DIGITS),), prefers_whole_words=True),
    "dbrx smaug-bpe chatglm-bpe": Splitting((_words(_DIGITS),)),
    "qwen2 deepseek-r1-qwen megrez": Splitting((_words(_DIGIT),), composes=True),
    "stablelm2": Splitting((_words(_DIGIT),)),
    "qwen35": Splitting((_words(_DIGIT, r"\p{L}\p{M}"),), composes=True),
    "tekken pixtral": Splitting((_cased_words(_DIGIT),), prefers_whole_words=True, adds_bos=True),
    "gpt-4o llama4": Splitting((_cased_words(_DIGITS, f"{_CONTRACTION}?"),)),
    "bloom poro-chat gpt3-finnish": Splitting((r" ?[^(\s|.,!?…。，、।۔،)]+",)),
    "falcon": Splitting((_PUNCTUATION, _GPT2, "[0-9]{3}")),
    "deepseek-coder": Splitting(
        (
            r"[\r\n]",
            r"\s?\p{L}+",
            r"\s?\p{P}+",
            "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
            _DIGIT,
        )
    ),
}
SPLITTINGS = {name: found for names, found in _BY_NAMES.items() for name in names.split()}
