import tracemalloc

import jinja2
import pytest

from tokenmill.text.sandbox import SandboxedTemplate

START = "{% set ns = namespace(x='ab', kept=[]) %}{% set long = 'a' * 999999 %}"


def repeated(body, turns=99):
    return f"{{% for i in range({turns}) %}}{body}{{% endfor %}}"


SHARED = repeated("{% set ns.x = [ns.x, ns.x, long] %}", 40)
GREEDY = [
    repeated("{% set ns.x = ns.x + ns.x %}"),
    repeated("{% set ns.x = ns.x ~ ns.x %}"),
    repeated("{% set ns.x %}{{ ns.x }}{{ ns.x }}{% endset %}"),
    repeated("{% set ns.kept = ns.kept + ns.kept + [1] %}"),
    repeated("{{ long }}", 9999),
    repeated("{% set _ = ns.kept.append(long.upper()) %}", 9999),
    repeated("{% set ns.kept = [ns.kept, long[i:]] %}", 9999),
    "{% macro m(n) %}{{ m(n - 1) ~ m(n - 1) if n else long }}{% endmacro %}{{ m(40) }}",
    *(SHARED + use for use in ("{{ ns.x }}", "{{ ns }}", "{{ ns.x | tojson }}", "{{ ns.x ~ 1 }}")),
    SHARED + "{{ raise_exception(ns.x) }}",
    "{{ 'a' | center(10**9) }}",
    "{{ 'a'.ljust(1000000000) }}",
    "{{ '%1000000000d' % 1 }}",
    "{{ '%*d' | format(10**9, 1) }}",
    "{{ '{:{}}'.format(1, 10**9) }}",
    "{{ long.replace('a', long) }}",
    "{{ long | replace('', long) }}",
    "{{ long.join(long) }}",
    "{{ range(9999) | map('string') | join(long) }}",
    "{{ range(9999) | map('center', 999999) | list | length }}",
    "{{ ('\n' * 9999) | indent(999999, blank=true) }}",
    "{{ [[1]] | tojson(indent=10**9) }}",
    "{{ [1] | batch(10**9, 0) | list }}",
]


@pytest.mark.parametrize("source", GREEDY)
def test_a_template_cannot_take_much_memory(source):
    tracemalloc.start()
    try:
        with pytest.raises(jinja2.TemplateError, match="too long"):
            SandboxedTemplate(START + source).render({})
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


def test_a_text_may_grow_turn_by_turn_and_with_the_conversation():
    source = "{% for m in messages %}{% set ns.x = ns.x + m | trim %}{% endfor %}{{ ns.x }}"
    messages = ["b" * 1_000_000] * 20
    rendered = SandboxedTemplate(START + source).render({"messages": messages})
    assert rendered == "ab" + "".join(messages)
