"""Tasks for a coding agent: the same kind of change to different files, over several turns."""

from dataclasses import dataclass

SYSTEM = (
    "You are a coding agent in a Python repository. The user gives you tasks and the output of "
    "tools. Answer with code in a fenced block, and no explanation."
)


@dataclass(frozen=True)
class Task:
    """Adds a method to a class that stores one kind of record."""

    record: str
    fields: tuple[str, str]
    store: str

    @property
    def turns(self) -> list[tuple[str, int]]:
        """What the user says, each with the most tokens of the reply."""
        record, (key, _) = self.record, self.fields
        edit = (
            f"$ cat app/{record}s.py\n```python\n{self._source}```\n"
            f"Add a method `remove` that deletes the {record} with a given {key}, and raises "
            "KeyError if there is none. Give the whole class."
        )
        test = f"Saved. Now write a unittest test case for `{self.store}.remove`, using sqlite3."
        commit = "$ python -m unittest\nOK\nGive the git commands that commit both files."
        return [(edit, 200), (test, 120), (commit, 40)]

    @property
    def _source(self) -> str:
        record, (key, value) = self.record, self.fields
        return f"""class {self.store}:
    def __init__(self, db):
        self.db = db

    def add(self, {key}, {value}):
        self.db.execute("INSERT INTO {record}s VALUES (?, ?)", ({key}, {value}))
        self.db.commit()
"""


FIRST_TASK = Task("user", ("email", "name"), "UserStore")
SECOND_TASK = Task("invoice", ("number", "amount"), "InvoiceLedger")
