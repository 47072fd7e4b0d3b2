"""A table, and its forms. In each of them a user's text stays text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


Cell = str | int | float | Estimate | None

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "★": r"$\star$",
    "×": r"$\times$",
    "[": "{[}",  # these two would be read as options of the row break before them
    "*": "{*}",
    **{special: f"\\{special}" for special in "&%$#_{}"},
}


def display(cell: Cell) -> str:
    if isinstance(cell, Estimate):
        return f"{cell.value:.2f} ({cell.low:.2f} to {cell.high:.2f})"
    if isinstance(cell, float):
        return f"{cell:.2f}" if cell == 0 or abs(cell) >= 0.1 else f"{cell:.2g}"
    if isinstance(cell, int):
        return f"{cell:,}"
    return re.sub(r"[\x00-\x1f\x7f]", " ", cell or "")


@dataclass(frozen=True)
class Table:
    name: str  # of its files
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    note: str = ""

    @property
    def numeric(self) -> list[bool]:
        return [
            not any(isinstance(row[column], str) for row in self.rows)
            for column in range(len(self.columns))
        ]

    def records(self) -> list[dict[str, Any]]:
        """One plain value a key: an estimate becomes three."""
        estimated = [
            any(isinstance(row[column], Estimate) for row in self.rows)
            for column in range(len(self.columns))
        ]
        records: list[dict[str, Any]] = [{} for _ in self.rows]
        for record, row in zip(records, self.rows, strict=True):
            for column, cell, has_interval in zip(self.columns, row, estimated, strict=True):
                record[column], *ends = cell if isinstance(cell, Estimate) else (cell, None, None)
                if has_interval:
                    record[f"{column} low"], record[f"{column} high"] = ends
        return records

    def text(self) -> str:
        lines = [self.columns, *([display(cell) for cell in row] for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join(
            "  ".join(
                cell.rjust(width) if right else cell.ljust(width)
                for cell, width, right in zip(line, widths, self.numeric, strict=True)
            ).rstrip()
            for line in lines
        )

    def csv(self) -> str:
        records = self.records()
        return csv_lines([[*records[0]], *(record.values() for record in records)])

    def markdown_rows(self) -> list[str]:
        def line(cells: Sequence[Cell]) -> str:
            return f"| {' | '.join(markdown_text(display(cell)) for cell in cells)} |"

        rule = "|".join("---:" if right else "---" for right in self.numeric)
        return [line(self.columns), f"|{rule}|", *map(line, self.rows)]

    def markdown(self) -> str:
        lines = [f"## {self.title}", "", *self.markdown_rows(), "", markdown_text(self.note)]
        return "\n".join(lines).rstrip() + "\n"

    def latex(self) -> str:
        def line(cells: Sequence[Cell]) -> str:
            texts = (display(cell).translate(str.maketrans(_LATEX)) for cell in cells)
            return " & ".join(texts) + r" \\"

        alignment = "".join("r" if right else "l" for right in self.numeric)
        opening = [rf"\begin{{tabular}}{{{alignment}}}", r"\hline", line(self.columns), r"\hline"]
        return "\n".join([*opening, *map(line, self.rows), r"\hline", r"\end{tabular}", ""])


def csv_lines(rows: Iterable[Iterable[Any]]) -> str:
    def inert(value: Any) -> Any:
        formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if formula else value

    file = io.StringIO()
    # Quoted, so that a spreadsheet that splits at semicolons finds no formula after one.
    csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(map(inert, row) for row in rows)
    return file.getvalue()


def markdown_text(text: str) -> str:
    escaped = re.sub(r"([\\`*_\[\]|~$#])", r"\\\1", display(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
