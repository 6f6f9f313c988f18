"""Reads a record out of a sentence. The reply cannot break the schema."""

from pydantic import BaseModel, Field

from tokenmill import Engine


class Person(BaseModel):
    name: str = Field(max_length=40)
    age: int = Field(ge=0, le=150)


PROMPT = "Give the name and the age as JSON: Ada Lovelace is 36 years old."

with Engine("HuggingFaceTB/SmolLM2-360M-Instruct", quantization="q8") as engine:
    schema = Person.model_json_schema()
    reply = engine.chat.completions.create(
        messages=[{"role": "user", "content": PROMPT}],
        response_format={"type": "json_schema", "json_schema": {"schema": schema}},
        temperature=0,
    )

print(repr(Person.model_validate_json(reply.choices[0].message.content)))
