"""Ollama's Modelfiles and settings, as the keys of an entry."""

import os
import subprocess

import gguf
import httpx
import pytest

from tests.support.checkpoints import quiet_engine
from tests.support.faults import wait_until
from tests.support.namespaces import isolated
from tests.support.peers import ollama
from tokenmill import BadRequestError, ConfigError
from tokenmill.catalog.modelfile import modelfile_text, read_modelfile
from tokenmill.catalog.ollama_settings import settings_from_ollama, settings_over, shown_settings
from tokenmill.catalog.reading import entry_of

TEXT = '''\
# A pirate.
FROM qwen3:8b
PARAMETER temperature 0.7
PARAMETER num_ctx 4096
PARAMETER repeat_last_n 32
PARAMETER stop "<|end|>"
PARAMETER stop User: #1
SYSTEM """Say "arr".
# Never stop."""
MESSAGE user Où est l'or?
MESSAGE assistant "Arr. "
LICENSE MIT
REQUIRES 0.14.0
'''
FIELDS = {
    "model": "qwen3:8b",
    "defaults": {"temperature": 0.7, "repeat_last_n": 32, "stop": ["<|end|>", "User: #1"]},
    "engine": {"max_single_sequence_length": 4096, "clamp_sequence_length": True},
    "system": 'Say "arr".\n# Never stop.',
    "messages": [
        {"role": "user", "content": "Où est l'or?"},
        {"role": "assistant", "content": "Arr. "},
    ],
    "license": "MIT",
}
JINJA = "{% for m in messages %}{{ m.content }}{% endfor %}"


def read(folder, text, encoding="utf-8"):
    (folder / "Modelfile").write_bytes(text.encode(encoding))
    return read_modelfile(folder / "Modelfile")


def write_empty_gguf(path, architecture):
    writer = gguf.GGUFWriter(path, architecture)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        "\ufeff" + TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r").strip(),
        TEXT.replace("\nP", "  \n\n \t\n  P").replace("PARAMETER ", "PARAMETER\t  "),
        TEXT.replace("PARAMETER num_ctx", "parameter NUM_CTX").replace("E user", "e User"),
        TEXT.replace("0.7", "0.7  # Lively.").replace('end|>"', 'end|>" # The end.'),
        TEXT.replace("4096", '"4096"').replace('SYSTEM "', 'SYSTEM"'),
        TEXT.replace("FROM qwen3:8b\n", "SYSTEM Replaced.\n") + "FROM qwen3:8b",
    ],
    ids=range(8),
)
def test_a_modelfile_reads_the_same_however_it_was_saved(tmp_path, text):
    settings = read(tmp_path, text)
    assert (settings.fields, settings.notes) == (FIELDS, [])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("FROM qwen3:8b", "", "names no model"),
        ("qwen3:8b", "./gone.gguf", "line 2: .*gone.gguf does not exist"),
        ("LICENSE", "FROM", "line 12: This is a second FROM"),
        ("PARAMETER temp", "PARAMTER temp", "line 3: .*The nearest is PARAMETER"),
        ("PARAMETER temp", "temp", "line 3: .*Write PARAMETER before it"),
        ("temperature", "temprature", "line 3: .*The nearest is temperature"),
        ("temperature", "max_tokens", "line 3: .*The nearest is num_predict"),
        ("temperature", "colour", "line 3: .*The parameters are temperature, "),
        ("temperature 0.7", "temperature=0.7", "line 3: .*after a space"),
        ("0.7", "0,7", "line 3: PARAMETER temperature: Input should be a number"),
        ("0.7", "nan", "line 3: PARAMETER temperature: .*finite"),
        ("4096", "4k", "line 4: PARAMETER num_ctx: .*integer"),
        ('stop."""', "stop.", 'line 8: The """ is not closed'),
        ('end|>"', "end|>", 'line 6: The " is not closed'),
        ('SYSTEM """', 'SYSTEM\n"""', "line 8: SYSTEM needs a value on the same line"),
        ("LICENSE MIT", "SYSTEM One.\nTwo.", "line 13: .*several lines goes between"),
        ("MESSAGE user", "MESSAGE human", "line 10: .*role is system, user or assistant"),
        ("0.14.0", "new", "line 13: REQUIRES takes a version"),
        ("MIT", "x" * 2**20, "has more than"),
    ],
    ids=range(19),
)
def test_a_mistake_gives_its_line_and_cause(tmp_path, old, new, message):
    with pytest.raises(ConfigError, match=message):
        read(tmp_path, TEXT.replace(old, new))


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_as_powershell_writes_it(tmp_path, encoding):
    assert read(tmp_path, "\ufeff" + TEXT.replace("\n", "\r\n"), encoding).fields == FIELDS


@pytest.mark.parametrize("encoding", ["utf-16-le", "cp1252"])
def test_another_encoding_is_refused_with_the_remedy(tmp_path, encoding):
    with pytest.raises(ConfigError, match="Modelfile .*Save it as UTF-8"):
        read(tmp_path, TEXT, encoding)


def test_paths_start_at_the_file_and_what_is_not_used_is_named(tmp_path):
    (tmp_path / "my model.gguf").touch()
    (tmp_path / "tuned").mkdir()
    write_empty_gguf(tmp_path / "eyes", "clip")
    lines = [
        *("FROM my model.gguf", "FROM ./eyes", "ADAPTER ./tuned", "PARAMETER mirostat 2"),
        *('TEMPLATE "{{ range .Messages }}', '{{ .Content }}{{ end }}"', "RENDERER a", "PARSER a"),
    ]
    settings = read(tmp_path, "\n".join(lines))
    paths = {"model": tmp_path / "my model.gguf", "adapter": tmp_path / "tuned"}
    paths["mmproj"] = tmp_path / "eyes"
    assert settings.fields == {key: str(path) for key, path in paths.items()}
    for note, word in zip(settings.notes, ("mirostat", "Go's", "PARSER"), strict=True):
        assert word in note


def test_ollama_reads_a_modelfile_alike_and_prints_one_that_is_read(tmp_path):
    write_empty_gguf(tmp_path / "model.gguf", "llama")
    template = 'TEMPLATE """{{ if .System }}"{{ .System }}"\n{{ end }}{{ .Prompt }}"""\n'
    read(tmp_path, TEXT.replace("qwen3:8b", "./model.gguf") + template)
    place = {"cwd": tmp_path, "env": {"HOME": str(tmp_path), "PATH": os.environ["PATH"]}}

    def run(*arguments):
        return subprocess.run([program, *arguments], capture_output=True, text=True, **place)

    program = ollama()
    with isolated(), subprocess.Popen([program, "serve"], **place) as server:
        try:
            wait_until(lambda: run("list").returncode == 0)
            run("create", "pirate").check_returncode()
            printed = run("show", "--modelfile", "pirate").stdout
            url = "http://127.0.0.1:11434/api/show"
            theirs = httpx.post(url, json={"model": "pirate"}, trust_env=False).json()
        finally:
            server.kill()
    settings = read(tmp_path, printed)
    assert "/blobs/sha256-" in settings.fields["model"]
    assert settings.fields | {"model": "qwen3:8b"} == FIELDS
    assert "Go's" in settings.notes[0]
    ours = shown_settings(entry_of(FIELDS))
    assert sorted(ours.pop("parameters").splitlines()) == sorted(theirs["parameters"].splitlines())
    assert ours == {name: theirs[name] for name in ("system", "messages", "license")}


def test_a_window_beyond_the_models_is_lowered_as_in_ollama(tiny, caplog):
    engine_fields = settings_from_ollama(parameters={"num_ctx": 8192}).fields["engine"]
    with quiet_engine(tiny, **engine_fields) as engine:
        assert engine.max_input_sequence_length == 1024
    assert "is 8192, but the model's window is 1024" in caplog.text


def test_an_entry_is_written_as_a_modelfile_that_reads_the_same(tmp_path):
    fields = FIELDS | {"chat_template": JINJA, "threads": 2, "reasoning_effort": "low"}
    assert read(tmp_path, modelfile_text(entry_of(fields))).fields == fields
    private = entry_of({"model": "/home/ann/a.gguf", "adapter": "/home/ann/tuned"})
    assert modelfile_text(private, "pirate") == "FROM pirate\n"


@pytest.mark.parametrize(("num_gpu", "gpu_layers"), [(20, 20), (-1, None)])
def test_num_gpu_sets_the_layers_on_the_gpu(num_gpu, gpu_layers):
    own = settings_from_ollama(parameters={"num_gpu": num_gpu}).fields
    entry = entry_of(settings_over({"model": "a", "engine": {"gpu_layers": 3}}, own))
    assert entry.engine.gpu_layers == gpu_layers


def test_ollamas_special_values_undo_inherited_ones():
    parameters = {"num_predict": -1, "seed": -1, "top_k": 40.0, "num_gpu": 0, "stop": ["", "a"]}
    own = settings_from_ollama(parameters=parameters, system="", license=["A", "B"]).fields
    base = {"model": "a", "system": "Kept.", "defaults": {"max_tokens": 9, "top_p": 0.5}}
    entry = entry_of(settings_over(base, own))
    assert (entry.device, entry.defaults["max_tokens"]) == ("cpu", None)
    shown = shown_settings(entry)
    assert shown.pop("parameters").split() == ["top_k", "40", "top_p", "0.5", "stop", '"a"']
    assert shown == {"system": "Kept.", "license": "A\nB"}


def test_a_callers_template_is_never_a_path():
    assert settings_from_ollama(template="/srv/messages.jinja").fields == {}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"parameters": {"repeat_penalty": "high"}}, "^parameters.repeat_penalty: .*a number"),
        ({"parameters": {"num_thread": "all"}}, "^parameters.num_thread: "),
        ({"messages": [{"role": "tool"}]}, r"^messages\[0\].role: "),
        ({"system": 1}, "^system: "),
    ],
)
def test_a_bad_value_is_reported_under_ollamas_name(arguments, message):
    with pytest.raises(BadRequestError, match=message):
        settings_from_ollama(**arguments)
