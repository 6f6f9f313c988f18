import json

import pytest

from tokenmill.batch.index import RowIndex
from tokenmill.batch.reading import RowReader
from tokenmill.batch.rows import CHAT_URL, COMPLETIONS_URL, EMBEDDINGS_URL, BatchFileError
from tokenmill.contracts.errors import BadRequestError

CLEAN = [("a", {"prompt": "Hello, you", "max_tokens": 3}), ("b", {"prompt": 'Say "é"\nnow'})]


@pytest.fixture
def read(tmp_path):
    def read(content, name="rows.jsonl", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(RowReader(path, name, **options))

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'id,prompt,max_tokens\na,"Hello, you",3\nb,"Say ""é""\nnow",\n'),
        (
            "A.CSV",
            '\ufeff\r\nID;Prompt;Max Tokens\r\na;Hello, you;3\r\n;;\r\nb;"Say ""é""\r\nnow";',
        ),
        (
            "a.csv",
            'sep=;\nmax_tokens;label;prompt;custom_id\n3;x;Hello, you;a\n;;"Say ""é""\nnow";b',
        ),
        ("a.tsv", 'id\ttext\tmax_tokens\t\ra\tHello, you\t3\t\rb\t"Say ""é""\rnow"\r'),
        ("piped", 'id, prompt, max_tokens\na , "Hello, you", 3\n\nb, "Say ""é""\nnow"\n'),
        (
            "piped",
            '\ufeff{"ID": "a", "Prompt": "Hello, you", "max_tokens": 3}\r\n \r\n'
            '\ufeff{"custom_id": "b", "input": "Say \\"\\u00e9\\"\\nnow", "seed": null}',
        ),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_rows(read, name, content):
    assert [(row.custom_id, row.body) for row in read(content, name)] == CLEAN


def test_one_column_keeps_its_commas_and_rows_are_numbered(read):
    rows = read('prompt\nHello, you; all\n\n"a, b"\n007\n', "a.csv")
    assert [(row.custom_id, row.line, row.body["prompt"]) for row in rows] == [
        ("1", 2, "Hello, you; all"),
        ("2", 4, "a, b"),
        ("3", 5, "007"),
    ]


def test_a_bad_row_has_its_problem_and_spares_the_others(read):
    lines = {
        b'"fine"': "",
        b'{"prompt": "cut': "not valid JSON",
        b'{"prompt": "caf\xe9"}': "not valid UTF-8",
        b"7": "must be a JSON object",
        b'{"question": "a"}': "no prompt or messages",
        b'{"prompt": "a", "input": "b"}': "both prompt and input",
        b'{"id": [], "prompt": "a"}': "id must be",
        b'{"method": "GET", "url": "/v1/embeddings", "body": {}}': "must be POST",
        b'{"body": {}}': "url must name",
        b'{"prompt": ' + b"[" * 200 + b"]" * 200 + b"}": "nested",
        b'{"prompt": ' + b"[" * 100_000: "nested",
        b'{"prompt": "\\ud83d"}': "",
    }
    rows = read(b"\n".join(lines))
    assert [row.line for row in rows] == list(range(1, len(lines) + 1))
    for row, expected in zip(rows, lines.values(), strict=True):
        assert expected in row.problem if expected else not row.problem
    assert rows[-1].body == {"prompt": "\ufffd"}


def test_bad_rows_of_a_table(read):
    rows = read('prompt,max_tokens\na,b,3\n"a"b,3\n,3\na,1.000\nfine,1\n', "a.csv")
    expected = ["3 cells", "quotes are not balanced", "prompt is empty", "ambiguous"]
    assert all(part in row.problem for part, row in zip(expected, rows, strict=False))
    assert (rows[4].line, rows[4].body) == (6, {"prompt": "fine", "max_tokens": 1})


def test_numbers_in_a_table(read):
    comma, point = read("prompt;temperature;ignore_eos\na;0,5;\nb;1.000;TRUE\n", "a.csv")
    assert "temperature is 0,5, which is ambiguous" in comma.problem
    assert point.body == {"prompt": "b", "temperature": 1, "ignore_eos": True}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", " \n", "has no rows"),
        ("a.csv", "prompt\n", "has no rows"),
        ("a.jsonl", '"a"\n'.encode("utf-16"), "UTF-16"),
        ("a.json", '[{"prompt": "a"}, {"prompt": "b"}]', "not JSONL"),
        ("a.json", '["a", "b"]', "not JSONL"),
        ("a.jsonl", '{\n  "prompt": "a"\n}', "not JSONL"),
        ("a.csv", "My prompts\nprompt\na\n", "line 1 is 'My prompts'"),
        ("a.csv", "prompt,text\na,b\n", "both prompt and text"),
        ("a.csv", "prompt,Prompt\na,b\n", "column prompt twice"),
        ("a.csv", 'id,prompt\n1,a\n2,"b\n3,c\n', "from line 3"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(read, name, content, cause):
    with pytest.raises(BatchFileError, match=cause):
        read(content, name)


def test_a_plain_row_becomes_the_body_of_each_endpoint(read):
    plain, guided = read(
        "Question,text,system\nWhy?,x,\nHow?,y,Be brief\n", "a.csv", prompt_field="question"
    )
    assert plain.body_for(COMPLETIONS_URL) == {"prompt": "Why?"}
    assert plain.body_for(EMBEDDINGS_URL) == {"input": "Why?"}
    assert guided.body_for(CHAT_URL) == {
        "messages": [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "How?"}]
    }
    with pytest.raises(BadRequestError, match="system needs the endpoint"):
        guided.body_for(COMPLETIONS_URL)


def test_the_index_sorts_by_prompt_and_refuses_a_repeated_id(read):
    schema = {"properties": {"z": {}, "a": {}}}
    rows = [
        {"id": 1, "max_tokens": 9, "prompt": "doc A, why?", "response_format": schema},
        {"id": 2, "max_tokens": 5, "prompt": "doc B, how?"},
        {"id": 3, "max_tokens": 1, "prompt": "doc A, how?"},
        {"id": "2", "prompt": "doc C"},
    ]
    index = RowIndex()
    for row in read("\n".join(map(json.dumps, rows))):
        index.add(row)
    repeated, *others = index.pending()
    index.close()
    assert (repeated.line, repeated.problem) == (4, 'Line 2 has the id "2" too.')
    assert [row.custom_id for row in others] == ["3", "1", "2"]
    assert list(others[1].body["response_format"]["properties"]) == ["z", "a"]
