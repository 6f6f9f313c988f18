import math
from collections import Counter

import openai.types
import openai.types.chat
import pytest
from tokenizers import processors

from tests.support.checkpoints import HELLO, VOCABULARY, WINDOW, edit_json, quiet_engine
from tests.support.tokenizers import byte_level
from tokenmill import BadRequestError, ContextLengthError, ModelLoadError

END = 2


def complete(engine, **options):
    defaults = {"prompt": "Hello", "max_tokens": 12, "temperature": 0}
    return engine.completions.create(**defaults | options)


def text(engine, **options):
    return complete(engine, **options).choices[0].text


def token_of(engine, letter):
    return engine.tokenizer.encode(letter)[0]


def test_only_allowed_tokens_are_sampled(engine):
    letters = [token_of(engine, letter) for letter in "xyz"]
    reply = text(engine, allowed_token_ids=letters, temperature=5, seed=0, max_tokens=60)
    assert (set(reply), len(reply)) == (set("xyz"), 60)
    assert text(engine, allowed_token_ids=[]) == text(engine)
    with pytest.raises(BadRequestError, match="allowed_token_ids: the token id -1 is outside"):
        complete(engine, allowed_token_ids=[-1])
    with pytest.raises(BadRequestError, match="allowed_token_ids cannot be used with tools or a"):
        complete(engine, allowed_token_ids=letters, response_format={"type": "json_object"})


def test_typical_p_narrows_the_draws(engine):
    def first_tokens(typical_p):
        options = {"temperature": 1, "seed": 0, "n": 16, "max_tokens": 1, "logprobs": 0}
        choices = complete(engine, typical_p=typical_p, **options).choices
        return {choice.logprobs.token_logprobs[0] for choice in choices}

    assert len(first_tokens(1e-6)) == 1 < len(first_tokens(1))


def test_results_have_openais_shapes(engine):
    options = {"messages": HELLO, "max_tokens": 4, "n": 2, "logprobs": True, "top_logprobs": 3}
    reply = engine.chat.completions.create(**options, model="alias")
    parsed = openai.types.chat.ChatCompletion.model_validate(reply.model_dump())
    assert (parsed.model, [choice.index for choice in parsed.choices]) == ("alias", [0, 1])
    assert parsed.id.startswith("chatcmpl-")
    assert openai.types.Completion.model_validate(complete(engine, logprobs=2).model_dump()).choices

    stream = engine.chat.completions.create(
        **options, stream=True, stream_options={"include_usage": True}, ignore_eos=True
    )
    chunks = [openai.types.chat.ChatCompletionChunk.model_validate(c.model_dump()) for c in stream]
    assert len({chunk.id for chunk in chunks}) == 1
    assert all(isinstance(c.delta.content, str) for chunk in chunks for c in chunk.choices)
    assert (chunks[-1].choices, chunks[-1].usage.completion_tokens) == ([], 8)


def test_a_reply_goes_back_into_the_history_and_is_cached(engine):
    bias = {token_of(engine, "x"): 100}
    first = engine.chat.completions.create(messages=HELLO, max_tokens=5, logit_bias=bias)
    history = [*HELLO, first.choices[0].message, *HELLO]
    second = engine.chat.completions.create(messages=history, max_completion_tokens=1)
    assert first.usage.prompt_tokens_details.cached_tokens == 0
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1
    salted = engine.chat.completions.create(messages=history, max_tokens=1, cache_salt="b")
    assert salted.usage.prompt_tokens_details.cached_tokens == 0


def test_more_choices_than_the_batch_holds_share_one_prefill(tiny):
    with quiet_engine(tiny, max_num_sequence=2, prefix_cache_mode="disable") as engine:
        reply = complete(engine, prompt=list(range(100)), n=7, temperature=1, seed=1)
        assert engine.metrics()["prefill_tokens_sum"] == 100 + 6
    assert len({choice.text for choice in reply.choices}) == 7
    assert reply.usage.prompt_tokens == 100


def test_several_prompts_in_one_call_and_in_a_batch(engine):
    prompts = ["Hello", "the dog", "你好"]
    expected = [text(engine, prompt=prompt) for prompt in prompts]
    assert [c.text for c in complete(engine, prompt=prompts, n=2).choices[::2]] == expected
    replies = engine.completions.batch(prompts, max_tokens=12, temperature=0)
    assert [reply.choices[0].text for reply in replies] == expected
    chats = engine.chat.completions.batch([HELLO] * 9, max_tokens=3, seed=4)
    assert len({reply.choices[0].message.content for reply in chats}) == 1


def test_seeds(engine):
    assert text(engine, temperature=1, seed=-5) == text(engine, temperature=1, seed=-5)
    assert text(engine, temperature=1, seed=1) != text(engine, temperature=1, seed=2)
    assert text(engine, temperature=1) != text(engine, temperature=1)


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}])
def test_the_narrowest_filters_are_greedy(engine, narrow):
    assert text(engine, temperature=5, **narrow) == text(engine)


def test_frequency_and_presence_penalties(engine):
    letters = {token_of(engine, letter): 100 for letter in "xyz"}
    options = {"logit_bias": letters, "max_tokens": 60, "logprobs": 0, "ignore_eos": True}
    penalties = {"frequency_penalty": 0.3, "presence_penalty": 1.5}
    chosen = text(engine, **options, **penalties)
    assert chosen != text(engine, **options)
    prompt = engine.tokenizer.encode("Hello")
    for length, letter in enumerate(chosen):
        counts = Counter(chosen[:length])
        context = prompt + [token_of(engine, earlier) for earlier in chosen[:length]]
        continued = [[*context, token_of(engine, candidate)] for candidate in "xyz"]
        scored = complete(engine, prompt=continued, prompt_logprobs=0, max_tokens=0).choices
        scores = {
            c: choice.prompt_logprobs[-1].logprob - 0.3 * counts[c] - 1.5 * (c in counts)
            for c, choice in zip("xyz", scored, strict=True)
        }
        assert letter == max(scores, key=scores.get)


def test_end_tokens_min_tokens_and_ignore_eos(engine):
    def outcome(**options):
        reply = complete(engine, logit_bias={str(END): 100}, **options)
        return reply.usage.completion_tokens, reply.choices[0].finish_reason

    assert outcome() == (1, "stop")
    assert outcome(min_tokens=5) == (6, "stop")
    assert outcome(ignore_eos=True) == (12, "length")
    assert outcome(extra_body={"debug_config": {"ignore_eos": True}}) == (12, "length")


def test_stop_strings(engine):
    options = {"logit_bias": {token_of(engine, "x"): 100}, "max_tokens": 9}
    stopped = complete(engine, **options, stop="xxx")
    assert (stopped.choices[0].text, stopped.choices[0].finish_reason) == ("", "stop")
    assert stopped.usage.completion_tokens == 3
    assert text(engine, **options, stop=["xxy"]) == "x" * 9
    assert text(engine, **options, stop="xx", min_tokens=4) == "xxxx"


def test_echo_and_suffix(engine):
    assert text(engine, echo=True, suffix="") == "Hello" + text(engine)
    with pytest.raises(BadRequestError, match="suffix needs a model that was trained"):
        text(engine, suffix="!")


def test_an_end_token_has_a_logprob_like_every_counted_token(engine):
    ending = {"logit_bias": {END: 100}, "max_tokens": 1}
    reply = complete(engine, **ending, echo=True, logprobs=1)
    logprobs = reply.choices[0].logprobs
    assert len(logprobs.tokens) == reply.usage.total_tokens
    assert (reply.choices[0].text, logprobs.tokens[-1]) == ("Hello", "<|im_end|>")
    scored = complete(engine, prompt="Hello<|im_end|>", echo=True, logprobs=1, max_tokens=0)
    assert logprobs.token_logprobs == scored.choices[0].logprobs.token_logprobs
    chat = engine.chat.completions.create(messages=HELLO, **ending, logprobs=True)
    assert len(chat.choices[0].logprobs.content) == chat.usage.completion_tokens == 1


def test_defaults_come_from_the_generation_config(engine, tiny_copy):
    defaults = {"temperature": 0.4, "top_k": 5, "top_p": 0.9, "repetition_penalty": 1.5}
    edit_json(tiny_copy / "generation_config.json", **defaults)
    with quiet_engine(tiny_copy) as tuned:
        assert text(tuned, temperature=None, seed=3) == text(engine, **defaults, seed=3)
        assert text(tuned, repetition_penalty=1) == text(engine)
    edit_json(tiny_copy / "generation_config.json", do_sample=False, repetition_penalty=None)
    with quiet_engine(tiny_copy) as greedy:
        assert text(greedy, temperature=None) == text(engine)
    edit_json(tiny_copy / "generation_config.json", do_sample="false")
    with pytest.raises(ModelLoadError, match="do_sample must be true or false"):
        quiet_engine(tiny_copy)


def test_stop_token_ids_are_further_end_tokens(engine):
    options = {"logit_bias": {70: 100}, "ignore_eos": True, "max_tokens": 5}
    assert complete(engine, **options, stop_token_ids=[71]).usage.completion_tokens == 5
    reply = complete(engine, **options, stop_token_ids=[70])
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("", "stop")
    with pytest.raises(BadRequestError, match="stop_token_ids: the token id 9999"):
        complete(engine, stop_token_ids=[9999])


def test_the_context_window(engine):
    with pytest.raises(ContextLengthError, match=f"{WINDOW} tokens.* 2000 tokens"):
        complete(engine, prompt=[5] * 2000, stream=True)
    reply = complete(engine, prompt=[5] * (WINDOW - 3), max_tokens=10**12, ignore_eos=True)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (WINDOW, "length")
    assert complete(engine, prompt=[5] * WINDOW, max_tokens=0).usage.completion_tokens == 0


def test_legal_values_at_their_limits(engine):
    extremes = {"temperature": 1e6, "top_k": 10**20, "seed": 2**80, "n": 128, "logprobs": 20}
    penalties = {"frequency_penalty": -2, "presence_penalty": 2, "repetition_penalty": 1e-3}
    reply = complete(engine, **extremes, **penalties, max_tokens=2, min_tokens=2)
    assert reply.usage.completion_tokens == 256
    assert text(engine, temperature=1e-30) == text(engine)


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"temperature": -1}, "temperature"),
        ({"temperature": math.nan}, "temperature"),
        ({"temperature": "0.5"}, "temperature"),
        ({"frequency_penalty": math.inf}, "frequency_penalty"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"top_p": 90}, "top_p"),
        ({"max_tokens": -5}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"min_tokens": 13}, "min_tokens"),
        ({"n": 0}, "n"),
        ({"n": 10**5}, "n"),
        ({"logprobs": 21}, "logprobs"),
        ({"stop": [""]}, "stop[0]"),
        ({"stop": ["a"] * 65}, "stop"),
        ({"logit_bias": {VOCABULARY: 1}}, "logit_bias"),
        ({"logit_bias": {5: 101}}, "logit_bias[5]"),
        ({"prompt": [1, VOCABULARY]}, "prompt"),
        ({"prompt": [1, -7]}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": ["a"] * 1025}, "prompt"),
        ({"best_of": 2}, "best_of"),
        ({"stream_options": {"include_usage": True}}, "stream_options"),
        ({"temprature": 1}, "temprature"),
        ({"extra_body": {"debug_config": {"special_request": "x"}}}, "debug_config"),
    ],
)
def test_bad_options_are_refused_by_name(engine, options, param):
    with pytest.raises(BadRequestError) as caught:
        complete(engine, **options)
    assert caught.value.param == param
    assert engine.metrics()["prefill_tokens_sum"] == 0


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "usr", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": 4}]}, "messages[0].content"),
        (
            {"messages": [{"role": "user", "content": [{"type": "a"}]}]},
            "messages[0].content[0].type",
        ),
        ({"messages": [{"role": "user", "text": "a"}]}, "messages[0]"),
        ({"stream": True, "stream_options": {"usage": True}}, "stream_options.usage"),
        ({"top_logprobs": 2}, "top_logprobs"),
    ],
)
def test_bad_chats_are_refused_by_name(engine, options, param):
    with pytest.raises(BadRequestError) as caught:
        engine.chat.completions.create(**{"messages": HELLO} | options)
    assert caught.value.param == param


def test_a_stop_that_spells_a_control_token_stops_at_it(engine):
    reply = complete(engine, logit_bias={1: 100}, stop="<|im_start|>")
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (1, "stop")


@pytest.mark.parametrize("as_ids", [False, True])
def test_echo_shows_control_tokens_at_their_offsets(engine, as_ids):
    prompt = "a<|im_end|>Hello"
    given = engine.tokenizer.encode(prompt) if as_ids else prompt
    choice = complete(engine, prompt=given, echo=True, logprobs=0, max_tokens=0).choices[0]
    assert choice.text == prompt
    assert choice.logprobs.text_offset[:3] == [0, 1, 11]


def test_length_and_stops_from_the_generation_config(tiny_copy, caplog):
    edit_json(tiny_copy / "generation_config.json", max_new_tokens=3, stop_strings="y", num_beams=4)
    with quiet_engine(tiny_copy) as engine:
        only_x, only_y = ({token_of(engine, letter): 100} for letter in "xy")
        assert text(engine, max_tokens=None, logit_bias=only_x) == "xxx"
        assert text(engine, logit_bias=only_y) == ""
        assert text(engine, logit_bias=only_y, stop=[]) == "y" * 12
    assert "num_beams, which applies only if a request sets it" in caplog.text


def test_a_huge_prompt_is_refused_from_its_start(engine):
    huge = "the dog " * 1_900_000
    with pytest.raises(ContextLengthError, match="more than") as caught:
        complete(engine, prompt=huge)
    assert WINDOW < caught.value.prompt_tokens < 200_000
    with pytest.raises(ContextLengthError, match="more than"):
        engine.chat.completions.create(messages=[{"role": "user", "content": huge}])


def test_an_id_is_free_as_soon_as_its_stream_is_closed(engine):
    for _ in range(20):
        stream = complete(engine, stream=True, request_id="a", max_tokens=500, ignore_eos=True)
        stream.close()
        assert list(stream) == []
        assert complete(engine, request_id="a").choices[0].finish_reason != "abort"


@pytest.mark.parametrize("options", [{"stream": True}, {"request_id": "a"}])
def test_a_batch_takes_no_stream_and_no_id(engine, options):
    for given in (options, {"extra_body": options}):
        with pytest.raises(BadRequestError, match=f"does not take {next(iter(options))}"):
            engine.completions.batch(["a"], **given)


def test_a_default_min_tokens_holds_for_the_format_text(engine):
    engine._slot.get().sampling._defaults["min_tokens"] = 3
    reply = complete(engine, logit_bias={END: 100}, response_format={"type": "text"})
    assert reply.usage.completion_tokens == 4


def test_any_files_end_token_stops_a_reply(tiny_copy):
    edit_json(tiny_copy / "config.json", eos_token_id=7)
    edit_json(tiny_copy / "generation_config.json", eos_token_id=[8, 9])
    with quiet_engine(tiny_copy) as engine:
        replies = [complete(engine, logit_bias={token: 100}) for token in (END, 7, 8, 9, 10)]
    assert [reply.usage.completion_tokens for reply in replies] == [1, 1, 1, 1, 12]


def test_a_raw_prompt_gets_bos_once_and_its_ids_get_none(tiny_copy):
    tokenizer = byte_level()
    bos = ("<|im_start|>", 1)
    tokenizer.post_processor = processors.TemplateProcessing(f"{bos[0]} $A", special_tokens=[bos])
    tokenizer.save(str(tiny_copy / "tokenizer.json"))
    expected = tokenizer.encode("Hello").ids
    with quiet_engine(tiny_copy) as engine:
        assert engine.tokenizer.encode("Hello") == expected
        for prompt in ("Hello", expected):
            assert complete(engine, prompt=prompt).usage.prompt_tokens == len(expected)
        assert engine.conv_template.encode(HELLO)[:2].count(1) == 1
