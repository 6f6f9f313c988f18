"""The files of llm-inference and wde."""

import pytest

from tokenmill import ConfigError
from tokenmill.catalog.reading import read_entries

LLM_INFERENCE = """\
deployment_config:
  autoscaling_config: {min_replicas: 0, max_replicas: 3, smoothing_factor: 0.5}
  ray_actor_options: {num_cpus: 0.1}
model_conf:
  model_id: org/some--name
  model_task: text-generation
  warmup: True
  initialization:
    hf_model_id: org/other
    runtime_env: {pip: [some-package], env_vars: {A: "1"}}
    initializer: INITIALIZER
  generation:
    max_batch_size: 6
    generate_kwargs: {do_sample: false, temperature: 0.7, max_new_tokens: 9, echo: true}
    stopping_sequences: ["###", "50256", [1, 2]]
    prompt_format: "Q: {instruction}"
scaling_config: {num_workers: 1, num_gpus_per_worker: 0, num_cpus_per_worker: 2.5}
"""
WDE = """\
chat:
  models:
    - model: org/chat
      engine_args:
        max_num_requests: 7
        swap_space: 2
        scheduling: async
        remote_kv_cache_server: true
        default_options: {temperature: 0.3}
retriever: {models: [org/embedder]}
reranker:
  models: [{model: org/reranker, engine_args: {data_parallel_size: 2}}]
remote_kv_cache:
  - {model: org/chat, engine_args: {block_size: 16, file_space: 5, kv_cache_folder: /cache}}
entrypoints: [ollama_compatible]
"""


def read(folder, text):
    (folder / "model.yml").write_text(text.replace("INITIALIZER", "{type: SingleDevice}"))
    return read_entries([folder])


def test_llm_inference(tmp_path, caplog):
    (entry,) = read(tmp_path, LLM_INFERENCE)
    assert (entry.name, entry.model, entry.batch_size) == ("org/some--name", "org/other", 6)
    assert (entry.replica_range, entry.worker_threads, entry.gpus) == ((0, 3), 2, 0)
    assert entry.runtime_env == {"pip": ["some-package"], "env_vars": {"A": "1"}}
    stops = {"stop": ["###"], "stop_token_ids": [50256, [1, 2]]}
    assert entry.defaults == {"temperature": 0, "max_tokens": 9, **stops}
    assert "initialization" not in entry.predict.metadata["model_conf"]
    (warning,) = caplog.messages
    names = [path.rpartition(".")[2] for path in warning.rstrip(".").split(", ")]
    assert names == ["num_cpus", "type", "echo"]
    assert read(tmp_path, "enabled: false\n" + LLM_INFERENCE) == []


@pytest.mark.parametrize(
    ("initializer", "model"),
    [
        ("{type: DeviceMap, from_pretrained_kwargs: {revision: v2}}", "org/other@v2"),
        ("{type: DeepSpeed, use_kernel: true, max_tokens: 99}", "org/other"),
        ("{type: LlamaCpp, model_filename: a.Q4_0.gguf}", "org/other:a.Q4_0.gguf"),
        ("{type: Vllm}\n    s3_mirror_config: {bucket_uri: s3://b/m}", "s3://b/m"),
        ("{type: Vllm}\n    s3_mirror_config: {git_uri: 'https://h/m'}", "git+https://h/m"),
    ],
)
def test_every_initializer(tmp_path, initializer, model):
    assert read(tmp_path, LLM_INFERENCE.replace("INITIALIZER", initializer))[0].model == model


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("max_new_tokens: 9", "max_new_tokens: many", "line 14: .*max_new_tokens: Input should"),
        ("{instruction}", "{question}", "line 16: .*prompt_format: It must hold"),
        ("{instruction}", "{instruction:.9}", "line 16: .*prompt_format: It must hold"),
        ("max_replicas: 3", "max_replicas: 0", "line 2: .*max_replicas"),
        ("model_id: org/some", "name: org/some", "line 4: .*model_id is needed"),
        ("INITIALIZER", "[]", "line 11: .*initializer: Input should be a mapping"),
    ],
)
def test_a_mistake_is_named_in_the_files_own_terms(tmp_path, old, new, message):
    with pytest.raises(ConfigError, match=message):
        read(tmp_path, LLM_INFERENCE.replace(old, new))


def test_wde(tmp_path, caplog):
    chat, embedder, reranker = read(tmp_path, WDE)
    assert (chat.batch_size, chat.defaults) == (7, {"temperature": 0.3})
    assert (chat.engine.kv_cache_dir, chat.engine.kv_cache_dir_size) == ("/cache", "5GB")
    assert (embedder.name, reranker.replicas) == ("org/embedder", 2)
    unused = "engine_args.scheduling, remote_kv_cache.engine_args.block_size, entrypoints."
    assert caplog.messages[0].endswith(f": {unused}")
