"""The models that the soak's server holds."""

from pathlib import Path

from tokenmill.loaders.sources.locate import locate

CHAT, EXPERTS, HYBRID = "chat", "experts", "hybrid"
EMBEDDER, VISION, SPEECH = "embedder", "vision", "speech"
CLIENTS = 8
POOL_TOKENS = 1024
HYBRID_VOCABULARY = 49152
_SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def make_hybrid(folder: Path) -> Path:
    """A small Qwen3.5, of gated delta nets and attention, with random weights."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3_5TextConfig

    tokenizer = AutoTokenizer.from_pretrained(locate(_SMOL))
    config = Qwen3_5TextConfig(
        vocab_size=HYBRID_VOCABULARY,
        eos_token_id=tokenizer.eos_token_id,
        hidden_size=256,
        intermediate_size=768,
        num_hidden_layers=8,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        linear_num_key_heads=4,
        linear_num_value_heads=8,
        linear_key_head_dim=64,
        linear_value_head_dim=64,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def model_file(hybrid: Path, threads: int | None) -> dict:
    small_pool = {"engine": {"max_num_sequence": CLIENTS, "max_total_sequence_length": POOL_TOKENS}}
    models = [
        {"name": CHAT, "model": _SMOL, **small_pool},
        {"name": EXPERTS, "model": "ibm-granite/granite-3.1-1b-a400m-instruct", **small_pool},
        {"name": HYBRID, "model": str(hybrid), **small_pool},
        {"name": VISION, "model": "HuggingFaceTB/SmolVLM-256M-Instruct", **small_pool},
        {"name": EMBEDDER, "model": "sentence-transformers/all-MiniLM-L6-v2"},
        {"name": SPEECH, "model": "openai/whisper-tiny"},
    ]
    shared = {"quantization": "q8", "threads": threads, "preload": True}
    return {"version": 1, "idle_seconds": "never", "models": [one | shared for one in models]}
