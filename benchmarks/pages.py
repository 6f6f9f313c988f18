"""Writes the benchmarks' results between the markers of docs/performance.md and README.md."""

import json
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from benchmarks import chart
from benchmarks.sections import SECTIONS
from benchmarks.tables import Record, as_markdown

PAGE, README = Path("docs/performance.md"), Path("README.md")
CHART, RESULTS = Path("docs/performance.svg"), Path("benchmarks/results.json")
_BLOCK = re.compile(r"(<!-- figures: ([\w-]+) -->\n).*?(<!-- end of figures -->)", re.DOTALL)
_NOT_MEASURED = "*The present figures do not include this benchmark.*"
_RATE_SECTIONS = ("llama-cpp", "shapes")
_HEADLINE_SECTIONS = (*_RATE_SECTIONS, "transcription", "loading")

Result = dict[str, Any]
"""A section's machine, commit, date, outcome, seconds and records."""


def saved_results(root: Path) -> dict[str, Result]:
    path = root / RESULTS
    return json.loads(path.read_text("utf-8")) if path.exists() else {}


def write(root: Path, results: Mapping[str, Result]) -> None:
    (root / RESULTS).parent.mkdir(exist_ok=True)
    (root / RESULTS).write_text(json.dumps(results, indent=1) + "\n", "utf-8")
    for path, text in texts(root, results).items():
        (root / path).write_text(text, "utf-8")
    if rows := _rate_rows(results):
        chart.save(rows, root / CHART)
    else:
        (root / CHART).unlink(missing_ok=True)


def texts(root: Path, results: Mapping[str, Result]) -> dict[Path, str]:
    """What the two pages should hold."""
    blocks = {name: _section(results.get(name)) for name in SECTIONS}
    blocks["run"] = _origin(results)
    picture = f"![The rates of these tables, beside the memory limit]({CHART.name})"
    blocks["chart"] = picture if _rate_rows(results) else _NOT_MEASURED
    return {
        PAGE: _filled(root / PAGE, blocks),
        README: _filled(root / README, {"headlines": _headlines(results)}),
    }


def _filled(path: Path, blocks: Mapping[str, str]) -> str:
    text = path.read_text("utf-8")
    if unpaired := {name for _, name, _ in _BLOCK.findall(text)} ^ blocks.keys():
        raise ValueError(f"{path} has missing or unknown markers: {', '.join(sorted(unpaired))}")
    return _BLOCK.sub(lambda found: f"{found[1]}\n{blocks[found[2]]}\n\n{found[3]}", text)


def _section(result: Result | None) -> str:
    if result is None:
        return _NOT_MEASURED
    records = [record for record in result["records"] if "peer" not in record]
    if result["outcome"] != "finished":
        records.append({"note": f"**This benchmark {result['outcome']}, so figures are missing.**"})
    return _markdown(records)


def _origin(results: Mapping[str, Result]) -> str:
    """Names the sections that come from another machine, commit or day than most do."""
    if not results:
        return "*Nothing has been measured yet.*"
    runs = defaultdict(list)
    for name, result in results.items():
        runs[result["machine"], result["commit"], result["date"]].append(name)
    (machine, commit, date), *others = sorted(runs, key=lambda run: -len(runs[run]))
    lines = [f"**Machine:** {machine}.", f"**Build:** commit {commit}, measured on {date}."]
    peers = {
        f"{one['peer']} ({one['version']})": None for one in _records(results, results, "peer")
    }
    if peers:
        lines.append(f"**Peers:** {', '.join(peers)}.")
    for run in others:
        where = "the same machine" if run[0] == machine else run[0]
        names = ", ".join(f"`{name}`" for name in runs[run])
        lines.append(f"**Measured apart:** {names}, at commit {run[1]}, on {run[2]}, on {where}.")
    return "\n".join(textwrap.fill(f"- {line}", 120, subsequent_indent="  ") for line in lines)


def _headlines(results: Mapping[str, Result]) -> str:
    rows = [{"cells": row["headline"]} for row in _records(results, _HEADLINE_SECTIONS, "headline")]
    if not rows:
        return "*Nothing has been measured yet.*"
    columns = ["Work", "tokenmill", "Best peer", "Times as fast", "Target"]
    machines = {results[name]["machine"] for name in _HEADLINE_SECTIONS if name in results}
    sentences = [f"Measured on {' and '.join(sorted(machines))}."]
    if rates := _rate_rows(results):
        missed = sum("missed" in row["target"] for row in rates)
        worst, best = (pick(rates, key=lambda row: row["lead"]) for pick in (min, max))
        sentences.append(
            f"Over all {len(rates)} rows of prefill and decoding, tokenmill is {worst['lead']:.2f} "
            f"to {best['lead']:.2f} times as fast as the best peer, "
            f"and misses its target in {missed}."
        )
    for name in _HEADLINE_SECTIONS:
        if name in results and results[name]["outcome"] != "finished":
            sentences.append(f"The benchmark `{name}` {results[name]['outcome']}.")
    note = textwrap.fill(" ".join(sentences), 120)
    return _markdown([{"columns": columns}, *rows, {"note": note}])


def _rate_rows(results: Mapping[str, Result]) -> list[Record]:
    return _records(results, _RATE_SECTIONS, "rates")


def _records(results: Mapping[str, Result], names: Iterable[str], key: str) -> list[Record]:
    found = (results[name]["records"] for name in names if name in results)
    return [record for records in found for record in records if record.get(key)]


def _markdown(records: Iterable[Record]) -> str:
    return "\n".join(map(as_markdown, records)).strip()
