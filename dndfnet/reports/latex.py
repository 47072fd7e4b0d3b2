"""A table as LaTeX that needs no package, folded until it fits a column or a page."""

import re
import textwrap
from collections.abc import Sequence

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
        height = sum(_height(row, widths, stacked) for row in table.rows)
        return max(sum(widths), room), height

    # Whether an interval or a deviation goes below its number.
    stacked = misfit(stacked=True) < misfit(stacked=False)
    widths = _widths(table, room, stacked)
    sides = ["r" if right else "l" for right in table.numeric]

    def line(cells: Sequence[Cell]) -> str:
        texts = [
            _cell(_lines(cell, width, stacked), side)
            for cell, width, side in zip(cells, widths, sides, strict=False)
        ]
        span = len(widths) - len(cells) + 1
        if span > 1:
            texts[-1] = rf"\multicolumn{{{span}}}{{c}}{{{_cell(_lines(cells[-1], room), 'c')}}}"
        return " & ".join(texts) + r" \\"

    lines = [
        rf"\begin{{tabular}}{{@{{}}{''.join(sides)}@{{}}}}",
        r"\hline",
        line(table.columns),
        r"\hline",
        *(line(row) for row in table.rows),
        r"\hline",
        r"\end{tabular}",
    ]
    tabular = _SMALL + "\n".join(lines) + "}\n"
    if not table.caption:
        return tabular
    return _with_caption(table, tabular, centimetres=7.8 if table.is_narrow else 15.8)


def _with_caption(table: Table, tabular: str, centimetres: float) -> str:
    """A minipage and not a float, so that the file goes inside a float of the user's or outside."""
    width = rf"\ifdim\linewidth>{centimetres}cm {centimetres}cm\else\linewidth\fi"
    caption = display(table.caption).translate(_ESCAPES)
    lines = [
        rf"\noindent\begin{{minipage}}{{{width}}}\centering",
        r"\expandafter\def\csname @captype\endcsname{table}",  # which \caption needs
        rf"\caption{{{caption}}}\label{{tab:{table.name}}}\smallskip",
        tabular + r"\end{minipage}",
    ]
    return "\n".join(lines) + "\n"


def _height(row: Sequence[Cell], widths: Sequence[int], stacked: bool) -> int:
    return max(len(_lines(cell, width, stacked)) for cell, width in zip(row, widths, strict=False))


def _widths(table: Table, room: int, stacked: bool) -> list[int]:
    """Gives each column's width. Headings wrap to their cells, and then the widest text wraps."""
    columns = range(len(table.columns))
    widths = [_natural_width(table, column, stacked) for column in columns]
    of_text = [column for column in columns if not table.numeric[column]]
    while of_text and sum(widths) > room:
        widest = max(of_text, key=lambda column: widths[column])
        if widths[widest] <= _LEAST_TEXT:
            break
        widths[widest] -= 1
    unwrapped = [max(widths[column], _width(table.columns[column])) for column in columns]
    return unwrapped if sum(unwrapped) <= room else widths


def _natural_width(table: Table, column: int, stacked: bool) -> int:
    """The width of a column's cells and of its heading's words, without cells that span."""
    texts = [word[: 2 * _LEAST_TEXT] for word in table.columns[column].split()]
    for row in table.rows:
        is_spanned = len(row) < len(table.columns) and column >= len(row) - 1
        if not is_spanned:
            texts += _lines(row[column], None, stacked)
    return max(map(_width, texts), default=1)


def _width(text: str) -> int:
    """Points, spaces and a few letters are narrower than digits, and capitals wider."""
    narrow = len(re.findall(r"[-., ()fijlt]", text))
    wide = len(re.findall(r"[A-Z±−%#&mw]", text))
    return max(1, round(len(text) - 0.35 * narrow + 0.55 * wide))


def _lines(cell: Cell, width: int | None, stacked: bool = False) -> list[str]:
    text = display(cell)
    if isinstance(cell, str):
        letters = len(text)
        lines = [text]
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
    if len(lines) == 1:
        return text
    return rf"\begin{{tabular}}[t]{{@{{}}{side}@{{}}}}{text}\end{{tabular}}"
