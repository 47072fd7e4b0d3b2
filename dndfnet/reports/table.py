"""A table, and its forms. In each of them a user's text stays text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress, zip_longest
from typing import Any, NamedTuple


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


class Spread(NamedTuple):
    mean: float
    deviation: float | None  # over seeds, if there are several


Cell = str | int | float | Estimate | Spread | None


def display(cell: Cell) -> str:
    if isinstance(cell, Estimate):
        return f"{cell.value:z.2f} ({cell.low:z.2f} to {cell.high:z.2f})"
    if isinstance(cell, Spread):
        return " ± ".join(f"{number:.2f}" for number in cell if number is not None)
    if isinstance(cell, float):
        return f"{cell:z.2f}" if cell == 0 or abs(cell) >= 0.1 else f"{cell:.2g}"
    if isinstance(cell, int):
        return f"{cell:,}"
    return re.sub(r"[\x00-\x1f\x7f]", " ", cell or "")


def time_unit(hours: Iterable[float]) -> tuple[str, int]:
    """The name of the unit that suits these times, and how many of it make an hour."""
    longest = max(hours)
    if longest >= 2:
        return "hours", 1
    if longest * 60 >= 2:
        return "minutes", 60
    return "seconds", 3600


@dataclass
class Table:
    """A column that is blank throughout is left out. A short row's last cell spans the rest."""

    name: str  # of its files
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    note: str = ""
    is_narrow: bool = False  # its LaTeX is for one column of a paper, and not for the page
    caption: str = ""  # for its LaTeX, which then has a label too; shorter than the note

    def __post_init__(self) -> None:
        used = [any(cell not in (None, "") for cell in cells) for cells in self._by_column]
        self.columns = list(compress(self.columns, used))
        self.rows = [list(compress(row, used)) for row in self.rows]

    @property
    def _full_rows(self) -> list[list[Cell]]:
        """The rows, with a short one's last cell repeated in each column that it spans."""
        return [[*row, *[row[-1]] * (len(self.columns) - len(row))] for row in self.rows]

    @property
    def _by_column(self) -> list[tuple[Cell, ...]]:
        return list(zip(*self._full_rows, strict=True))

    @property
    def numeric(self) -> list[bool]:
        return [not any(isinstance(cell, str) for cell in cells) for cells in self._by_column]

    def records(self) -> list[dict[str, Any]]:
        """One plain value a key: an estimate becomes three, and a spread two."""
        records: list[dict[str, Any]] = [{} for _ in self.rows]
        for column, cells in zip(self.columns, self._by_column, strict=True):
            keys = [column]
            if any(isinstance(cell, Estimate) for cell in cells):
                keys += [f"{column} low", f"{column} high"]
            elif any(isinstance(cell, Spread) for cell in cells):
                keys += [f"{column.removesuffix(' error')} SD"]
            for record, cell in zip(records, cells, strict=True):
                record.update(zip_longest(keys, cell if isinstance(cell, tuple) else [cell]))
        return records

    def text(self) -> str:
        lines = [self.columns, *([display(cell) for cell in row] for row in self._full_rows)]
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
        return csv_lines([records[0].keys(), *(record.values() for record in records)])

    def markdown_rows(self) -> list[str]:
        def line(cells: Sequence[Cell]) -> str:
            return f"| {' | '.join(markdown_text(display(cell)) for cell in cells)} |"

        rule = "|".join("---:" if right else "---" for right in self.numeric)
        return [line(self.columns), f"|{rule}|", *map(line, self._full_rows)]

    def markdown(self) -> str:
        lines = [f"## {self.title}", "", *self.markdown_rows(), "", markdown_text(self.note)]
        return "\n".join(lines).rstrip() + "\n"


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
