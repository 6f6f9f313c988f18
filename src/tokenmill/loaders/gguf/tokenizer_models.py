"""Builds a tokenizer from the keys that llama.cpp reads, for each `tokenizer.ggml.model`."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.loaders.files import damaged
from tokenmill.loaders.gguf.header import Metadata
from tokenmill.loaders.tokenizers import building
from tokenmill.loaders.tokenizers.building import SPACE, TokenKind
from tokenmill.loaders.tokenizers.pre_tokenizers import PRE_TOKENIZERS
from tokenmill.loaders.tokenizers.world_file import world_from_gguf

PREFIX = "tokenizer.ggml."

# Files from before `tokenizer.ggml.pre`, of architectures that have only one tokenizer.
_PRE_OF_ARCHITECTURE = {
    **{name: name for name in ("bloom", "falcon", "mpt", "qwen2", "starcoder")},
    "gpt2": "gpt-2",
    **dict.fromkeys(("gptoss", "llama4"), "gpt-4o"),  # Ollama's files say "default".
    "glm4moelite": "glm4",
    "gptneox": "olmo",
    **dict.fromkeys(("lfm2", "lfm2moe"), "lfm2"),
    "mistral3": "tekken",
    "phi2": "phi-2",
    "starcoder2": "starcoder",
}
# Llama 3's first files name no pre-tokenizer either, and are known by this token.
_LLAMA3_END = 128009
# These names stand for BPE over characters, although their `tokenizer.ggml.model` is "gpt2".
_GEMMA_NAMES = ("gemma4", "granite-embed-multi-311m")
_CHARACTER_NAMES = (*_GEMMA_NAMES, "mmbert", "sarvam-moe", "domyn-small")
_PHI3_KEEPING_SPACES = ("<unk>", "<s>", "<|endoftext|>")
_MASKS_AFTER_SPACE = {"modern-bert": "[MASK]"} | dict.fromkeys(
    ("roberta-bpe", "mmbert", "jina-v2-de", "jina-v2-es", "jina-v2-code"), "<mask>"
)


@dataclass(frozen=True)
class _Listing:
    """A file's tokens with their types, and readers for its other tokenizer keys."""

    metadata: Metadata
    tokens: list[str]
    kinds: list[int]

    def flag(self, key: str, default: bool) -> bool:
        stated = self.metadata.get(PREFIX + key, bool)
        return default if stated is None else stated

    def token(self, *keys: str, default: int | None = None) -> int | None:
        """The token that the first of these keys names."""
        named = (named_token(self.metadata, f"{key}_token_id") for key in keys)
        usual = default if default is not None and default < len(self.tokens) else None
        return next((token for token in named if token is not None), usual)

    def frame(self, adds_bos: bool, adds_eos: bool = False) -> tuple[int | None, int | None]:
        """The tokens around each text. The arguments apply where the file does not say."""
        return (
            self.token("bos") if self.flag("add_bos_token", adds_bos) else None,
            self.token("eos") if self.flag("add_eos_token", adds_eos) else None,
        )

    @property
    def scores(self) -> list[float]:
        return self.metadata.items(PREFIX + "scores", float, len(self.tokens))

    @property
    def merges(self) -> list[str]:
        return self.metadata.items(PREFIX + "merges", str)

    @property
    def architecture(self) -> str:
        return self.metadata.get("general.architecture", str) or ""

    @property
    def pre(self) -> str:
        name = self.metadata.get(PREFIX + "pre", str) or "default"
        if name != "default":
            return name
        if self.architecture == "llama" and self.tokens[_LLAMA3_END:][:1] == ["<|eot_id|>"]:
            return "llama-bpe"
        return _PRE_OF_ARCHITECTURE.get(self.architecture, name)


Built = tuple[Tokenizer, tuple[int | None, int | None]]
"""A tokenizer, and the tokens that go before and after each text."""


def build_tokenizer(metadata: Metadata) -> Tokenizer:
    model = metadata.require(PREFIX + "model", str)
    if model not in _MODELS:
        raise ModelLoadError(
            f"{metadata.path} has a tokenizer of the kind {model[:80]!r}, which is not "
            "supported. Use the model's safetensors."
        )
    tokens = metadata.items(PREFIX + "tokens", str)
    kinds = [int(TokenKind.NORMAL)] * len(tokens)
    if PREFIX + "token_type" in metadata.values:
        kinds = metadata.items(PREFIX + "token_type", int, len(tokens))
    listing = _Listing(metadata, tokens, kinds)
    try:
        tokenizer, (first, last) = _MODELS[model](listing)
    except ValueError as error:
        raise damaged(metadata.path, f"its tokenizer is malformed: {error}") from None
    for name, token in (("bos", first), ("eos", last)):
        if token is not None and tokenizer.id_to_token(token) is None:
            raise damaged(metadata.path, f"its {name} token is marked as unused")
    pair = None
    if first is not None and last is not None:
        # RoBERTa parts two texts with </s></s>, and BERT with one [SEP] and a token type.
        is_roberta = tokens[last] == "</s>"
        pair = "first $A last " + ("last $B last" if is_roberta else "$B:1 last:1")
    building.frame_texts(tokenizer, [first], [last], pair)
    _restore_stripping(tokenizer, listing, model)
    return tokenizer


def named_token(metadata: Metadata, key: str) -> int | None:
    token = metadata.get(PREFIX + key, int)
    # Converters write -1, as an unsigned number too, where there is none.
    count = len(metadata.values[PREFIX + "tokens"])
    return token if token is not None and 0 <= token < count else None


def _sentence_piece(listing: _Listing) -> Built:
    adds_space = listing.flag("add_space_prefix", True)
    tokenizer = building.sentence_piece(listing.tokens, listing.kinds, listing.scores, adds_space)
    return tokenizer, listing.frame(adds_bos=True)


def _byte_level(listing: _Listing) -> Built:
    metadata, name = listing.metadata, listing.pre
    if name in _CHARACTER_NAMES:
        return _characters(listing, name)
    if name not in PRE_TOKENIZERS:
        problem = (
            "names no pre-tokenizer"
            if name == "default"
            else f"has the unknown pre-tokenizer {name[:80]!r}"
        )
        raise ModelLoadError(
            f"{metadata.path} {problem}, so its text could be cut into the wrong tokens. "
            "Use the model's safetensors."
        )
    spec = PRE_TOKENIZERS[name]
    spec = replace(spec, normalizes_nfc=listing.flag("normalizer.nfc", spec.normalizes_nfc))
    if name == "roberta-bpe":
        spec = replace(spec, adds_space=listing.flag("add_space_prefix", False))
    is_ranked = name == "kimi-k2" and PREFIX + "merges" not in metadata.values
    merges = building.merges_by_rank(listing.tokens) if is_ranked else listing.merges
    tokenizer = building.byte_level(listing.tokens, listing.kinds, merges, spec)
    return tokenizer, listing.frame(spec.adds_bos)


def _characters(listing: _Listing, name: str = "gemma4") -> Built:
    merges = building.merge_pairs(listing.merges)
    tokenizer = building.byte_fallback(listing.tokens, listing.kinds, merges, adds_space=False)
    scheme = listing.metadata.get(PREFIX + "metaspace.prepend_scheme", str) or "never"
    if name == "mmbert":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, "always", split=True)
    elif scheme != "never":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme, split=False)
        tokenizer.decoder = decoders.Sequence([tokenizer.decoder, decoders.Strip(" ", 1, 0)])
    first, last = listing.frame(adds_bos=False)
    # Gemma needs its BOS, although the first files say otherwise.
    return tokenizer, (listing.token("bos") if name in _GEMMA_NAMES else first, last)


def _word_piece(listing: _Listing) -> Built:
    def original(text: str, kind: int) -> str:
        """The converter marks a word's start with ▁, in place of its continuations with ##."""
        if kind == TokenKind.CONTROL or (text.startswith("[") and text.endswith("]")):
            return text
        return text[1:] if text.startswith(SPACE) else f"##{text}"

    tokens = list(map(original, listing.tokens, listing.kinds))
    # Older files do not say whether they are cased, but their vocabulary shows it.
    lowers_case = listing.flag("normalizer.lowercase", "A" not in tokens)
    normalizer = normalizers.BertNormalizer(
        strip_accents=listing.flag("normalizer.strip_accents", lowers_case), lowercase=lowers_case
    )
    if (unknown := listing.token("unknown", default=100)) is None:
        raise ValueError("it has no unknown token")
    tokenizer = building.word_piece(tokens, listing.kinds, normalizer, tokens[unknown])
    # GGUF's key has this spelling.
    frame = listing.token("cls", "bos", default=101), listing.token("seperator", default=102)
    return tokenizer, frame


def _unigram(listing: _Listing) -> Built:
    if (unknown := listing.token("unknown", default=2)) is None:
        raise ValueError("it has no unknown token")
    tokenizer = building.unigram(listing.tokens, listing.kinds, listing.scores, unknown)
    steps: list[normalizers.Normalizer] = []
    if listing.flag("normalizer.nfc", False):
        steps.append(normalizers.NFC())
    if PREFIX + "precompiled_charsmap" in listing.metadata.values:
        steps.append(_character_map(listing.metadata.items(PREFIX + "precompiled_charsmap", int)))
    adds_space = listing.flag("add_space_prefix", False)
    if listing.flag("remove_extra_whitespaces", False):
        steps += [normalizers.Replace(Regex(" {2,}"), " "), normalizers.Strip()]
        adds_space = True
    scheme = "always" if adds_space else "never"
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme)
    tokenizer.decoder = decoders.Metaspace(SPACE, scheme)
    return tokenizer, listing.frame(adds_bos=False, adds_eos=True)


def _world(listing: _Listing) -> Built:
    return world_from_gguf(listing.tokens, listing.kinds), listing.frame(adds_bos=False)


def _character_map(numbers: list[int]) -> normalizers.Normalizer:
    """SentencePiece's normalization: a trie's size in bytes, the trie, and its replacements."""
    data = bytes(number & 0xFF for number in numbers)
    # The library's lookups index a trie in blocks of 256 words, and check no bounds.
    size = int.from_bytes(data[:4], "little")
    if not size or size % 1024 or size + 4 >= len(data):
        raise ValueError("precompiled_charsmap has the wrong size")
    try:
        return normalizers.Precompiled(data)
    except Exception as error:  # The library raises no narrower type.
        raise ValueError(f"precompiled_charsmap cannot be read: {error}") from None


def _restore_stripping(tokenizer: Tokenizer, listing: _Listing, model: str) -> None:
    """GGUF does not record which tokens swallow the spaces beside them."""
    name = (listing.metadata.get("general.name", str) or "").lower()
    is_phi3 = listing.architecture in ("phi3", "phimoe") or "phi-3" in name or "phi3" in name
    mask = "<mask>" if model == "t5" else _MASKS_AFTER_SPACE.get(listing.pre)
    changed = []
    for token in tokenizer.get_added_tokens_decoder().values():
        text = token.content
        strips_after = is_phi3 and model == "llama" and text not in _PHI3_KEEPING_SPACES
        if strips_after or text == mask:
            options = {"lstrip": text == mask, "rstrip": strips_after, "special": token.special}
            changed.append(AddedToken(text, normalized=False, **options))
    tokenizer.add_tokens(changed)


_MODELS: dict[str, Callable[[_Listing], Built]] = {
    "llama": _sentence_piece,
    "gpt2": _byte_level,
    "gemma4": _characters,
    "bert": _word_piece,
    "t5": _unigram,
    "rwkv": _world,
}
