"""The delimiter that a thinking budget forces suits the grammar and the parser of each template."""

import pytest

from tests.text.test_real_templates import SOURCES, TOOLS, bench_of


@pytest.mark.slow
def test_thoughts_can_be_closed_in_mid_sentence():
    benches = {bench_of(name).chat_template.reasoning: bench_of(name) for name in SOURCES}
    assert len(benches) > 8
    for reasoning, bench in benches.items():
        form = bench.form("open", TOOLS)
        opens = "".join(form.answer.opens[:1])
        reply = f"Let me{reasoning.close}{opens}Yes"
        assert bench.allows(form, reply), reply
        assert bench.read(form, reply) == ("Let me", "Yes", []), reply
