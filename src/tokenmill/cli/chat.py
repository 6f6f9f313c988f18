"""`tokenmill chat`"""

from tokenmill.cli import flags


def chat(
    model: flags.Model,
    quantization: flags.Quantization = None,
    kv_cache_dtype: flags.CacheType = "f16",
    kv_cache_dir: flags.CacheDir = None,
    kv_cache_dir_size: flags.CacheDirSize = None,
    speculative_mode: flags.SpeculativeMode = "auto",
    draft_model: flags.DraftModel = None,
    device: flags.Device = "auto",
    threads: flags.Threads = None,
    tensor_parallel: flags.TensorParallel = None,
    pipeline_parallel: flags.PipelineParallel = None,
    overrides: flags.Overrides = "",
    system: flags.System = None,
    temperature: flags.Temperature = None,
    max_tokens: flags.MaxTokens = None,
) -> None:
    """Chat with a model in the terminal. Type /help there for its commands.

    \b
    Example:
      tokenmill chat HuggingFaceTB/SmolLM2-360M-Instruct --quantization q8
    """
    from tokenmill.api.sync_engine import Engine
    from tokenmill.cli.chat_input import read_lines
    from tokenmill.cli.chat_session import ChatSession
    from tokenmill.cli.interactive import interactive_config

    config = interactive_config(
        kv_cache_dtype,
        kv_cache_dir,
        kv_cache_dir_size,
        speculative_mode,
        draft_model,
        tensor_parallel,
        pipeline_parallel,
        overrides,
    )
    with Engine(
        model, device, engine_config=config, quantization=quantization, threads=threads
    ) as engine:
        session = ChatSession(
            engine, system, {"temperature": temperature, "max_tokens": max_tokens}
        )
        for line in read_lines():
            if not session.handle(line):
                break
