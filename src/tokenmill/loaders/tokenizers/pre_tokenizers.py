"""The pre-tokenizers of byte-level BPE, by their names in GGUF's `tokenizer.ggml.pre`."""

from dataclasses import dataclass

from tokenizers import Regex, pre_tokenizers

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_KANA_AND_HAN = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
_HANGUL_AND_HAN = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"
"""Groups of three digits, counted from a number's end."""


def _signs(ending: str = r"[\r\n]*", letter: str = r"\p{L}") -> str:
    return rf" ?[^\s{letter}\p{{N}}]+{ending}"


def _words(number: str, word: str = r"\p{L}+", signs: str = _signs(), spaces: str = _SPACES) -> str:
    """The pattern of GPT-4's tokenizer, with the parts that later ones changed."""
    return "|".join([_CONTRACTION, _LEAD + word, number, signs, spaces])


def _cased_words(
    number: str, ending: str = "", signs: str = _signs(r"[\r\n/]*"), without: str = ""
) -> str:
    """The pattern of GPT-4o's tokenizer, in which a capital letter starts a new word."""
    upper, lower = (f"[{case}&&[^{without}]]" if without else case for case in (_UPPER, _LOWER))
    words = [f"{_LEAD}{upper}*{lower}+{ending}", f"{_LEAD}{upper}+{lower}*{ending}"]
    return "|".join(filter(None, [*words, number, signs, _SPACES]))


def _marked_words(line_ends: str = r"[\r\n]*|\s*[\r\n]+") -> str:
    """The last pattern of DeepSeek V3's tokenizer, whose words keep their combining marks."""
    words = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
    return rf"{words}| ?[\p{{P}}\p{{S}}]+{line_ends}|\s+(?!\S)|\s+"


@dataclass(frozen=True)
class PreTokenizerSpec:
    patterns: tuple[str, ...]
    """Regular expressions, each of which splits the pieces that those before it left."""
    normalizes_nfc: bool = False
    """Whether text is normalized to NFC first."""
    ignore_merges: bool = False
    adds_bos: bool = False
    """Whether a BOS token starts each text, where the file does not say."""
    adds_space: bool = False

    def pre_tokenizer(self) -> pre_tokenizers.PreTokenizer:
        cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        if self.adds_space:
            # Only GPT-2's pattern comes with this, and the library has it built in.
            return pre_tokenizers.ByteLevel(add_prefix_space=True)
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        return pre_tokenizers.Sequence([*cuts, to_bytes])


_PUNCTUATION = r"[\p{P}\$\+<=>\^~\|`]+"
_BLOOM = r" ?[^(\s|.,!?…。，、।۔،)]+"
_SUFFIX = f"{_CONTRACTION}?"
_LLAMA3, _QWEN2, _GPT4O = _words(_DIGITS), _words(_DIGIT), _cased_words(_DIGITS, _SUFFIX)
_SPACES_TO_LINE_END = r"\s*[\r\n]|\s+(?!\S)|\s+"
_POWERS_OF_SPACES = "|".join(rf"\s{{{2**power}}}(?!\S)" for power in range(9, 1, -1))
# DeepSeek LLM lists the cased letters one by one, and lacks these.
_UNLISTED_LETTERS = (
    "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\uab68"
    "\U00010570-\U000105bc\U00010d50-\U00010d85\U00016e40-\U0001df2a"
)
_ASIAN_SCRIPTS = (
    "[\u4e00-\u9fff\u3400-\u4dbf\u8c48-\ufaff\u3040-\u30ff\uff65-\uff9f\u2f00-\u2fdf\u0e40-\u0eff"
    "\u1780-\u17ff\u1000-\u109f\uaa60-\uaa7f\ua9e0-\ua9ff\uac00-\ud7af\u1100-\u11ff]+"
)
_YOUTU_SCRIPTS = (
    "[\uac00-\ud7a3\u3131-\u318e]+|[\u3105-\u312f]+|"
    "[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c\u3001-\u303f\ufe30-\ufe4f]+|"
) + _KANA_AND_HAN

# Of several names for one tokenizer, `tokenmill convert` writes the first, so the oldest lead.
_BY_NAMES = {
    "gpt-2 phi-2 jais trillion exaone4 mellum granite-docling roberta-bpe gigachat a.x-4.0 "
    "jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code": PreTokenizerSpec((_GPT2,)),
    "mpt olmo modern-bert": PreTokenizerSpec((_GPT2,), normalizes_nfc=True),
    "smollm starcoder refact codeshell minerva-7b exaone mellum2": PreTokenizerSpec(
        (_DIGIT, _GPT2)
    ),
    "command-r": PreTokenizerSpec((_DIGIT, _GPT2), normalizes_nfc=True),
    "llama-bpe llama3 llama-v3 falcon3 midm-2.0 falcon-h1 lfm2 jina-v5-nano": PreTokenizerSpec(
        (_LLAMA3,), ignore_merges=True, adds_bos=True
    ),
    # llama.cpp calls Llama 3's tokenizer "smaug-bpe" where it adds no BOS, as in SmolLM3.
    "glm4 smaug-bpe glm5": PreTokenizerSpec((_LLAMA3,), ignore_merges=True),
    "dbrx chatglm-bpe": PreTokenizerSpec((_LLAMA3,)),
    "qwen2 deepseek-r1-qwen megrez f2llmv2": PreTokenizerSpec((_QWEN2,), normalizes_nfc=True),
    "stablelm2 kormo domyn-edge hunyuan solar-open grok-2": PreTokenizerSpec((_QWEN2,)),
    # Newer files say that this one normalizes. For older ones, llama.cpp's test vectors decide.
    "qwen35": PreTokenizerSpec((_words(_DIGIT, r"[\p{L}\p{M}]+", _signs(letter=r"\p{L}\p{M}")),)),
    "tekken pixtral nemotron-3.5-embed": PreTokenizerSpec(
        (_cased_words(_DIGIT),), ignore_merges=True, adds_bos=True
    ),
    "gpt-4o llama4 kanana2 talkie": PreTokenizerSpec((_GPT4O,)),
    "bloom poro-chat gpt3-finnish": PreTokenizerSpec((_BLOOM,)),
    "falcon": PreTokenizerSpec((_PUNCTUATION, _GPT2, "[0-9]{3}")),
    "deepseek-coder": PreTokenizerSpec(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _HANGUL_AND_HAN, _DIGIT)
    ),
    "deepseek-llm": PreTokenizerSpec(
        (
            r"[\r\n]",
            rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_UNLISTED_LETTERS}]]+",
            "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
            r"\s+$",
            _HANGUL_AND_HAN,
            r"\p{N}+",
        )
    ),
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": PreTokenizerSpec(
        (_DIGITS, _KANA_AND_HAN, _marked_words())
    ),
    "spark2_5": PreTokenizerSpec((_DIGITS, _KANA_AND_HAN, _marked_words(r"|[\r\n]"), _DIGIT)),
    "afmoe": PreTokenizerSpec((_THOUSANDS, _ASIAN_SCRIPTS, _marked_words())),
    "kimi-k2": PreTokenizerSpec(
        (r"\p{Han}+|" + _cased_words(_DIGITS, _SUFFIX, _signs(), without=r"\p{Han}"),),
        ignore_merges=True,
    ),
    "minimax-m2": PreTokenizerSpec((_GPT4O,), normalizes_nfc=True),
    "granite-embed-multi-97m inkling2": PreTokenizerSpec((_GPT4O,), ignore_merges=True),
    "tiny_aya cohere2moe": PreTokenizerSpec((r"\d{1,3}(?=(?:\d{3})*\b)", _GPT4O)),
    "tekken-num3": PreTokenizerSpec(
        (_cased_words(_THOUSANDS + r"|\p{N}{1,2}"),), ignore_merges=True, adds_bos=True
    ),
    "youtu": PreTokenizerSpec((_YOUTU_SCRIPTS, _cased_words(_DIGIT, _SUFFIX)), ignore_merges=True),
    "flint": PreTokenizerSpec(
        (_DIGITS, _KANA_AND_HAN, _cased_words("", _SUFFIX, r" ?[\p{P}\p{S}]+[\r\n]*"))
    ),
    "laguna": PreTokenizerSpec((r"\n+", _QWEN2)),
    "minicpm5": PreTokenizerSpec((_DIGITS, _words(r"\p{N}+")), ignore_merges=True),
    "bailingmoe bailingmoe2 llada-moe": PreTokenizerSpec(
        (_words(_DIGIT, spaces=_SPACES_TO_LINE_END),)
    ),
    "seed-coder": PreTokenizerSpec((_words(_DIGIT, signs=_signs("")),)),
    "ufakzeka": PreTokenizerSpec((_QWEN2.removeprefix(f"{_CONTRACTION}|"),)),
    "exaone-moe": PreTokenizerSpec(
        (
            _words(
                _DIGIT,
                r"(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+",
                _signs(r"[\r\n/]?"),
                _SPACES_TO_LINE_END,
            ),
        )
    ),
    "k2-horizon": PreTokenizerSpec((_words(_DIGITS, "[\\p{L}\\p{M}\u200c\u200d]+"),)),
    "jais-2": PreTokenizerSpec(
        (_words(_DIGITS, spaces=rf"\s*[\r\n]+|{_POWERS_OF_SPACES}|\s{{1,2}}(?!\S)|\s"),)
    ),
    "viking": PreTokenizerSpec((_BLOOM, _DIGIT)),
    "superbpe": PreTokenizerSpec((r"\p{N}+", r"\d{1,3}(?=(?:\d{3})*(?!\d))")),
    "zonos3": PreTokenizerSpec((_DIGITS + r"| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)",)),
    "chameleon": PreTokenizerSpec(
        (
            *("<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]| {4}| {2}"),
            *(_DIGIT, r"[\p{P}!-/:-@\[-`{-~]", _GPT2),
        ),
        adds_bos=True,
    ),
}
PRE_TOKENIZERS = {name: found for names, found in _BY_NAMES.items() for name in names.split()}
