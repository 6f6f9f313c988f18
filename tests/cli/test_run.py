import subprocess
import sys

import pytest

QUESTION = "What is the capital of France?"


def tokenmill(*arguments, stdin=b""):
    command = [sys.executable, "-m", "tokenmill", *map(str, arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, timeout=120)


@pytest.mark.parametrize(
    ("prompt", "stdin", "text"),
    [
        ([QUESTION], b"", QUESTION),
        ([], f"{QUESTION}\r\n".encode("utf-8-sig"), QUESTION),
        (["-"], QUESTION.encode(), QUESTION),
        (["Answer:"], QUESTION.encode(), f"Answer:\n\n{QUESTION}"),
    ],
)
def test_only_the_answer_goes_to_standard_output(smol, smol_folder, prompt, stdin, text):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]
    expected = smol.chat.completions.create(messages=messages, temperature=0, max_tokens=5)
    flags = ["--system", "Be brief.", "--temperature", 0, "--max-tokens", 5, "--threads", 1]
    result = tokenmill("run", smol_folder, *prompt, *flags, "--device", "cpu", stdin=stdin)
    assert result.stdout.decode() == expected.choices[0].message.content + "\n"
    assert b"1 thread " in result.stderr
    assert b"cut off at max_tokens" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        ([], b"", "The prompt is empty"),
        ([], b"caf\xe9", "not valid UTF-8"),
        ([], "Hi".encode("utf-16")[:-1], "not valid UTF-16"),
        ([], "Hi".encode("utf-16-le"), "NUL bytes, as UTF-16"),
        ([], b"word " * 2000, "maximum context length is 1024"),
        (["--overrides", "context_window_size=64"], b"word " * 99, "maximum context length is 64"),
        (["Hi", "--quantization", "q1"], b"", "quantization must be"),
    ],
)
def test_errors_take_one_line(tiny, arguments, stdin, message):
    result = tokenmill("run", tiny, *arguments, stdin=stdin)
    assert (result.returncode, result.stdout) == (1, b"")
    assert message in result.stderr.decode().splitlines()[-1]
    assert b"Traceback" not in result.stderr


def test_a_piped_chat_names_a_line_that_is_not_text(tiny):
    result = tokenmill("chat", tiny, stdin=b"/stats\ncaf\xe9\n")
    assert result.stderr.decode().endswith(
        "Line 2 of standard input is not valid UTF-8 at byte 3. Save it as UTF-8.\n"
    )


def test_a_late_pipe_is_waited_for(tiny):
    command = [sys.executable, "-m", "tokenmill", "run", tiny, "Summarize:"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert b"Waiting for standard input" in process.stderr.readline()
        _, errors = process.communicate(b"word " * 2000, timeout=120)
    assert b"maximum context length is 1024" in errors
