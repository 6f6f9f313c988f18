"""The chat templates of published models, from llama.cpp's source package."""

import json
from types import SimpleNamespace

from benchmarks import llama_cpp
from tests.support.replies import parse
from tests.support.tokenizers import byte_level
from tokenmill.api.openai.to_request import to_chat
from tokenmill.frontend.reply_forms import chat_form
from tokenmill.text.chat_template import ChatTemplate
from tokenmill.text.grammar.compiler import GrammarCompiler
from tokenmill.text.reply_parser import markup_of
from tokenmill.text.tokenizer import Tokenizer

# What the models' generation configs stop at. A template does not say.
END_TOKENS = [
    *("</s>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|eot|>", "<sep>"),
    *("<|assistant_end|>", "<seed:eos>", "<|END_OF_TURN_TOKEN|>", "<|ifm|im_end|>", "[e~["),
    *("<|end_of_msg|>", "<end_of_sentence>", "<SPECIAL_12>", "<｜end▁of▁sentence｜>", "<turn|>"),
    *("<|tool_response>", "<end_of_turn>", "<|role_end|>", "<|return|>", "<|call|>", "<|calls|>"),
    *("</assistant>", "<｜hy_eos:opensource｜>", "<|content_model_end_sampling|>"),
]


def sources():
    return {path.stem: path.read_text() for path in sorted(llama_cpp.templates().glob("*.jinja"))}


def tokenizer_with(controls):
    backend = byte_level()
    backend.add_special_tokens(sorted({*END_TOKENS, *controls}))
    return Tokenizer(backend)


class Bench:
    """A template with the grammar and the parser that a request to its model would get."""

    def __init__(self, source, tokenizer, compiler):
        self.tokenizer = tokenizer
        variables = {"bos_token": "", "eos_token": "</s>"}
        sources = {"default": source}
        self.chat_template = ChatTemplate(sources, variables, tokenizer, end_tokens=ends(tokenizer))
        self.grammars = compiler

    def form(self, thinking, tools, format=None, **options):
        chat = to_chat([{"role": "user", "content": "Hi"}], {"tools": tools, **options})
        return chat_form(self, SimpleNamespace(format=format, options={}), chat, thinking)

    def allows(self, form, text):
        constraint = form.grammar.start()
        for token in self.tokenizer.encode(text, add_special_tokens=False):
            if not _has(constraint.mask(), token):
                return False
            constraint.advance(token)
        return constraint.is_complete or _has(constraint.mask(), ends(self.tokenizer)[0])

    def read(self, form, text, at_every_cut=False):
        """Thoughts, content and calls, which must be the same wherever the text is cut."""
        hidden = (c for c in self.tokenizer.control_ids if c in text and c not in markup_of(form))
        for control in sorted(hidden, key=len, reverse=True):
            text = text.replace(control, "")
        whole = parse(form, [text])
        for size in (1, 5):
            assert parse(form, [text[at : at + size] for at in range(0, len(text), size)]) == whole
        for cut in range(1, len(text)) if at_every_cut else ():
            assert parse(form, [text[:cut], text[cut:]]) == whole, cut
        thoughts, content, calls = whole
        return thoughts.strip(), content.strip(), [(n, json.loads(text)) for n, text in calls]


def ends(tokenizer):
    return [tokenizer.control_ids[text] for text in END_TOKENS]


def compiler_for(tokenizer):
    return GrammarCompiler(tokenizer, ends(tokenizer), tokenizer.backend.get_vocab_size())


def _has(mask, token):
    return bool(mask[token // 32] >> token % 32 & 1)
