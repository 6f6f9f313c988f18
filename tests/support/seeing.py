"""Compares a model that sees with transformers, from a picture's bytes to the log probabilities."""

import numpy as np
import torch

from tests.support.checkpoints import quiet_engine
from tests.support.images import about, noise
from tests.support.tiny_models import IMAGE

CONVERSATIONS = {
    "wide": ("See", noise(0, 150, 41), "this"),
    "tall": (noise(1, 37, 120), "and this"),
    "two": ("One", noise(2, 64, 50), "two", noise(3, 45, 90), "end"),
}
_REPLY_TOKENS = 4


def ask(engine, parts, **options):
    """A greedy reply without the tokens of pictures, which transformers would take for rows."""
    unwanted = dict.fromkeys(range(IMAGE, IMAGE + 8), -100)
    settings = {"max_tokens": _REPLY_TOKENS, "temperature": 0, "ignore_eos": True, "logprobs": True}
    return engine.chat.completions.create(
        messages=about(*parts), **settings | {"logit_bias": unwanted} | options
    )


def scores(reply):
    return [(token.bytes, token.logprob) for token in reply.choices[0].logprobs.content]


def assert_agrees(
    family, folder, inputs_of, devices=("cpu",), tolerance=5e-3, model=None, **options
):
    """`inputs_of(text, pictures)` does the work of transformers' processor.

    It takes the chat template's text, and returns the model's keywords with `input_ids`. Any
    tensor with `token_type` in its name is padded for the reply. `model` stands in for `folder`.
    """
    oracle = family.load(folder)
    expected = {
        name: _greedy(oracle, _inputs(family, inputs_of, parts))
        for name, parts in CONVERSATIONS.items()
    }
    for device in devices:
        with quiet_engine(
            model or folder, device=device, prefill_chunk_size=19, **options
        ) as engine:
            for name, (prompt_length, logprobs) in expected.items():
                reply = ask(engine, CONVERSATIONS[name])
                assert reply.usage.prompt_tokens == prompt_length, (device, name)
                actual = [logprob for _, logprob in scores(reply)]
                np.testing.assert_allclose(actual, logprobs, atol=tolerance, err_msg=device + name)


def _inputs(family, inputs_of, parts):
    text = "".join(part if isinstance(part, str) else family.placeholder for part in parts)
    pictures = [part for part in parts if not isinstance(part, str)]
    return dict(inputs_of(f"<|im_start|>{text}<|im_end|>", pictures))


@torch.no_grad()
def _greedy(oracle, inputs):
    """The prompt's length, and the log probabilities of the reply's tokens."""
    prompt_length, logprobs = inputs["input_ids"].shape[1], []
    inputs.pop("attention_mask", None)
    for _ in range(_REPLY_TOKENS):
        own = oracle(**inputs, use_cache=False).logits[0, -1].log_softmax(-1)
        own[IMAGE : IMAGE + 8] = -torch.inf
        logprobs.append(float(own.max()))
        inputs["input_ids"] = torch.cat([inputs["input_ids"], own.argmax().view(1, 1)], dim=1)
        for name in [name for name in inputs if "token_type" in name]:
            inputs[name] = torch.nn.functional.pad(inputs[name], (0, 1))
    return prompt_length, logprobs
