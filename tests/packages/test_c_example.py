"""examples/c, built as an app would be: against the installed header and CMake package."""

import re
import subprocess

import pytest

from tests.support.c_library import ROOT, build_folder
from tests.support.checkpoints import quiet_engine
from tests.support.executors import load_executor, logits_in_chunks
from tokenmill.backends.cpu.state import fastest_cache_format

QUESTION = [{"role": "user", "content": "What is the capital of France, and what is it known for?"}]


def run(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, check=True)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("installed")
    run("cmake", "--install", build_folder(), "--component", "library", "--prefix", prefix)
    return prefix


@pytest.fixture(scope="module")
def example(installed):
    flags = f"-DCMAKE_PREFIX_PATH={installed}", "-DCMAKE_C_FLAGS=-std=c99 -pedantic -Wall -Werror"
    run("cmake", "-S", ROOT / "examples" / "c", "-B", installed / "build", *flags)
    run("cmake", "--build", installed / "build")
    return installed / "build" / "generate"


def greedy_reply(folder, count):
    with quiet_engine(folder, device="cpu", quantization="q4", threads=1) as engine:
        reply = engine.chat.completions.create(messages=QUESTION, max_tokens=count, temperature=0)
        return engine.conv_template.encode(QUESTION), reply.choices[0].message.content


@pytest.mark.parametrize("model", ["tiny", pytest.param("smol_folder", marks=pytest.mark.slow)])
def test_it_gives_the_engines_bits(example, package_of, model, request):
    folder = request.getfixturevalue(model)
    prompt, reply = greedy_reply(folder, 24)
    done = run(example, package_of(folder, "-q", "q4"), 24, *prompt)
    assert done.stdout.decode(errors="replace") == reply + "\n"

    lines = [line.split() for line in done.stderr.decode().splitlines()]
    tokens = [int(token) for token, _ in lines]
    executor = load_executor(folder, "cpu", "q4", 1, cache=fastest_cache_format(True))
    rows = logits_in_chunks(executor, prompt + tokens[:-1])[len(prompt) - 1 :]
    assert len(tokens) > 10
    assert [float.fromhex(logit) for _, logit in lines] == rows.max(axis=1).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("processor", ["max", "neoverse-n1"])
def test_it_gives_the_engines_words_on_arm(smol_folder, package_of, processor):
    """`make test-arm` builds it."""
    prompt, reply = greedy_reply(smol_folder, 24)
    emulated = "qemu-aarch64", "-cpu", processor, ROOT / "build" / "arm" / "generate"
    done = run(*emulated, package_of(smol_folder, "-q", "q4"), 24, *prompt)
    assert done.stdout.decode() == reply + "\n"


def test_it_reports_an_error_with_its_code(example, tmp_path):
    with pytest.raises(subprocess.CalledProcessError) as failure:
        run(example, tmp_path, 1, 1)
    assert failure.value.stderr.decode().startswith(f"error 2: {tmp_path}/model.bin cannot be read")


def test_the_shared_library_exports_the_headers_functions_and_nothing_else(installed):
    header = (installed / "include" / "tokenmill.h").read_text("utf-8")
    declared = set(re.findall(r"\b(tokenmill_\w+)\(", header))
    symbols = run("nm", "--dynamic", "--defined-only", installed / "lib" / "libtokenmill.so").stdout
    assert {line.split()[-1] for line in symbols.decode().splitlines()} == declared
