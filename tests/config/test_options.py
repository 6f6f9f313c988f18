"""Every declared option reaches each place where a user can give it."""

import inspect
import json
import typing

import jsonschema
import pytest
import typer

from tokenmill import AsyncEngine, ConfigError, Engine, EngineConfig
from tokenmill.catalog.reading import read_model_file
from tokenmill.catalog.schema import json_schema
from tokenmill.cli import main
from tokenmill.config.engine import merge_arguments
from tokenmill.config.models import ModelOptions, RegistryOptions
from tokenmill.config.option import options_of
from tokenmill.ir.ops.attention import MOST_SINKS
from tokenmill.ir.state import PAGE_TOKENS, CacheFormat
from tokenmill.server.settings import ServerSettings, ingress_settings

COMMAND = typer.main.get_command(main.create_app())
SCHEMA = json_schema()
ENGINE, MODEL = options_of(EngineConfig), options_of(ModelOptions)
SERVER, REGISTRY = options_of(ServerSettings), options_of(RegistryOptions)

# The text of a flag and its value, for options whose type alone does not give a valid one.
EXAMPLES = {
    "additional_models": ("org/draft", ["org/draft"]),
    "kv_cache_page_size": ("16", 16),
    "kv_cache_dir": ("/pages", "/pages"),
    "chat_template": ("/own.jinja", "/own.jinja"),
    "mmproj": ("/mmproj.gguf", "/mmproj.gguf"),
    "quantization": ("q8", "q8"),
    "device": ("cpu", "cpu"),
    "lora": ("tuned=org/adapter", {"tuned": "org/adapter"}),
    "host": ("localhost", "localhost"),
    "client_timeout_seconds": ("7", 7),
    "api_keys": ("ann=first", {"ann": "first"}),
    "share": ("responses", ["responses"]),
}
# What some engine options need beside them.
COMPANIONS = {
    "kv_cache_dir_size": {"kv_cache_dir": "/pages"},
    "tensor_parallel_address": {"tensor_parallel_shards": 2},
    "shard_draft_model": {"tensor_parallel_shards": 2, "additional_models": ["org/draft"]},
}


def example(declared):
    """A value other than the default, as text and as itself."""
    if declared.name in EXAMPLES:
        return EXAMPLES[declared.name]
    kinds = (declared.type, *typing.get_args(declared.type))
    if declared.option.metavar == "SIZE":
        value = "4GB"
    elif bool in kinds:
        value = not declared.default
    elif int in kinds:
        value = 3
    elif float in kinds:
        value = 0.5
    elif isinstance(declared.default, tuple):
        return "a,b", ["a", "b"]
    elif str in kinds:
        value = "text"
    else:
        literal = next(one for one in kinds if typing.get_origin(one) is typing.Literal)
        value = typing.get_args(literal)[1]
    return str(value), value


def flag_for(declared):
    text, value = example(declared)
    if isinstance(value, bool):
        return [declared.flags[0].split("/")[0 if value else 1]]
    return [declared.flag, text]


def overrides_for(fields):
    pairs = (f"{name}={one[0] if isinstance(one, list) else one}" for name, one in fields.items())
    return ["--overrides", ";".join(pairs)]


class Reached(Exception):
    """Ends a call at the point where it would load a model, with what it has got."""


def reach(*arguments, **keywords):
    raise Reached(*arguments)


def reached(function, *arguments, **keywords):
    with pytest.raises(Reached) as caught:
        function(*arguments, **keywords)
    return caught.value.args


@pytest.fixture(autouse=True)
def nothing_loads(monkeypatch):
    monkeypatch.setattr("tokenmill.api.base_engine.prepare_model", reach)
    monkeypatch.setattr("tokenmill.server.runner.serve", reach)
    monkeypatch.setattr("tokenmill.cli.served_models.Budget", lambda total: total)


def command(*arguments):
    COMMAND(list(map(str, arguments)), standalone_mode=False)


def served(*flags):
    models, _ = reached(command, "serve", "org/model", *flags)
    return models.entries["org/model"].load_options()


def write_file(folder, entry, **keys):
    content = {"version": 1, "models": [{"model": "org/model", **entry}], **keys}
    jsonschema.Draft202012Validator(SCHEMA).validate(content)
    (folder / "models.json").write_text(json.dumps(content))
    return folder / "models.json"


def from_file(folder, entry):
    return read_model_file(write_file(folder, entry)).models[0].load_options()


def assert_has_help(declared, section):
    (flag,) = (one for one in COMMAND.commands["serve"].params if one.name == declared.name)
    assert declared.option.help in flag.help
    assert section["properties"][declared.name]["description"] == declared.option.help


def test_only_these_fields_are_not_options():
    kinds = (EngineConfig, ModelOptions, RegistryOptions, ServerSettings)
    others = [name for kind in kinds for name in vars(kind()) if name not in options_of(kind)]
    assert others == ["model", "transfer"]


@pytest.mark.parametrize("name", ENGINE)
def test_an_engine_option_reaches_everything(name, tmp_path):
    _, value = example(ENGINE[name])
    companions = COMPANIONS.get(name, {})
    fields = companions | {name: value}
    ways = [
        *reached(Engine, "org/model", engine_config=EngineConfig(**fields)),
        *reached(command, "chat", "org/model", *overrides_for(fields)),
        served(*flag_for(ENGINE[name]), *overrides_for(companions)),
        from_file(tmp_path, {"engine": fields}),
    ]
    assert [getattr(options.config, name) for options in ways] == [value] * 4
    assert_has_help(ENGINE[name], SCHEMA["$defs"]["EngineConfig"])


@pytest.mark.parametrize("name", MODEL)
def test_a_model_option_reaches_everything(name, tmp_path):
    _, value = example(MODEL[name])
    ways = [
        *reached(Engine, "org/model", **{name: value}),
        served(*flag_for(MODEL[name])),
        from_file(tmp_path, {name: value}),
    ]
    assert json.dumps([getattr(options, name) for options in ways]) == json.dumps([value] * 3)
    assert_has_help(MODEL[name], SCHEMA["$defs"]["ModelEntry"])
    assert name in inspect.signature(AsyncEngine).parameters
    defaults = [*reached(Engine, "org/model"), served(), from_file(tmp_path, {})]
    assert [getattr(options, name) for options in defaults] == [MODEL[name].default] * 3


@pytest.mark.parametrize("name", SERVER)
def test_a_server_option_reaches_a_server_and_an_ingress(name):
    _, value = example(SERVER[name])
    _, settings = reached(command, "serve", "org/model", *flag_for(SERVER[name]))
    assert getattr(settings, name) == getattr(ingress_settings({name: value}), name) == value


@pytest.mark.parametrize("name", REGISTRY)
def test_a_registry_option_is_a_flag_and_a_key(name, tmp_path):
    def limits(*arguments):
        models, _ = reached(command, "serve", *arguments)
        return models._budget, models._idle_seconds

    _, value = example(REGISTRY[name])
    by_default = limits(write_file(tmp_path, {}))
    by_flag = limits(write_file(tmp_path, {}), *flag_for(REGISTRY[name]))
    assert by_default != by_flag == limits(write_file(tmp_path, {}, **{name: value}))
    assert_has_help(REGISTRY[name], SCHEMA)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            ["--mode", "fast"],
            "^--mode should be 'local', 'interactive' or 'server'. It is 'fast'.$",
        ),
        (["--gpu-memory-utilization", 0], "^--gpu-memory-utilization should be greater than 0"),
        (["--overrides", "context_window_size=1"], "^--overrides: context_window_size should be"),
        (["--kv-cache-dir-size", "1GB"], "^--kv-cache-dir-size needs --kv-cache-dir.$"),
        (["--overrides", "shard_draft_model=1"], "^shard_draft_model needs --tensor-parallel "),
        (["--speculative-mode", "eagle"], "give --draft-model.$"),
        (["--memory-budget", "much"], "^--memory-budget should be a size .* It is 'much'.$"),
        (["--idle-seconds", "nan"], "^--idle-seconds should be a number of seconds, or never"),
        (["--device", "cdua"], "^--device: The device 'cdua' is not available"),
    ],
)
def test_a_mistake_names_the_flag_or_key_as_it_was_written(flags, message):
    with pytest.raises(ConfigError, match=message):
        command("serve", "org/model", *flags)


@pytest.mark.parametrize(
    "name", [name for name, one in ENGINE.items() if one.type not in (bool, bool | None)]
)
def test_true_is_no_value_for_what_is_not_a_switch(name):
    with pytest.raises(ConfigError, match=f"^{name} should"):
        Engine("org/model", engine_config=EngineConfig(**{name: True}))


def test_a_message_does_not_show_a_secret():
    with pytest.raises(ConfigError, match="^kv_cache_url should be text that is not empty.$"):
        Engine("org/model", engine_config=EngineConfig(kv_cache_url=["redis://:sesame@host"]))


def test_a_message_hides_the_credentials_in_a_url():
    config = EngineConfig(additional_models=["https://me:hunter2@example.com/draft", "another"])
    with pytest.raises(ConfigError, match=r"at most one.*//me:\*\*\*@example"):
        merge_arguments(config)


def test_a_model_library_may_be_a_path(tmp_path):
    assert merge_arguments(EngineConfig(model_lib=tmp_path)).model_lib == tmp_path


def test_a_contradiction_in_a_file_has_the_line_of_its_key(tmp_path):
    text = "version: 1\nmodels:\n- model: a/b\n  engine:\n    mode: local\n    kv_cache_dir_size: 9"
    (tmp_path / "models.yaml").write_text(text)
    with pytest.raises(ConfigError, match="line 6: .*kv_cache_dir_size needs kv_cache_dir"):
        read_model_file(tmp_path / "models.yaml")


def test_the_limits_are_the_cores():
    """The declarations repeat them, since `--help` must not import NumPy."""
    assert ENGINE["kv_cache_page_size"].default == PAGE_TOKENS
    assert ENGINE["attention_sink_size"].option.le == MOST_SINKS
    assert typing.get_args(ENGINE["kv_cache_dtype"].type) == ("auto", *typing.get_args(CacheFormat))
