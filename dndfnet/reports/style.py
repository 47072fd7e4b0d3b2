"""How every figure looks, and its two files."""

import io
import math
import textwrap
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from dndfnet.reports.plotting import Figure, cycler, style

# Okabe and Ito's colours, which readers with colour blindness can tell apart, and then Tol's.
COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#56b4e9", "#e69f00"),
    *("#332288", "#882255", "#999933", "#117733", "#aa4499", "#44aa99"),
)
DASHES = ("-", "--", "-.", ":")
WIDTH = 4.8  # inches
_STYLE: Any = {
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlesize": 10,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "legend.fontsize": 9,
    "legend.handlelength": 2.8,
    "lines.markersize": 3.5,
    "pdf.fonttype": 42,
    "text.parse_math": False,
}


@dataclass(frozen=True)
class Picture:
    name: str  # of its files
    caption: str
    png: bytes
    pdf: bytes
    is_wide: bool


Palette = Mapping[str, str]  # a row's label → its colour in every figure of a report
Drawing = Callable[[Palette], list[Picture]]


@contextmanager
def styled(width: float = WIDTH) -> Iterator[Figure]:
    """Yields a figure in our style. The user's matplotlibrc has no say: it may ask for LaTeX."""
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield Figure(figsize=(width, 3.3), layout="constrained")


def add_legend(figure: Figure) -> None:
    """Puts it below the axes, where it covers no curve. The figure grows to make room."""
    axes = figure.axes[0]
    # Not matplotlib's own list, which drops a name that starts with an underscore.
    named = [artist for artist in (*axes.lines, *axes.patches) if artist.get_gid()]
    characters = int(11 * figure.get_figwidth())
    labels = [textwrap.fill(str(artist.get_gid()), characters) for artist in named]
    if not labels:
        return
    columns = max(1, min(len(labels), characters // (max(map(len, labels)) + 6)))
    lines = sum(label.count("\n") + 1 for label in labels)
    figure.set_figheight(figure.get_figheight() + 0.2 * math.ceil(lines / columns))
    legend = figure.legend(named, ["."] * len(named), loc="outside lower center", ncols=columns)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)


def picture(name: str, caption: str, figure: Figure) -> Picture:
    png, pdf = io.BytesIO(), io.BytesIO()
    figure.savefig(png, format="png", dpi=170)
    figure.set_layout_engine("none")  # laying it out again would take as long as drawing
    figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})  # the same bytes each time
    return Picture(name, caption, png.getvalue(), pdf.getvalue(), figure.get_figwidth() > WIDTH)
