"""Lets the model call a function, and hands it the result, until it answers."""

import json

from tokenmill import Engine

TEMPERATURES = {"Oslo": -3, "Cairo": 31}
MOST_ROUNDS = 3
TOOL = {
    "name": "get_temperature",
    "description": "The temperature in a city now.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"enum": list(TEMPERATURES)}},
        "required": ["city"],
    },
}


def get_temperature(city: str) -> str:
    return f"It is {TEMPERATURES[city]} degrees Celsius in {city}."


messages = [{"role": "user", "content": "What is the temperature in Cairo?"}]
# A model this small has to be told to call. With a larger one, "auto" will do throughout.
choices = ["required", *["auto"] * (MOST_ROUNDS - 2), "none"]

with Engine("HuggingFaceTB/SmolLM2-360M-Instruct", quantization="q8") as engine:
    for tool_choice in choices:
        reply = engine.chat.completions.create(
            messages=messages,
            tools=[{"type": "function", "function": TOOL}],
            tool_choice=tool_choice,
            parallel_tool_calls=False,
            temperature=0,
            max_tokens=60,
        )
        message = reply.choices[0].message
        if not message.tool_calls:
            print(message.content)
            break
        messages.append(message)
        for call in message.tool_calls:
            result = get_temperature(**json.loads(call.function.arguments))
            print(f"{call.function.name}({call.function.arguments}) -> {result}")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
