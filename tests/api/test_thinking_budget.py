"""A random model, kept from closing its thoughts, is made to close them."""

import json

import pytest

from tests.invariance.test_speculation import Oracle, record_texts
from tests.support.checkpoints import HELLO, quiet_engine
from tests.support.puppet import Puppet, join_stream, parts_of, tool_folder
from tests.support.tool_templates import CLOCK
from tokenmill import BadRequestError

DIGIT = {"type": "json_schema", "json_schema": {"schema": {"enum": [1, 2]}}}
ANSWERS = [{}, {"response_format": DIGIT}, {"tools": [CLOCK], "tool_choice": CLOCK}]


@pytest.fixture(scope="module", params=[pytest.param("text", marks=pytest.mark.slow), "control"])
def folder(request, tiny, tmp_path_factory):
    return tool_folder(tiny, tmp_path_factory.mktemp("budget") / "m", markers=request.param)


@pytest.fixture(scope="module")
def thinker(folder):
    with quiet_engine(folder, speculative_mode="disable") as engine:
        yield engine


def ask(engine, budget, **options):
    """Each token of the thoughts is one letter."""
    bias = {engine.tokenizer.encode(letter)[0]: 100 for letter in "abc"}
    bias[engine.tokenizer.encode("}")[0]] = 50
    options = {"max_tokens": 90, "chat_template_kwargs": {"opens": True}} | options
    return engine.chat.completions.create(
        messages=HELLO, thinking_token_budget=budget, logit_bias=bias, seed=3, **options
    )


@pytest.mark.parametrize("answer", ANSWERS)
@pytest.mark.parametrize("budget", [0, 1, 7])
def test_thoughts_end_at_the_budget_and_the_answer_follows(thinker, budget, answer):
    parts = reasoning, content, calls, _ = parts_of(ask(thinker, budget, **answer).choices[0])
    assert len(reasoning) == budget
    if "tools" in answer:
        assert [(name, json.loads(arguments)) for name, arguments in calls] == [("clock", {})]
    else:
        assert json.loads(content) in (1, 2) if answer else set(content) == set("abc")
    assert join_stream(ask(thinker, budget, stream=True, **answer)) == parts
    scored = ask(thinker, budget, logprobs=True, **answer).choices[0]
    assert parts_of(scored) == parts
    tokens = b"".join(bytes(entry.bytes) for entry in scored.logprobs.content)
    assert tokens.startswith(f"{reasoning}</think>".encode())


@pytest.mark.parametrize("answer", ANSWERS)
@pytest.mark.parametrize("budget", [0, 3])
def test_a_message_ends_the_spent_thoughts(thinker, budget, answer):
    message = "北 Time is up."  # Its first character has several tokens.
    reply = ask(thinker, budget, reasoning_budget_message=message, **answer)
    reasoning, content, calls, _ = parts_of(reply.choices[0])
    assert reasoning[budget:] == message
    assert content or calls


def test_no_budget_and_a_limit_within_the_delimiter(thinker):
    assert len(parts_of(ask(thinker, -1, max_tokens=20).choices[0])[0]) == 20
    for limit in (5, 6, 7):
        reply = ask(thinker, 5, max_tokens=limit)
        assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (limit, "length")


def test_drafts_change_nothing(folder, thinker):
    texts = record_texts(thinker)
    for answer in ANSWERS:
        expected = parts_of(ask(thinker, 9, **answer).choices[0])
        with quiet_engine(folder, spec_draft_length=5) as engine:
            Oracle(engine, texts, honesty=1)
            assert parts_of(ask(engine, 9, **answer).choices[0]) == expected
            assert engine.metrics()["accepted_draft_tokens_sum"] > 4


def test_where_a_scripted_model_is_interrupted(folder):
    with quiet_engine(folder, speculative_mode="disable") as engine:
        puppet = Puppet(engine)

        def says(text, budget, **options):
            puppet.will_write(text)
            create = engine.chat.completions.create
            reply = create(messages=HELLO, thinking_token_budget=budget, **options)
            return parts_of(reply.choices[0])[:2]

        # The puppet fails unless the delimiter comes just where its text has it.
        assert says("<think>Ω</think>Yes", 1) == ("Ω", "Yes")
        assert says("<think></think>Yes", 0) == ("", "Yes")
        assert says("<think>Hm.</think>A long answer.", 12) == ("Hm.", "A long answer.")
        late = {"reasoning_budget_message": "Now!"}
        assert says("<think>ΩNow!</think>Yes", 1, **late) == ("ΩNow!", "Yes")
        assert says("<think>Hm.</think>Yes", 12, **late) == ("Hm.", "Yes")
        assert says("No thoughts at all.", 0) == ("", "No thoughts at all.")


def test_bad_budgets_are_refused(thinker):
    with pytest.raises(BadRequestError, match="thinking_token_budget"):
        ask(thinker, -2)
    with pytest.raises(BadRequestError, match="reasoning_budget_message must be plain text"):
        ask(thinker, 2, reasoning_budget_message="Done.</think>")
    with pytest.raises(BadRequestError, match="thinking_token_budget applies only to chats"):
        thinker.completions.create(prompt="a", thinking_token_budget=5)
