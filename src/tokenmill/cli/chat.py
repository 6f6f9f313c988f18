"""`tokenmill chat`"""

from tokenmill.cli import flags
from tokenmill.config.engine import EngineConfig


def chat(
    model: flags.Model,
    *,
    model_options: flags.LocalModel,
    engine_options: flags.InteractiveEngine,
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

    config = EngineConfig(**flags.engine_fields(engine_options, overrides, mode="interactive"))
    with Engine(model, engine_config=config, **model_options) as engine:
        session = ChatSession(
            engine, system, {"temperature": temperature, "max_tokens": max_tokens}
        )
        for line in read_lines():
            if not session.handle(line):
                break
