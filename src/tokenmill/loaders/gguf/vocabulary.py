"""The tokenizer and the chat templates in a GGUF file."""

from tokenizers import Tokenizer

from tokenmill.loaders.checkpoint import Vocabulary
from tokenmill.loaders.gguf.header import Metadata, Value
from tokenmill.loaders.gguf.settings import VERSION_KEY
from tokenmill.loaders.gguf.tokenizer_models import PREFIX, build_tokenizer, named_token
from tokenmill.loaders.tokenizers import world_file
from tokenmill.loaders.tokenizers.folder import parse_tokenizer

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
    **{
        f"fim_{part}_token": f"fim_{part}_token_id"
        for part in ("pre", "suf", "mid", "pad", "rep", "sep")
    },
}
_OLDER_KEYS = {
    "fim_pre_token_id": "prefix_token_id",
    "fim_suf_token_id": "suffix_token_id",
    "fim_mid_token_id": "middle_token_id",
}
END_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
# Many files name only one of their end tokens, since llama.cpp finds the others by their text.
_USUAL_ENDS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>"),
    *("<|im_end|>", "<|end|>", "<end_of_turn>"),
    *("<|eot|>", "<|eom|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>"),
    *("<EOT>", "[EOT]", "[EOS]", "[e~[", "<end_of_utterance>", "<|ifm|im_end|>"),
    *("<eos>", "<turn|>", "<|tool_response>", "<\uff5cend▁of▁sentence\uff5c>"),
)
# Beside either pair, as in gpt-oss, <|end|> closes one message of a reply and not the reply.
_ENDS_OF_REPLIES = ({"<|return|>", "<|call|>"}, {"<|flush|>", "<|calls|>"})
# The BOS tokens of Gemma, Llama 3 and DeepSeek. Models with <s> are often trained without it.
_OPENING_EVERY_CHAT = ("<bos>", "<|begin_of_text|>", "<\uff5cbegin▁of▁sentence\uff5c>")


def read_vocabulary(metadata: Metadata) -> Vocabulary:
    tokens = metadata.items(PREFIX + "tokens", str)
    if (whole := metadata.get(WHOLE_KEY, str)) is not None:
        tokenizer = parse_tokenizer(whole, metadata.path)
    else:
        tokenizer = build_tokenizer(metadata)
    ids = {key: named_token(metadata, key) for key in (*ROLE_KEYS.values(), *END_KEYS)}
    ids |= {key: named_token(metadata, old) for key, old in _OLDER_KEYS.items() if ids[key] is None}
    named = {
        role: tokens[token] for role, key in ROLE_KEYS.items() if (token := ids[key]) is not None
    }
    if not (ends := set(_own_list(metadata, END_TOKENS_KEY, int))):
        added = tokenizer.get_added_tokens_decoder()
        ends = {token for token, entry in added.items() if entry.content in _USUAL_ENDS}
        ends |= {token for key in END_KEYS if (token := ids[key]) is not None}
        listed = _own_list(metadata, PREFIX + "eos_token_ids", int)  # Ollama writes it.
        ends |= {token for token in listed if 0 <= token < len(tokens)}
        by_text = {tokens[token]: token for token in ends if token < len(tokens)}
        if any(pair <= by_text.keys() for pair in _ENDS_OF_REPLIES):
            ends -= {by_text.get("<|end|>")}
    strings = tuple(filter(None, _own_list(metadata, END_STRINGS_KEY, str)))
    prefix = tuple(_own_list(metadata, CHAT_PREFIX_KEY, int))
    templates = {
        key.removeprefix(TEMPLATE_KEY)[1:] or "default": metadata.require(key, str)
        for key in metadata.values
        if key == TEMPLATE_KEY or key.startswith(f"{TEMPLATE_KEY}.")
    }
    if templates.get("default") == "rwkv-world":  # The name of a template within llama.cpp.
        templates["default"] = world_file.CHAT
    if VERSION_KEY not in metadata.values and _lacks_bos(tokenizer, named, templates):
        prefix = tuple(tokenizer.encode("").ids[:1])
    return Vocabulary(tokenizer, named, templates, frozenset(ends), strings, prefix)


def _lacks_bos(tokenizer: Tokenizer, named: dict[str, str], templates: dict[str, str]) -> bool:
    """llama.cpp puts BOS before every chat, so Unsloth takes it out of the templates it exports."""
    bos = named.get("bos_token", "")
    if bos not in _OPENING_EVERY_CHAT or tokenizer.encode("").tokens[:1] != [bos]:
        return False
    return bool(templates) and not any(
        "bos_token" in source or bos in source for source in templates.values()
    )


def _own_list(metadata: Metadata, key: str, kind: type[Value]) -> list[Value]:
    return metadata.items(key, kind) if key in metadata.values else []
