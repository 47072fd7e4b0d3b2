"""A table as LaTeX that needs no package, folded until it fits a column or a page."""

import re
import textwrap
from collections.abc import Sequence
from itertools import repeat

from dndfnet.reports.table import Cell, Estimate, Spread, Table, display

# In digits of \small type at 10 points: a column of 8 cm, and a page of 16 cm.
_COLUMN, _PAGE = 50, 98
_GAP = 2  # between columns
_LEAST_TEXT = 8  # to which a column of text is narrowed
_SMALL = r"{\small\setlength{\tabcolsep}{4pt}"

_ESCAPES = str.maketrans(
    {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "★": r"$\star$",
        "×": r"$\times$",
        "±": r"$\pm$",
        "−": "$-$",
        "√": r"$\surd$",
        "β": r"$\beta$",
        "₁": "$_1$",
        "[": "{[}",  # these two would be read as options of the row break before them
        "*": "{*}",
        **{special: f"\\{special}" for special in "&%$#_{}"},
    }
)


def latex(table: Table) -> str:
    room = (_COLUMN if table.is_narrow else _PAGE) - _GAP * (len(table.columns) - 1)

    def misfit(stacked: bool) -> tuple[int, int]:
        widths = _widths(table, room, stacked)
        heights = (max(map(len, map(_lines, row, widths, repeat(stacked)))) for row in table.rows)
        return max(sum(widths), room), sum(heights)

    stacked = min(False, True, key=misfit)  # an interval or a deviation below its number
    widths = _widths(table, room, stacked)
    sides = ["r" if right else "l" for right in table.numeric]

    def line(cells: Sequence[Cell]) -> str:
        texts = [
            _cell(_lines(cell, width, stacked), side)
            for cell, width, side in zip(cells, widths, sides, strict=False)
        ]
        if (span := len(widths) - len(cells) + 1) > 1:
            texts[-1] = rf"\multicolumn{{{span}}}{{c}}{{{_cell(_lines(cells[-1], room), 'c')}}}"
        return " & ".join(texts) + r" \\"

    lines = [
        rf"\begin{{tabular}}{{@{{}}{''.join(sides)}@{{}}}}",
        *(r"\hline", line(table.columns), r"\hline", *map(line, table.rows), r"\hline"),
        r"\end{tabular}",
    ]
    if table.has_caption:  # not \caption, so that the file goes inside a float or outside one
        width = 7.7 if table.is_narrow or sum(widths) < _COLUMN else 14
        caption = display(f"{table.title}. {table.note}").translate(_ESCAPES)
        lines = [r"\begin{tabular}{@{}c@{}}", *lines, r"\\ \noalign{\smallskip}"]
        lines += [rf"\parbox{{{width}cm}}{{\footnotesize\raggedright {caption}}}", r"\end{tabular}"]
    return _SMALL + "\n".join(lines) + "}\n"


def _widths(table: Table, room: int, stacked: bool) -> list[int]:
    """Headings wrap to their cells, and then the widest text gives way."""
    widths, texts = [], []
    for number, heading in enumerate(table.columns):
        cells = [r[number] for r in table.rows if len(r) == len(table.columns) or r[number + 1 :]]
        lines = [line for cell in cells for line in _lines(cell, None, stacked)]
        words = [word[: 2 * _LEAST_TEXT] for word in heading.split()]
        widths.append(max(map(_width, [*lines, *words]), default=1))
        texts += [] if table.numeric[number] else [number]
    spare = room - sum(widths)
    while (
        spare < 0 and texts and widths[widest := max(texts, key=widths.__getitem__)] > _LEAST_TEXT
    ):
        widths[widest], spare = widths[widest] - 1, spare + 1
    unwrapped = [max(own, _width(each)) for own, each in zip(widths, table.columns, strict=True)]
    return unwrapped if sum(unwrapped) <= room else widths


def _width(text: str) -> int:
    """Points, spaces and a few letters are narrower than digits, and capitals wider."""
    narrow, wide = len(re.findall(r"[-., ()fijlt]", text)), len(re.findall(r"[A-Z±−%#&mw]", text))
    return max(1, round(len(text) - 0.35 * narrow + 0.55 * wide))


def _lines(cell: Cell, width: int | None, stacked: bool = False) -> list[str]:
    text = display(cell)
    if isinstance(cell, str):
        letters, lines = len(text), [text]
        while width and letters > 1 and max(map(_width, lines)) > width:
            letters = min(letters - 1, 2 * width)
            # An override breaks after its key, and not inside its value.
            wrapped = textwrap.wrap(text.replace("=", "= "), letters)
            lines = [line.replace("= ", "=") for line in wrapped] or [""]
        return lines
    text = re.sub(r"(?<!e)-", "−", text)
    return text.split(" ", 1) if stacked and isinstance(cell, Estimate | Spread) else [text]


def _cell(lines: Sequence[str], side: str) -> str:
    text = r"\\".join(line.translate(_ESCAPES) for line in lines)
    return rf"\begin{{tabular}}[t]{{@{{}}{side}@{{}}}}{text}\end{{tabular}}" if lines[1:] else text
