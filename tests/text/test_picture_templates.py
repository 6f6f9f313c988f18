"""Pictures in the published chat templates of models that see."""

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from benchmarks import llama_cpp
from tests.support.images import data_url, noise
from tests.support.real_templates import END_TOKENS
from tests.support.tokenizers import byte_level
from tokenmill.api.openai.to_request import to_chat
from tokenmill.contracts.pictures import Tile
from tokenmill.contracts.prompt import EncoderInput
from tokenmill.frontend.pictures import Pictures
from tokenmill.ir.plan import ImageInput
from tokenmill.text.chat_template import ChatTemplate
from tokenmill.text.tokenizer import Tokenizer

QWEN = "Qwen3.5-4B"
PLACEHOLDERS = {
    QWEN: "<|image_pad|>",
    "google-gemma-4-31B-it": "<|image|>",
    "mistralai-Ministral-3-14B-Reasoning-2512": "[IMG]",
    "Mistral-Small-3.2-24B-Instruct-2506": "[IMG]",
}
NAMED_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
FUNCTION = {"name": "look", "description": "Looks.", "parameters": {"type": "object"}}
FUNCTION["parameters"]["properties"] = {}
TOOLS = [{"type": "function", "function": FUNCTION}]


def turn(role, *parts, **fields):
    """A number among the parts is a picture of that width."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image", "image_url": {"url": data_url(noise(0, part, 1))}}
        for part in parts
    ]
    is_text = len(parts) == 1 and isinstance(parts[0], str)
    return {"role": role, "content": parts[0] if is_text else content, **fields}


def tool_use(number, *result):
    call = {"id": f"call0000{number}", "type": "function"}
    call["function"] = {"name": "look", "arguments": {}}
    return [
        turn("assistant", "", tool_calls=[call], reasoning_content=f"Thought {number}."),
        turn("tool", *result, tool_call_id=call["id"]),
    ]


SYSTEM = turn("system", "Be brief.")
CHAT = [SYSTEM, turn("user", "A ", 1, " B\n", 2), turn("assistant", "C"), turn("user", "D", 3)]
SCREENSHOTS = [SYSTEM, turn("user", 1, "Go."), *tool_use(1, "Shot", 2), *tool_use(2, 3)]


def _row_for_each_column(image, is_coarse):
    return [Tile(EncoderInput("vision", [-1], range(image.width)), image.tobytes())]


class Seeing:
    """A template whose model makes a token of each column of a picture."""

    def __init__(self, name, is_special=True):
        self.source = (llama_cpp.templates() / f"{name}.jinja").read_text("utf-8")
        self.placeholder, backend = PLACEHOLDERS[name], byte_level()
        backend.add_special_tokens([*END_TOKENS, "<s>"])
        (backend.add_special_tokens if is_special else backend.add_tokens)([self.placeholder])
        self.tokenizer = Tokenizer(backend)
        images = ImageInput(backend.token_to_id(self.placeholder), 1, _row_for_each_column)
        self.template = ChatTemplate(
            {"default": self.source},
            NAMED_TOKENS,
            self.tokenizer,
            images=Pictures(images.cut, self.tokenizer, (), images),
            end_tokens=[backend.token_to_id(own) for own in END_TOKENS],
        )

    def prompt(self, messages, tools=(), window=2**14):
        def from_client(message):
            if isinstance(parts := message["content"], str):
                return message
            as_url = {"type": "image_url"}
            return message | {"content": [p | as_url if "image_url" in p else p for p in parts]}

        chat = to_chat(list(map(from_client, messages)), {"tools": tools})
        return self.template.prompt(chat.messages, {}, chat.tools, window).prompt

    def assert_as_transformers(self, messages, tools=None):
        (text,), _ = render_jinja_template(
            [messages], tools, None, self.source, add_generation_prompt=True, **NAMED_TOKENS
        )
        first, *others = text.split(self.placeholder)
        whole = first + "".join(self.placeholder * n + own for n, own in enumerate(others, 1))
        row = self.tokenizer.backend.token_to_id(self.placeholder)
        tokens = [row if own < 0 else own for own in self.prompt(messages, tools).tokens]
        assert len(others) == 3
        assert tokens == self.tokenizer.encode(whole, add_special_tokens=False)


@pytest.mark.parametrize("name", PLACEHOLDERS)
def test_a_chat_has_the_tokens_that_transformers_makes(name):
    Seeing(name).assert_as_transformers(CHAT)


def test_a_results_picture_stays_in_it_where_the_template_has_a_place():
    """In a user's turn it would make Qwen's template drop the thoughts of all calls before it."""
    Seeing(QWEN).assert_as_transformers(SCREENSHOTS, TOOLS)


@pytest.mark.parametrize("name", PLACEHOLDERS)
def test_the_pictures_of_results_keep_their_order(name):
    attachments = Seeing(name).prompt(SCREENSHOTS, TOOLS).attachments
    assert [own.stop - own.start for own in attachments] == [1, 2, 3]


@pytest.mark.parametrize("is_special", [True, False])
def test_no_turn_can_spell_a_picture(is_special):
    seeing = Seeing(QWEN, is_special)
    word = seeing.placeholder
    messages = [turn("user", word, 2), turn("assistant", word), turn("user", "A")]
    prompt = seeing.prompt([turn("system", word), *messages, *tool_use(1, word)], TOOLS)
    assert len(prompt.attachments) == 1
    text = [token for token in prompt.tokens if token >= 0]
    assert seeing.tokenizer.backend.token_to_id(word) not in text
    assert seeing.tokenizer.decode(text).count(word) == 4


def test_a_prompt_that_is_only_counted_holds_no_pixels():
    seeing = Seeing(QWEN)
    counted = seeing.prompt(CHAT, window=None)
    assert counted.tokens == seeing.prompt(CHAT).tokens
    assert not counted.attachments
