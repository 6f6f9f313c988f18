"""The browser runtime's prompts, tokens and reading of replies, in Node, against the engine's."""

import json
import random
import subprocess
from dataclasses import asdict
from functools import cache

import pytest

from tests.support.browser import bundled
from tests.support.real_templates import ends, sources, tokenizer_with
from tests.support.replies import parse
from tests.support.tokenizers import word_piece
from tokenmill.api.openai.to_request import to_chat
from tokenmill.contracts.reply_form import AnswerFormat, ReasoningFormat, ReplyForm
from tokenmill.text.chat_defaults import ChatDefaults
from tokenmill.text.chat_template import ChatTemplate
from tokenmill.text.thinking import thinking_after
from tokenmill.text.tokenizer import Tokenizer

TEMPLATES = [
    *("Bielik-11B-v3.0-Instruct", "LFM2.5-VL", "Qwen-Qwen3-0.6B", "google-gemma-2-2b-it"),
    *("google-gemma-4-31B-it", "mistralai-Mistral-Nemo-Instruct-2407"),
    "mistralai-Ministral-3-14B-Reasoning-2512",
]
ORDERS = [
    *("user", "system user assistant user", "system system user", "user user", "assistant user"),
    *("system user assistant system user", "system user assistant"),
]
FORMS = {
    "think": (ReasoningFormat(), AnswerFormat()),
    "gemma 4": (ReasoningFormat("<|channel>thought", "<channel|>"), AnswerFormat()),
    "granite": (ReasoningFormat(), AnswerFormat(("<response>",), ("</response>",))),
    "gpt-oss": (
        ReasoningFormat("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", True),
        AnswerFormat(("<|channel|>final<|message|>",)),
    ),
}
_ENCODE_CHATS = """chats.map(({ settings, request }) => {
  const own = new tokenizer.Tokenizer(json, [settings.templates.default]);
  return own.encode(new prompt.ChatTemplate(settings, own).render(request));
})"""
_READ_REPLIES = """cases.map(([prompt, pieces]) => {
  const text = new reply_text.ReplyText(form, prompt, []);
  const deltas = [...pieces.map((piece) => text.add(piece)), text.add("", true)];
  return ["reasoning_content", "content"].map((key) => deltas.map((one) => one[key]).join(""));
})"""


@cache
def runtime():
    names = ("prompt", "tokenizer", "reply-text")
    return "".join(bundled(f"runtime/src/{name}.ts", name.replace("-", "_")) for name in names)


def evaluate(expression, **values):
    lines = [runtime(), f"const {{{', '.join(values)}}} = {json.dumps(values)};"]
    script = "\n".join([*lines, f"console.log(JSON.stringify({expression}));"])
    run = subprocess.run(["node"], input=script.encode(), stdout=subprocess.PIPE, check=True)
    return json.loads(run.stdout)


def message(role, number):
    thoughts = {"reasoning_content": "Hm."} if role == "assistant" else {}
    return {"role": role, "content": f"Text {number} <start_of_turn></s>", **thoughts}


def test_real_templates_give_the_engines_tokens():
    backend = tokenizer_with([]).backend
    backend.add_tokens(["<start_of_turn>"])  # Only Gemma 2's template makes a marker of it.
    tokenizer = Tokenizer(backend)
    variables = {"bos_token": "", "eos_token": "</s>"}
    requests = [(order, None, {}) for order in ORDERS]
    requests += [("user", "none", {}), ("user", "high", {"enable_thinking": False})]
    chats, expected, all_sources = [], [], sources()
    for name in TEMPLATES:
        templates = {"default": all_sources[name]}
        template = ChatTemplate(templates, variables, tokenizer, end_tokens=ends(tokenizer))
        for order, effort, own in requests:
            messages = [message(role, number) for number, role in enumerate(order.split())]
            given = ChatDefaults(reasoning_effort=effort).variables(own)
            expected.append(template.encode(to_chat(messages, {}).messages, given))
            settings = {"templates": templates, "variables": variables, "messages": []}
            request = {"messages": messages, "chat_template_kwargs": own}
            chats.append({"settings": settings | {"reasoning_effort": effort}, "request": request})
    found = evaluate(_ENCODE_CHATS, chats=chats, json=json.loads(tokenizer.backend.to_str()))
    for chat, tokens, wanted in zip(chats, found, expected, strict=True):
        assert tokens == wanted, (chat["request"], tokenizer.decode(tokens, False))


def test_a_last_capital_sigma_is_lowered_as_any_other():
    described = json.loads(word_piece().to_str())
    vocabulary = described["model"]["vocab"]
    sigma = vocabulary["σσ"] = len(vocabulary)
    assert evaluate("new tokenizer.Tokenizer(json, []).encode('ΣΣ')", json=described) == [sigma]


@pytest.mark.parametrize("name", FORMS)
def test_a_reply_is_read_as_the_engine_reads_it_wherever_it_is_cut(name):
    reasoning, answer = FORMS[name]
    words = [reasoning.open, reasoning.close, *answer.opens, *answer.closes, "a", "<b", "\n", " "]
    generator, cases, expected = random.Random(0), [], []
    for _ in range(300):
        prompt = generator.choice(["", reasoning.open + "\n", reasoning.close])
        reply = "".join(generator.choices(words, k=generator.randrange(7)))
        size = generator.randrange(1, 12)
        cases.append([prompt, [reply[at : at + size] for at in range(0, len(reply), size)]])
        form = ReplyForm(thinking_after(prompt, reasoning), reasoning=reasoning, answer=answer)
        expected.append(list(parse(form, [reply])[:2]))
    described = {"reasoning": asdict(reasoning), "answer": asdict(answer)}
    found = evaluate(_READ_REPLIES, form=described, cases=cases)
    assert list(zip(cases, found, strict=True)) == list(zip(cases, expected, strict=True))
