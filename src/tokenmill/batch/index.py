"""A job's rows and which of them have results, on the disk so that memory does not grow.

The index is a temporary SQLite database, which goes with its process. Each start builds it anew,
and runs from it, so a change to the input file does not reach a job that is running.
"""

import json
import sqlite3
from collections.abc import Iterator
from dataclasses import replace

from tokenmill.batch.results import SavedResult, Span
from tokenmill.batch.rows import InputRow, Json

_TABLES = """
    PRAGMA journal_mode = OFF;
    PRAGMA temp_store = FILE;
    CREATE TABLE ids (custom_id TEXT PRIMARY KEY, line INTEGER) WITHOUT ROWID;
    CREATE TABLE rows (
        line INTEGER PRIMARY KEY, digest TEXT UNIQUE,
        custom_id TEXT, url TEXT, problem TEXT, model TEXT, body TEXT
    );
    CREATE TABLE results (line INTEGER PRIMARY KEY, start INTEGER, size INTEGER, failed INTEGER);
"""
# Bodies are stored with these fields first, so that sorting them joins those that start alike.
_PROMPT_ORDER = ("model", "cache_salt", "tools", "system", "messages", "prompt", "query", "input")


class RowIndex:
    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.executescript(_TABLES)
        self.total = 0

    def close(self) -> None:
        self._database.close()

    def add(self, row: InputRow) -> None:
        """A row that repeats an earlier one's id gets that as its problem."""
        run, custom_id = self._database.execute, json.dumps(row.custom_id)
        if not row.problem:
            try:
                run("INSERT INTO ids VALUES (?, ?)", (custom_id, row.line))
            except sqlite3.IntegrityError:
                (first,) = run("SELECT line FROM ids WHERE custom_id = ?", (custom_id,)).fetchone()
                row = replace(row, problem=f"Line {first} has the id {custom_id} too.")
        model = row.body.get("model")
        values = (
            *(row.line, row.digest, custom_id, json.dumps(row.url), json.dumps(row.problem)),
            json.dumps(model) if isinstance(model, str) else None,
            _prompt_first(row.body),
        )
        run("INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?, ?)", values)
        self.total += 1

    def models(self, most: int) -> list[str]:
        """Some of the models that the rows name."""
        query = "SELECT DISTINCT model FROM rows WHERE model IS NOT NULL LIMIT ?"
        return [json.loads(name) for (name,) in self._database.execute(query, (most,))]

    def urls(self, most: int) -> list[str]:
        query = """SELECT DISTINCT url FROM rows WHERE problem = '""' LIMIT ?"""
        return [json.loads(url) for (url,) in self._database.execute(query, (most,))]

    def add_result(self, result: SavedResult) -> bool:
        """It replaces its row's earlier result. Returns False if no row has its digest."""
        query = "INSERT OR REPLACE INTO results SELECT line, ?, ?, ? FROM rows WHERE digest = ?"
        values = (*result.span, result.has_failed, result.row_digest)
        return self._database.execute(query, values).rowcount > 0

    def count_results(self) -> int:
        return int(self._database.execute("SELECT count(*) FROM results").fetchone()[0])

    def pending(self) -> Iterator[InputRow]:
        """The rows without a result. Unreadable ones come first, and then the others by prompt."""
        query = """
            SELECT line, custom_id, url, body, problem FROM rows
            WHERE line NOT IN (SELECT line FROM results) ORDER BY problem = '""', url, body, line
        """
        for line, *fields in self._database.execute(query):
            yield InputRow(line, *map(json.loads, fields))

    def spans(self, failed: bool | None = None) -> Iterator[Span]:
        """Where the results lie, in the order of their rows. `failed` chooses one kind."""
        query = "SELECT start, size FROM results WHERE failed = coalesce(?, failed) ORDER BY line"
        return self._database.execute(query, (failed,))


def _prompt_first(body: Json) -> str:
    return json.dumps({name: body[name] for name in _PROMPT_ORDER if name in body} | body)
