"""Answers many questions at once, which is faster than one by one and gives the same replies."""

from tokenmill import Engine, GenerationError

COUNTRIES = ["France", "Japan", "Italy", "Egypt"]

with Engine("HuggingFaceTB/SmolLM2-360M-Instruct", quantization="q8", mode="server") as engine:
    conversations = [
        [{"role": "user", "content": f"Name the capital of {country}."}] for country in COUNTRIES
    ]
    results = engine.chat.completions.batch(conversations, temperature=0, max_tokens=12)

for country, result in zip(COUNTRIES, results, strict=True):
    if isinstance(result, GenerationError):
        print(f"{country} failed: {result}")
    else:
        print(f"{country}: {result.choices[0].message.content}")
