"""Reads a batch file row by row: OpenAI's batch lines, or plain prompts in JSONL or CSV."""

import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import IO, Any

from tokenmill.api.openai.schema import ChatBody, CompletionBody, EmbeddingBody
from tokenmill.batch.rows import BatchFileError, InputRow, Json, canonical_url
from tokenmill.contracts import limits
from tokenmill.contracts.errors import BadRequestError
from tokenmill.frontend.validation import check_nesting
from tokenmill.text.tokenizer import repair

PROMPT_FIELDS = ("prompt", "messages", "input", "text")
_ID_FIELDS = ("custom_id", "id")
# A data set's columns of these names are about its rows, and are not meant as options.
_NOT_OPTIONS = {"user", "priority", "request_id", "stream_options", "extra_body"}
_OPTIONS = {
    name for body in (ChatBody, CompletionBody, EmbeddingBody) for name in body.__annotations__
}.union(["system"]).difference(_NOT_OPTIONS, PROMPT_FIELDS)
# In a CSV file these are taken as they stand. The other options are written as JSON.
_TEXT_OPTIONS = {"system", "model", "suffix", "cache_salt", "reasoning_budget_message"}
_FRACTIONS = {name for name in _OPTIONS if name.endswith(("temperature", "_p", "_penalty"))}

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_CSV_SUFFIXES = (".csv", ".tsv")
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_LONGEST_ID = 512
_MOST_NAMES_NOTED = 20
# Python's `surrogateescape` keeps each byte that is not UTF-8 as one of these.
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
_EMPTY_PROMPT = "Its prompt is empty."
_NOT_UTF8 = "It is not valid UTF-8. Save the file as UTF-8."

Lines = Iterator[tuple[int, str]]


class RowReader:
    """A row that cannot be read has a `problem`. A file that cannot raises BatchFileError."""

    def __init__(
        self, path: Path, name: str, prompt_field: str | None = None, advice: str = ""
    ) -> None:
        """The suffix of `name` says whether it is JSONL or CSV. Without one, the content does.

        `advice` ends a message that the prompt's field is missing or ambiguous.
        """
        self._advice = advice
        self._path = path
        self._suffix = PurePath(name).suffix.lower()
        self._prompt_fields = PROMPT_FIELDS if prompt_field is None else (_key(prompt_field),)
        self._rows = 0
        self.options: set[str] = set()
        """The fields of plain rows that were taken as options."""
        self.ignored: set[str] = set()
        """Some of the fields that have no effect."""

    def __iter__(self) -> Iterator[InputRow]:
        with self._path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            lines = itertools.dropwhile(lambda line: not line[1].strip(), _lines_of(file))
            if (first := next(lines, None)) is not None:
                start = first[1].strip()
                if "\0" in start or start.startswith("PK\3\4"):
                    raise BatchFileError(
                        "holds NUL bytes, as UTF-16 and binary files do. "
                        "Save it as JSONL or CSV, in UTF-8."
                    )
                is_json = self._suffix in _JSON_SUFFIXES or (
                    self._suffix not in _CSV_SUFFIXES and start.startswith(("{", "["))
                )
                read = self._json_rows if is_json else self._csv_rows
                yield from read(itertools.chain([first], lines))
        if not self._rows:
            raise BatchFileError("has no rows.")

    def _json_rows(self, lines: Lines) -> Iterator[InputRow]:
        for line, text in lines:
            # Files that were joined have a byte-order mark at each seam.
            if not (text := text.lstrip("\ufeff").strip()):
                continue
            if not self._rows and (text == "{" or re.match(r"\[\s*(\{(?!\s*\"role\")|\"|$)", text)):
                raise BatchFileError(
                    "is one JSON value, and not JSONL. Write each row on a line of its own, "
                    "without an array around them."
                )
            self._rows += 1
            try:
                yield self._row(line, _parsed(text))
            except BadRequestError as error:
                yield InputRow(line, str(self._rows), problem=str(error))

    def _csv_rows(self, lines: Lines) -> Iterator[InputRow]:
        header_line, header = next(lines)
        if header.lower().startswith("sep="):  # Excel's way to name the delimiter.
            header_line, header = next(lines, (header_line, ""))
        delimiter, names = self._columns(header_line, header)
        csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_BODY_BYTES))
        texts = (text for _, text in lines)
        reader = csv.reader(texts, delimiter=delimiter, strict=True, skipinitialspace=True)
        while True:
            line, problem = header_line + reader.line_num + 1, ""
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                problem = f"Its quotes are not balanced ({error}). Write a quote in a text twice."
                if header_line + reader.line_num > line:  # It has swallowed further rows.
                    raise BatchFileError(f"cannot be read from line {line}. {problem}") from None
            if problem or any(cell.strip() for cell in cells):
                self._rows += 1
                try:
                    if problem:
                        raise BadRequestError(problem)
                    yield self._row(line, self._fields_of(names, cells, delimiter))
                except BadRequestError as error:
                    yield InputRow(line, str(self._rows), problem=str(error))

    def _columns(self, line: int, header: str) -> tuple[str, list[str]]:
        """The delimiter is the one with which the header has a column for the prompt."""
        for delimiter in _DELIMITERS:
            try:
                cells = next(csv.reader([header], delimiter=delimiter, skipinitialspace=True), [])
            except csv.Error:
                continue
            names = list(map(_key, cells))
            if not (prompts := [name for name in names if name in self._prompt_fields]):
                continue
            used = [name for name in names if name in (*prompts, *_ID_FIELDS) or name in _OPTIONS]
            if repeated := [name for name in set(used) if used.count(name) > 1]:
                raise BatchFileError(f"has the column {min(repeated)} twice.")
            if len(prompts) > 1:
                raise BatchFileError(f"has {self._several(prompts)}")
            # With one column, a spreadsheet may leave a text's commas unquoted.
            return delimiter if len(names) > 1 else _NO_DELIMITER, names
        raise BatchFileError(
            f"must start with a header that has the column {' or '.join(self._prompt_fields)}, but "
            f"line {line} is {header.strip()[:100]!r}.{self._advice}"
        )

    def _fields_of(self, names: list[str], cells: list[str], delimiter: str) -> Json:
        if any(map(_STRAY_BYTE.search, cells)):
            raise BadRequestError(_NOT_UTF8)
        if any(cell.strip() for cell in cells[len(names) :]):
            raise BadRequestError(
                f"It has {len(cells)} cells, and the header has {len(names)}. "
                f"Put a text with {delimiter!r} in quotes."
            )
        fields: Json = {}
        for name, cell in zip(names, cells, strict=False):
            if not cell.strip():
                continue
            is_text = name in _TEXT_OPTIONS or name in self._prompt_fields or name not in _OPTIONS
            if name in _ID_FIELDS and name not in self._prompt_fields:
                cell = cell.strip()
            fields[name] = cell if is_text and name != "messages" else _cell_value(name, cell)
        if fields.keys().isdisjoint(self._prompt_fields):
            fields[self._prompt_fields[0]] = ""  # The header has the column, so its cell is blank.
        return fields

    def _row(self, line: int, value: Any) -> InputRow:
        if isinstance(value, str | list):
            value = {self._prompt_fields[0]: value}
        if not isinstance(value, dict):
            raise BadRequestError("A row must be a JSON object or a string.")
        fields = {_key(name): one for name, one in value.items() if one is not None}
        custom_id = str(self._rows)
        try:
            custom_id = self._take_id(fields) or custom_id
            if isinstance(fields.get("body"), dict) or fields.keys() >= {"url", "method"}:
                return InputRow(line, custom_id, *self._openai_request(fields))
            return InputRow(line, custom_id, body=self._plain_body(fields))
        except BadRequestError as error:
            return InputRow(line, custom_id, problem=str(error))

    def _take_id(self, fields: Json) -> str | None:
        for name in _ID_FIELDS:
            if name in fields and name not in self._prompt_fields:
                given = fields.pop(name)
                if type(given) not in (str, int) or len(str(given)) > _LONGEST_ID:
                    problem = f" must be an integer, or a string of up to {_LONGEST_ID} characters."
                    raise BadRequestError.at(name, problem)
                return str(given)
        return None

    def _openai_request(self, fields: Json) -> tuple[str, Json]:
        if str(fields.pop("method", "POST")).strip().upper() != "POST":
            raise BadRequestError("method must be POST.")
        url, body = fields.pop("url", None), fields.pop("body", None)
        if not isinstance(url, str) or len(url) > _LONGEST_ID:
            raise BadRequestError("url must name an endpoint, such as /v1/chat/completions.")
        if not isinstance(body, dict):
            raise BadRequestError("body must be a JSON object.")
        self._note_ignored(fields)
        return canonical_url(url), {name: one for name, one in body.items() if one is not None}

    def _plain_body(self, fields: Json) -> Json:
        found = [name for name in self._prompt_fields if name in fields]
        if len(found) > 1:
            raise BadRequestError(f"It has {self._several(found)}")
        prompt = fields.pop(found[0]) if found else None
        if prompt == "":
            raise BadRequestError(_EMPTY_PROMPT)
        if prompt is None:
            raise BadRequestError(f"It has no {' or '.join(self._prompt_fields)}.{self._advice}")
        options = {name: value for name, value in fields.items() if name in _OPTIONS}
        self.options.update(options)
        self._note_ignored(fields.keys() - options.keys())
        is_chat = found == ["messages"] or _is_conversation(prompt)
        return {"messages" if is_chat else "prompt": prompt, **options}

    def _several(self, prompts: list[str]) -> str:
        return f"both {' and '.join(prompts)}, and only one can be the prompt.{self._advice}"

    def _note_ignored(self, names: Iterable[str]) -> None:
        for name in names:
            if name and len(self.ignored) < _MOST_NAMES_NOTED:
                self.ignored.add(name[:64])


def _lines_of(file: IO[str]) -> Lines:
    for number in itertools.count(1):
        if not (text := file.readline(limits.MAX_BODY_BYTES + 1)):
            return
        if len(text) > limits.MAX_BODY_BYTES:
            limit = limits.MAX_BODY_BYTES
            raise BatchFileError(f"has over {limit} characters in line {number}.")
        yield number, text


def _key(name: str) -> str:
    """A field's name as we spell it. A spreadsheet may have `Max Tokens`."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _is_conversation(prompt: object) -> bool:
    return isinstance(prompt, list) and any(
        isinstance(item, Mapping) and "role" in item for item in prompt
    )


def _parsed(text: str) -> Any:
    """Half a surrogate pair becomes U+FFFD, as in the server's bodies."""
    if _STRAY_BYTE.search(text):
        raise BadRequestError(_NOT_UTF8)
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise BadRequestError(f"It is not valid JSON: {error.msg}, column {error.colno}.") from None
    except ValueError:
        raise BadRequestError("It has a number with too many digits.") from None
    except RecursionError:
        raise BadRequestError("It is nested too deeply.") from None
    if text.count("[") + text.count("{") > limits.MAX_NESTING:
        check_nesting(value, ("The row",))
    if "\\ud" in text or "\\uD" in text:
        value = json.loads(repair(json.dumps(value, ensure_ascii=False)))
    return value


def _cell_value(name: str, cell: str) -> Any:
    """An option's value. What is not JSON stays text, which validation accepts or refuses."""
    text = cell.strip()
    if name == "stop" and not text.startswith("["):
        return cell
    may_be_thousands = name not in _FRACTIONS and re.fullmatch(r"[1-9]\d{0,2}(\.000)+", text)
    if may_be_thousands or re.fullmatch(r"-?[\d.]+,[\d,.]+", text):
        problem = f" is {text}, which is ambiguous. Write a number as 0.5 or 1000."
        raise BadRequestError.at(name, problem)
    try:
        return _parsed(text.lower() if text.lower() in ("true", "false") else text)
    except BadRequestError:
        return text
