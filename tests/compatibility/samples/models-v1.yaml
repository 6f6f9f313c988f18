version: 1
memory_budget: 8GB
idle_seconds: never
models:
  - org/short
  - name: chat
    model: converted-v1.gguf
    aliases: [default]
    quantization: q8
    device: cpu
    threads: 2
    lora: {sql: org/sql-adapter}
    allow_media_hosts: [images.example]
    preload: true
    idle_seconds: 60
    engine: {mode: server, max_num_sequence: 8, kv_cache_dtype: q8, kv_cache_host_size: 1GB}
    defaults: {temperature: 0.2, max_tokens: 512, stop: ["###"]}
    predict: {app: shop, prompt_format: "Q: {instruction}", max_input_words: 400}
    replicas: 2
  - name: large
    model: org/large
    autoscaling: {min_replicas: 0, max_replicas: 4, target_ongoing_requests: 6}
    max_ongoing_requests: 12
    routing: random
    num_workers: 2
    placement_strategy: SPREAD
    cpus: 4
    gpus: 1
    memory: 16GB
    resources: {fast_disk: 1}
    runtime_env: {env_vars: {HF_HUB_OFFLINE: "1"}}
    start_timeout_s: 900
