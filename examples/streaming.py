"""Prints a reply as it is made, and then its speed."""

from tokenmill import Engine

with Engine("HuggingFaceTB/SmolLM2-360M-Instruct", quantization="q8") as engine:
    for chunk in engine.chat.completions.create(
        messages=[{"role": "user", "content": "In one sentence, why is the sky blue?"}],
        temperature=0,
        max_tokens=80,
        stream=True,
        stream_options={"include_usage": True},
    ):
        for choice in chunk.choices:
            print(choice.delta.content, end="", flush=True)
    print(f"\n{chunk.usage.extra['decode_tokens_per_s']:.0f} tokens a second")
