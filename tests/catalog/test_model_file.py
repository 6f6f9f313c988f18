import json
from pathlib import Path

import jsonschema
import pytest
import yaml

from tests.support.commands import tokenmill
from tokenmill import ConfigError, TokenmillError
from tokenmill.catalog.document import document_of
from tokenmill.catalog.reading import entry_of, read_entries, read_model_file
from tokenmill.catalog.schema import CLUSTER_KEYS

SCHEMA = Path(__file__).parents[2] / "docs/model-file.schema.json"
TEXT = """\
version: 1
memory_budget: 8GB
models:
  - org/plain
  - name: chat
    model: ./weights
    quantization: q8
    engine:
      max_num_sequence: 8
    defaults:
      min_p: 1e-2
      stop: END😀
"""


def read(folder, text, encoding="utf-8"):
    (folder / "models.yaml").write_bytes(text.encode(encoding))
    return read_model_file(folder / "models.yaml")


def test_values_and_paths(tmp_path):
    file = read(tmp_path, TEXT)
    plain, chat = file.models
    assert (file.memory_budget, plain.name, plain.model) == (8 * 10**9, "org/plain", "org/plain")
    assert (chat.model, chat.engine.max_num_sequence) == (str(tmp_path / "weights"), 8)
    assert chat.defaults == {"min_p": 0.01, "stop": ["END😀"]}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (TEXT, "utf-8-sig"),
        (TEXT.replace("\n", "\r\n"), "utf-8"),
        (TEXT.replace("\n", "\r"), "utf-8"),
        (TEXT.replace(": ", ":\t").replace("8GB", "8gb"), "utf-8"),
        ("\n\n" + TEXT.replace("\n", "  \n\n"), "utf-8"),
        (json.dumps(yaml.safe_load(TEXT.replace("1e-2", "0.01")), indent="\t"), "utf-8"),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, text, encoding):
    assert read(tmp_path, text, encoding) == read(tmp_path, TEXT)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("quantization", "quantisation", "line 7: models.1..quantisation: .* is quantization."),
        ("model:", "Model:", "line 6: .* nearest is model."),
        ("max_num_sequence", "max_num_seqs", "line 9: .* nearest is max_num_sequence."),
        ("min_p", "temprature", "line 11: .* nearest is temperature."),
        ("quantization: q8", "temperature: 1", "line 7: .* is temperature, under defaults."),
        ("memory_budget", "memory-limit", "line 2: .* nearest is memory_budget."),
        ("quantization: q8", "system_prompt: Hi", "line 7: .* nearest is system.$"),
        ("quantization: q8", "num_ctx: 9", "is max_single_sequence_length, under engine.$"),
        ("quantization: q8", "maxTokens: 9", "is max_tokens, under defaults.$"),
        ("quantization: q8", "memory_budget: 1GB", "is memory_budget, at the top of the file.$"),
        ("quantization: q8", "colour: red", "unknown. The keys here are quantization, device, "),
        ("memory_budget", "temperature", "line 2: .* is temperature, under defaults.$"),
        ("min_p", "system", "line 11: .* is system, a key of the model's entry.$"),
        ("min_p", "mirostat", "line 11: .*unknown. The keys here are .*top_p"),
        ("max_num_sequence", "temp", "line 9: .* is temperature, under defaults.$"),
        ("quantization: q8", "routing: Prefix", "line 7: .*should be 'prefix' or 'random'"),
        ("quantization: q8", "idle_seconds: Never", "line 7: .*seconds, or never"),
        ("quantization: q8", "prefill: {replica: 2}", "line 7: .* nearest is replicas."),
        ("quantization: q8", "prefill: {replicas: 2, autoscaling: {}}", "line 7: .*not both"),
        ("quantization: q8", "prefill: {gpus: 1}", "prefill pool have gpus"),
        ("q8", "q7", "line 7: .*quantization must be"),
        ("1e-2", "7", "line 11: models.1..defaults.min_p: Input should be less than"),
        ("sequence: 8", "sequence: 0", "line 9: .*max_num_sequence: Input should be greater"),
        ("sequence: 8", "sequence: yes", "line 9: .*should not be true or false"),
        ("quantization: q8", "device: cdua", "line 7: .*device 'cdua'"),
        ("quantization: q8", "idle_seconds: 5m", "line 7: .*seconds, or never"),
        ("name: chat", "name: org/plain", "line 5: The name 'org/plain' is taken"),
        ("quantization: q8", "name: again", "line 7: name is given twice"),
        ("    quantization", "\tquantization", "line 7: it is indented with a tab"),
        ("version: 1", "version: 2", "line 1: The file has version 2"),
        ("version: 1", "", "version: Field required"),
        (TEXT, "", "is empty"),
        (TEXT, "- a", "line 1: The file: Input should be a mapping"),
        (TEXT, "a: &a [*a, *a]", "nested over"),
    ],
)
def test_a_mistake_gives_its_line(tmp_path, old, new, message):
    with pytest.raises(ConfigError, match=message):
        read(tmp_path, TEXT.replace(old, new))


def test_a_file_in_a_code_page_is_refused_with_the_remedy(tmp_path):
    with pytest.raises(TokenmillError, match="models.yaml is not valid .*Save it as UTF-8"):
        read(tmp_path, TEXT.replace("😀", "é"), "cp1252")


def test_a_folders_files_count_in_any_letter_case(tmp_path):
    (tmp_path / "MODELS.YML").write_text("version: 1\nmodels: [org/plain]")
    assert [entry.name for entry in read_entries([tmp_path])] == ["org/plain"]


def test_a_cluster_gets_the_text_of_a_template_and_needs_no_file(tmp_path):
    source = "{% for m in messages %}{{ m.content }}{% endfor %}"
    (tmp_path / "own.jinja").write_text(source)
    models = [{"model": "a", "chat_template": "own.jinja"}, {"model": "b", "chat_template": source}]
    (tmp_path / "models.json").write_text(json.dumps({"version": 1, "models": models}))
    assert [entry.chat_template for entry in read_entries([tmp_path])] == [source, source]


def test_a_text_may_keep_its_files_byte_order_mark():
    text = '\ufeff{\r\n\t"stop": "\\ud83d\\ude00"\r\n}'
    assert document_of(text, Path("The file")).content == {"stop": "😀"}


def test_the_published_schema_is_current_and_agrees():
    schema = json.loads(SCHEMA.read_text())
    assert schema == json.loads(tokenmill("models", "schema"))
    content = yaml.safe_load(TEXT.replace("1e-2", "0.01"))
    jsonschema.validate(content, schema)
    for section in (content, content["models"][1], content["models"][1]["engine"]):
        section["unknown"] = 1
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(content, schema)
        del section["unknown"]


def test_a_models_flags_do_not_go_with_a_file(tmp_path):
    read(tmp_path, TEXT)
    with pytest.raises(ConfigError, match="quantization does not apply to a model file"):
        tokenmill("serve", tmp_path / "models.yaml", "-q", "q4")


def test_a_prefill_pool_inherits_a_workers_resources_but_not_the_scale():
    fields = {"model": "org/a", "threads": 2, "memory": 1000, "autoscaling": {"max_replicas": 9}}
    pools = entry_of(fields | {"prefill": {"cpus": 8}}).pools
    assert pools["decode"].worker_resources == {"CPU": 2, "memory": 1000}
    assert pools["prefill"].worker_resources == {"CPU": 8, "memory": 1000}
    assert (pools["decode"].replica_range, pools["prefill"].replica_range) == ((1, 9), (1, 1))
    assert entry_of(pools["prefill"].model_dump(mode="json")).worker_threads == 8


def test_a_single_server_says_that_it_has_no_prefill_pool(tmp_path, caplog):
    read(tmp_path, TEXT.replace("quantization: q8", "prefill: {}"))
    assert not caplog.text
    read_model_file(tmp_path / "models.yaml", CLUSTER_KEYS)
    assert "chat runs in one process" in caplog.text


@pytest.mark.parametrize(
    ("fields", "engine", "workers_shards_stages"),
    [
        ({}, {"tensor_parallel_shards": 2}, (1, 2, 1)),
        ({"num_workers": 2}, {}, (2, 2, 1)),
        ({}, {"pipeline_parallel_stages": 3}, (3, 1, 3)),
        ({}, {"pipeline_parallel_stages": 3, "tensor_parallel_shards": 2}, (6, 2, 3)),
        ({"num_workers": 4}, {"pipeline_parallel_stages": 2}, (4, 2, 2)),
        ({"num_workers": 1}, {"pipeline_parallel_stages": 2}, (1, 1, 2)),
    ],
)
def test_the_workers_of_a_replica(fields, engine, workers_shards_stages):
    entry = entry_of({"model": "org/a", "engine": engine, **fields})
    assert (entry.workers, entry.shards, entry.stages) == workers_shards_stages


@pytest.mark.parametrize("stop", ["###", "### Human:", "# Question", "&END"])
def test_a_stop_that_yaml_swallows_is_named(tmp_path, stop):
    with pytest.raises(ConfigError, match="line 12: stop has no value.*quotes"):
        read(tmp_path, TEXT.replace("END😀", stop))
    quoted = read(tmp_path, TEXT.replace("END😀", f'"{stop}"  # A comment.'))
    assert quoted.models[1].defaults["stop"] == [stop]


@pytest.mark.parametrize(("written", "seed"), [("010", 10), ("089", 89), ("0x10", 16), ("0", 0)])
def test_a_leading_zero_is_not_octal(tmp_path, written, seed):
    assert read(tmp_path, f"{TEXT}      seed: {written}\n").models[1].defaults["seed"] == seed
