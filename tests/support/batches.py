"""Batch files, and waiting for jobs."""

import json

from tests.support.faults import wait_until

ENDED = ("completed", "failed", "cancelled")


def openai_line(custom_id, url="/v1/completions", **body):
    return {"custom_id": str(custom_id), "method": "POST", "url": url, "body": body}


def as_jsonl(rows):
    return "".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows)


def parse_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def choices_of(results):
    return [(one["custom_id"], one["response"]["body"]["choices"]) for one in results]


def start_job(client, rows, endpoint="/v1/completions", name="rows.jsonl", **fields):
    file = client.files.create(file=(name, as_jsonl(rows).encode()), purpose="batch")
    return client.batches.create(
        input_file_id=file.id, endpoint=endpoint, completion_window="24h", **fields
    )


def ended(client, job_id):
    wait_until(lambda: client.batches.retrieve(job_id).status in ENDED, 120)
    return client.batches.retrieve(job_id)


def download(client, file_id):
    return parse_lines(client.files.content(file_id).text)
