import os
import signal
import sys
from functools import partial

import pexpect
import pytest

from tests.support.checkpoints import quiet_engine
from tokenmill.cli.chat_model import EngineModel
from tokenmill.cli.chat_session import ChatSession


def test_a_chat_in_a_terminal(smol_folder):
    arguments = ["-m", "tokenmill", "chat", str(smol_folder), "--temperature", "0"]
    environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    # A run in the background would pass on that it ignores Ctrl-C.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    chat = pexpect.spawn(
        sys.executable, arguments, env=environment, encoding="utf-8", timeout=60, preexec_fn=heed
    )

    def enter(keys, expected):
        chat.expect_exact("\x1b[?2004h")  # The prompt is taking keys.
        chat.send(keys + "\r")
        chat.expect(expected)

    enter("Answer this:\x1b\rWhat is the capital of Francex\x7f?", "Paris")
    enter("\x1b[A", "Paris")
    enter("/stats", r"prefill: [\d.]+ tok/s, decode: [\d.]+ tok/s\s+prompt: \d+ tokens, (\d+) from")
    assert int(chat.match[1]) > 40
    enter("Write a very long story about a dragon.", "Once|there|In ")
    chat.sendintr()
    chat.expect("Stopped")
    enter("/metrics", "kv_cache_capacity_tokens")
    enter("!quit", pexpect.EOF)
    chat.close()
    assert chat.exitstatus == 0


@pytest.fixture
def say(tiny, capsys):
    with quiet_engine(tiny, max_single_sequence_length=128) as engine:
        session = ChatSession(EngineModel(engine), "Be brief.", {"max_tokens": 4, "temperature": 0})

        def say(line):
            assert session.handle(line)
            return "".join(capsys.readouterr())

        yield say


@pytest.mark.parametrize("command", ["/reset", "!next"])
def test_a_new_conversation_starts_afresh(say, command):
    first = say("Hello")
    assert say("Hello") != first
    say(command)
    assert say("Hello") == first


def test_settings(say):
    assert "max_tokens=2; temperature=0; stop=['a', 'b']" in say("/set max_tokens=2; stop=a,b")
    assert "less than or equal to 1" in say("/set seed=1;top_p=7")
    assert "not a valid seed" in say("/set seed=x")
    assert "one of temperature" in say("/set heat=1")
    assert say("/set stop=;temperature=") == "[max_tokens=2]\n"


@pytest.mark.parametrize(
    "setting",
    ["reasoning_budget_message=Time is up.", "early_stopping=True", "early_stopping=never"],
)
def test_settings_that_are_not_numbers(say, setting):
    assert setting in say(f"/set {setting}")


def test_help_and_unknown_commands(say):
    assert "/stats" in say("/help")
    assert "not a command" in say("/hlep")
    assert "prefill: N/A" in say("/stats")


def test_old_turns_go_with_a_notice_and_an_overlong_one_loses_nothing(say):
    assert "forgetting" in "".join(say("Hello there") for _ in range(8))
    assert "maximum context length is 128" in say("word " * 200)
    say("Hello")
    assert int(say("/stats").split("tokens, ")[1].split()[0]) > 15
