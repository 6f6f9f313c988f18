import codecs
import contextlib
import errno
import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest
from safetensors.numpy import load_file, save_file

from tests.support.batches import as_jsonl, choices_of, openai_line, parse_lines
from tests.support.checkpoints import HELLO
from tests.support.commands import tokenmill
from tests.support.faults import wait_until
from tests.support.servers import SLOWED
from tokenmill import ConfigError
from tokenmill.batch import results
from tokenmill.batch.results import ResultsFile

SMALL = ("--overrides", "max_num_sequence=4;max_total_sequence_length=2048;verbose=false")
SAMPLED = ("--endpoint", "completions", "--max-tokens", 3, "--options", '{"logprobs": 1}')
PROMPTS = [{"prompt": f"the dog {number % 5}"} for number in range(12)]
OPENAI_FAILURE = (
    f'{{"id":"batch_req_{"7f" * 16}","custom_id":"1","response":{{"status_code":400,"body":{{}}}}}}'
)


class Job:
    def __init__(self, folder, model):
        self.input, self.output, self.model = folder / "in.jsonl", folder / "out.jsonl", model
        self.write(PROMPTS)

    def write(self, rows):
        self.input.write_text(as_jsonl(rows))

    def arguments(self, *flags):
        model = () if self.model is None else ("-m", self.model)
        return ["batch", self.input, "-o", self.output, *model, *SMALL, *flags]

    def run(self, *flags):
        tokenmill(*self.arguments(*flags))
        return parse_lines(self.output.read_text())

    def keep_lines(self, count, tail=b""):
        kept = self.output.read_bytes().splitlines(keepends=True)[:count]
        self.output.write_bytes(b"".join(kept) + tail)


@pytest.fixture
def job(tmp_path, tiny):
    return Job(tmp_path, tiny)


def test_openais_lines_give_the_engines_replies_and_a_bad_row_fails_alone(job, engine, capsys):
    options = {"max_tokens": 4, "seed": 1, "logprobs": True}
    named = {"model": str(job.model)}
    job.model = None
    job.write(
        [
            openai_line("chat", "/v1/chat/completions", messages=HELLO, **options, **named),
            "{broken",
            openai_line("long", prompt=[5] * 5000, **named),
            "",
            openai_line("text", prompt="a", n_predict=2, temperature=0, colour="red"),
            openai_line("other", "/v1/images/generations", prompt="a"),
        ]
    )
    chat, broken, long, text, other = job.run()
    expected = engine.chat.completions.create(messages=HELLO, **options)
    assert chat["response"]["body"]["choices"] == expected.model_dump(mode="json")["choices"]
    assert text["response"]["body"]["usage"]["completion_tokens"] == 2
    assert [one["error"]["line"] for one in (broken, long, other)] == [2, 3, 6]
    assert long["error"]["code"] == "context_length_exceeded"
    notices = capsys.readouterr().err
    assert "[Line 2: It is not valid JSON" in notices
    assert 'no effect: "colour"' in notices
    assert "2 of 5 rows have results, and 3 failed" in notices


def test_a_model_for_embeddings_embeds_plain_prompts(tmp_path, family_folder):
    job = Job(tmp_path, family_folder("bert"))
    job.write([{"text": "a cat"}, {"text": "a dog", "dimensions": 4}])
    tokenmill("batch", job.input, "-o", job.output, "-m", job.model)
    _, cut = (one["response"]["body"]["data"] for one in parse_lines(job.output.read_text()))
    assert len(cut[0]["embedding"]) == 4


def test_a_run_goes_on_after_half_a_line_with_the_same_samples(job):
    whole = job.run(*SAMPLED)
    assert [one["custom_id"] for one in whole] == [str(number) for number in range(1, 13)]
    assert choices_of(whole)[0][1] != choices_of(whole)[5][1], "Equal prompts have other seeds."
    job.keep_lines(5, b'{"id":"batch_req_12')
    resumed = job.run(*SAMPLED)
    assert resumed[:5] == whole[:5]
    assert resumed[5]["response"]["body"]["id"] != whole[5]["response"]["body"]["id"]
    assert choices_of(resumed) == choices_of(whole)


@pytest.mark.parametrize("share", [0.5, 1.5], ids=["while rows run", "while they are sorted"])
def test_a_full_disk_names_the_output_and_loses_no_result(job, monkeypatch, share):
    whole = job.run(*SAMPLED)
    room = int(share * job.output.stat().st_size)
    job.output.unlink()

    class OnSmallDisk(io.FileIO):
        def write(self, data):
            nonlocal room
            if not room:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            written = super().write(data[:room])
            room -= written
            return written

    with monkeypatch.context() as patch:
        patch.setattr(
            results, "_open_locked", lambda path: io.BufferedRandom(OnSmallDisk(path, "a+"))
        )
        with pytest.raises(ConfigError, match=re.escape(f"{job.output} cannot be written: No sp")):
            job.run(*SAMPLED)
    saved = job.output.read_text().split("\n")[:-1]
    assert len(saved) >= 5
    assert choices_of(job.run(*SAMPLED)) == choices_of(whole)
    assert set(saved) <= set(job.output.read_text().split("\n"))


def test_corrected_and_added_rows_run_and_a_changed_row_is_refused(job):
    job.write([*PROMPTS[:3], {"prompt": "a", "top_p": 7}])
    first = job.run(*SAMPLED)
    assert first[3]["error"]["param"] == "top_p"
    job.write(PROMPTS)
    second = job.run(*SAMPLED)
    assert second[:3] == first[:3]
    assert [one["error"] for one in second] == [None] * 12
    job.write([PROMPTS[0], {"prompt": "other"}, *PROMPTS[2:]])
    with pytest.raises(ConfigError, match='line 2 the result of the row "2", which has since'):
        job.run(*SAMPLED)
    assert parse_lines(job.output.read_text()) == second
    assert choices_of(job.run(*SAMPLED, "--force"))[2:] == choices_of(second)[2:]


def test_other_options_or_another_model_are_refused_by_name(job, tmp_path):
    job.run(*SAMPLED)
    job.keep_lines(5)
    saved = job.output.read_bytes()

    def assert_refused(cause, *flags):
        with pytest.raises(ConfigError, match=f"What differs: {cause}"):
            job.run(*SAMPLED, *flags)
        assert job.output.read_bytes() == saved

    assert_refused(r"--options temperature \(not set then, 0.0 now\)", "--temperature", 0)
    assert_refused("--seed", "--seed", 1)
    assert_refused("system", "--system", "Be brief")
    assert_refused("kv_cache_dtype", "--kv-cache-dtype", "q8")
    original, job.model = job.model, shutil.copytree(job.model, tmp_path / "copy")
    (job.model / "generation_config.json").write_text('{"top_k": 2}')
    assert_refused("the model's tokenizer and settings")
    shutil.rmtree(job.model)
    shutil.copytree(original, job.model)
    weights = job.model / "model.safetensors"
    save_file({name: 2 * tensor for name, tensor in load_file(weights).items()}, weights)
    assert_refused("the weights")
    shutil.copy(original / "model.safetensors", weights)
    assert len(job.run(*SAMPLED, "--threads", 1)) == 12, "The same content in another place."


def test_an_output_that_an_editor_has_saved_ends_as_a_clean_one(job):
    whole = job.run(*SAMPLED)
    kept = job.output.read_bytes().splitlines()[3:]
    job.output.write_bytes(codecs.BOM_UTF8 + b"\r\n".join(kept))
    assert choices_of(job.run(*SAMPLED)) == choices_of(whole)
    assert job.output.read_bytes().split(b"\n")[3:-1] == kept


@pytest.mark.parametrize(
    "content", ["my notes", '{"id": "batch_req_abc"}\n', OPENAI_FAILURE, OPENAI_FAILURE + "\n"]
)
def test_a_file_that_is_not_this_jobs_is_left_alone(job, content):
    job.output.write_text(content)
    with pytest.raises(ConfigError, match="line 1 is not a result"):
        job.run()
    assert job.output.read_text() == content


def test_faults_show_before_a_model_is_loaded(job):
    job.model = "missing/"
    for flags, cause in {
        ("--options", '{"top_p": 7}'): "top_p",
        ("--options", '{"colour": 1}'): "colour is not an option",
        ("--endpoint", "images"): "--endpoint must be",
        ("-o", job.input, "--force"): "is the input",
    }.items():
        with pytest.raises(ConfigError, match=cause):
            job.run(*flags)
    with (
        contextlib.closing(ResultsFile(job.output)),
        pytest.raises(ConfigError, match="another pro"),
    ):
        job.run("--force")
    job.model = None
    with pytest.raises(ConfigError, match="name no model"):
        job.run()


@pytest.mark.parametrize(
    "signals",
    [
        [signal.SIGKILL],
        pytest.param([signal.SIGINT, *[signal.SIGKILL] * 3], marks=pytest.mark.slow),
    ],
)
def test_a_killed_run_gives_each_row_once_and_the_same_bits(job, signals):
    job.write({"prompt": f"the dog {number % 7}"} for number in range(60 * len(signals)))
    whole = job.run(*SAMPLED)
    job.keep_lines(0)
    command = [sys.executable, "-c", SLOWED, *map(str, job.arguments(*SAMPLED))]
    for number in signals:
        before = job.output.read_bytes().count(b"\n")
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            wait_until(lambda at=before: job.output.read_bytes().count(b"\n") > at + 4, 120)
            process.send_signal(number)
            notices = process.stderr.read()
        if number == signal.SIGINT:
            assert (process.returncode, "Run the same command" in notices) == (130, True)
    kept = parse_lines(job.output.read_text().rpartition("\n")[0])
    assert len(kept) < len(whole)
    resumed = job.run(*SAMPLED)
    assert choices_of(resumed) == choices_of(whole)
    assert all(result in resumed for result in kept)


@pytest.mark.parametrize("name", ["prompts.jsonl", "prompts.txt"])
def test_predict_sends_rows_to_the_batch_command(tmp_path, name):
    (tmp_path / name).write_text("\n".join(map(json.dumps, PROMPTS)))
    with pytest.raises(ConfigError, match="tokenmill batch"):
        tokenmill("predict", "-m", "any", "--prompt-file", tmp_path / name)
