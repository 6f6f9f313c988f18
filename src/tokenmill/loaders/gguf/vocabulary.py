"""The tokenizer and the chat templates in a GGUF file."""

from tokenizers import Tokenizer

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.loaders.checkpoint import Vocabulary
from tokenmill.loaders.files import damaged
from tokenmill.loaders.gguf.header import Metadata, Value
from tokenmill.loaders.tokenizers import building
from tokenmill.loaders.tokenizers.building import TokenKind
from tokenmill.loaders.tokenizers.folder import parse_tokenizer
from tokenmill.loaders.tokenizers.splitting import SPLITTINGS, Splitting

PREFIX = "tokenizer.ggml."
WHOLE_KEY = "tokenizer.huggingface.json"
TEMPLATE_KEY = "tokenizer.chat_template"
END_TOKENS_KEY = "tokenmill.end_tokens"
END_STRINGS_KEY = "tokenmill.end_strings"
CHAT_PREFIX_KEY = "tokenmill.chat_prefix"
ROLE_KEYS = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "pad_token": "padding_token_id",
}
END_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
# Many files name only one of their end tokens, since llama.cpp finds the others by their text.
_USUAL_ENDS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>"),
    *("<|im_end|>", "<|end|>", "<end_of_turn>"),
)


def read_vocabulary(metadata: Metadata) -> Vocabulary:
    tokens = metadata.items(PREFIX + "tokens", str)
    if (whole := metadata.get(WHOLE_KEY, str)) is not None:
        tokenizer = parse_tokenizer(whole, metadata.path)
    else:
        tokenizer = build_tokenizer(metadata)
    ids = {key: _token(metadata, key) for key in (*ROLE_KEYS.values(), *END_KEYS)}
    named = {
        role: tokens[token] for role, key in ROLE_KEYS.items() if (token := ids[key]) is not None
    }
    if not (ends := set(_own_list(metadata, END_TOKENS_KEY, int))):
        added = tokenizer.get_added_tokens_decoder()
        ends = {token for token, entry in added.items() if entry.content in _USUAL_ENDS}
        ends |= {token for key in END_KEYS if (token := ids[key]) is not None}
    strings = tuple(filter(None, _own_list(metadata, END_STRINGS_KEY, str)))
    prefix = tuple(_own_list(metadata, CHAT_PREFIX_KEY, int))
    templates = {
        key.removeprefix(TEMPLATE_KEY)[1:] or "default": metadata.require(key, str)
        for key in metadata.values
        if key == TEMPLATE_KEY or key.startswith(f"{TEMPLATE_KEY}.")
    }
    return Vocabulary(tokenizer, named, templates, frozenset(ends), strings, prefix)


def _own_list(metadata: Metadata, key: str, kind: type[Value]) -> list[Value]:
    return metadata.items(key, kind) if key in metadata.values else []


def build_tokenizer(metadata: Metadata) -> Tokenizer:
    """From the keys that llama.cpp reads."""
    model = metadata.require(PREFIX + "model", str)
    tokens = metadata.items(PREFIX + "tokens", str)
    kinds = [int(TokenKind.NORMAL)] * len(tokens)
    if PREFIX + "token_type" in metadata.values:
        kinds = metadata.items(PREFIX + "token_type", int, len(tokens))
    adds_bos = True
    try:
        if model == "llama":
            scores = metadata.items(PREFIX + "scores", float, len(tokens))
            adds_space = metadata.get(PREFIX + "add_space_prefix", bool) is not False
            tokenizer = building.sentence_piece(tokens, kinds, scores, adds_space)
        elif model == "gpt2":
            splitting = _splitting(metadata)
            merges = metadata.items(PREFIX + "merges", str)
            tokenizer = building.byte_level(tokens, kinds, merges, splitting)
            adds_bos = splitting.adds_bos
        else:
            raise ModelLoadError(
                f"{metadata.path} has a tokenizer of the kind {model[:80]!r}, which is not "
                "supported. Use the model's safetensors."
            )
    except ValueError as error:
        raise damaged(metadata.path, f"its tokenizer is malformed: {error}") from None

    def framing(name: str, default: bool) -> int | None:
        stated = metadata.get(f"{PREFIX}add_{name}_token", bool)
        is_added = default if stated is None else stated
        token = _token(metadata, f"{name}_token_id") if is_added else None
        if token is not None and tokenizer.id_to_token(token) is None:
            raise damaged(metadata.path, f"its {name} token is marked as unused")
        return token

    building.frame_texts(tokenizer, [framing("bos", adds_bos)], [framing("eos", False)])
    return tokenizer


def _splitting(metadata: Metadata) -> Splitting:
    name = metadata.get(PREFIX + "pre", str) or "default"
    if name not in SPLITTINGS:
        problem = (
            "names no pre-tokenizer"
            if name == "default"
            else f"has the unknown pre-tokenizer {name[:80]!r}"
        )
        raise ModelLoadError(
            f"{metadata.path} {problem}, so its text could be cut into the wrong tokens. "
            "Use the model's safetensors."
        )
    return SPLITTINGS[name]


def _token(metadata: Metadata, key: str) -> int | None:
    token = metadata.get(PREFIX + key, int)
    # Converters write -1, as an unsigned number too, where there is none.
    count = len(metadata.values[PREFIX + "tokens"])
    return token if token is not None and 0 <= token < count else None
