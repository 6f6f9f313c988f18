"""`tokenmill chat`"""

from tokenmill.cli import flags
from tokenmill.cli.chat_model import NoServer, open_chat_model


def chat(
    model: flags.Model,
    *,
    model_options: flags.LocalModel,
    engine_options: flags.InteractiveEngine,
    overrides: flags.Overrides = "",
    system: flags.System = None,
    temperature: flags.Temperature = None,
    max_tokens: flags.MaxTokens = None,
    seed: flags.Seed = None,
    reasoning_effort: flags.Effort = None,
    no_server: NoServer = False,
) -> None:
    """Chat with a model in the terminal. Type /help there for its commands.

    \b
    Example:
      tokenmill chat HuggingFaceTB/SmolLM2-360M-Instruct --quantization q8
    """
    from tokenmill.cli.chat_input import read_lines
    from tokenmill.cli.chat_session import ChatSession

    settings = {
        "temperature": temperature,
        "max_tokens": max_tokens,
        "seed": seed,
        "reasoning_effort": reasoning_effort,
    }
    with open_chat_model(model, model_options, engine_options, overrides, no_server) as opened:
        session = ChatSession(opened, system, settings)
        for line in read_lines():
            if not session.handle(line):
                break
