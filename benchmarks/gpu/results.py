"""The output folder: results.jsonl, which grows as results come, and report.md, made from it."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

OUTCOMES = "Tasks"


@dataclass(frozen=True)
class Results:
    folder: Path

    def add(self, task: str, table: str, row: Mapping[str, Any]) -> None:
        """One append for each row, so that several processes may write and any may be killed."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / "results.jsonl").open("a") as file:
            file.write(json.dumps({"task": task, "table": table, "row": row}) + "\n")

    def start(self, task: str) -> None:
        """The task's earlier rows no longer count."""
        self.add(task, OUTCOMES, {"Task": task, "Outcome": "started"})

    def tables(self) -> dict[str, list[dict[str, Any]]]:
        entries: list[dict[str, Any]] = []
        for line in (self.folder / "results.jsonl").read_text().splitlines():
            with suppress(json.JSONDecodeError):  # cut short by a full disk
                entry = json.loads(line)
                if entry["table"] == OUTCOMES and entry["row"]["Outcome"] == "started":
                    entries = [e for e in entries if e["task"] != entry["task"]]
                elif entry["table"] == OUTCOMES:
                    key = (entry["task"], OUTCOMES)
                    entries = [e for e in entries if (e["task"], e["table"]) != key]
                if entry not in entries:
                    entries.append(entry)
        tables: dict[str, list[dict[str, Any]]] = {}
        for entry in sorted(entries, key=lambda entry: entry["table"] == OUTCOMES):
            tables.setdefault(entry["table"], []).append(entry["row"])
        return tables

    def outcomes(self) -> dict[str, str]:
        return {row["Task"]: row["Outcome"] for row in self.tables().get(OUTCOMES, ())}

    def write_report(self) -> str:
        lines = []
        for title, rows in self.tables().items():
            columns = list(dict.fromkeys(name for row in rows for name in row))
            lines += [f"## {title}", "", f"| {' | '.join(columns)} |", "|---" * len(columns) + "|"]
            lines += [f"| {' | '.join(_cell(row.get(n)) for n in columns)} |" for row in rows]
            lines.append("")
        report = "\n".join(lines)
        (self.folder / "report.md").write_text(report)
        return report


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if value >= 1000 else f"{value:.3g}"
    return "" if value is None else " ".join(str(value).replace("|", "/").split())
