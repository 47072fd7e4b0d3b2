"""A tree's top levels, with the classes that each node receives."""

from collections.abc import Sequence
from typing import Any

from dndfnet.reports.style import COLOURS, WIDTH, Picture, picture, styled

_LONGEST_NAME = 22
_BOX = {"boxstyle": "round,pad=0.35", "facecolor": "#f3f8fb", "edgecolor": COLOURS[0]}


def tree_figure(use: dict[str, Any], names: Sequence[str], unit: str) -> Picture:
    """The root is on the left, and a left turn goes up."""
    levels = use["top_levels"]
    with styled(2 * WIDTH) as figure:
        figure.set_figheight(0.3 + 0.68 * len(levels[-1]))
        axes = figure.subplots()
        axes.set(xlim=(-0.4, len(levels) - 0.6), ylim=(1, 0))
        axes.set_axis_off()
        for level, nodes in enumerate(levels):
            for slot, node in enumerate(nodes):
                y = _height(level, slot)
                if level:
                    parent = _height(level - 1, slot % (len(nodes) // 2))
                    xs = [level - 1, level - 0.5, level - 0.5, level]
                    width = 8 * node["share"]
                    axes.plot(xs, [parent, parent, y, y], color=COLOURS[4], linewidth=0.5 + width)
                lines = [f"{node['share']:.0%} of the mass"]
                lines += [f"{share:.0%} {_short(names[c])}" for c, share in node["classes"]]
                place: Any = {"ha": "center", "va": "center", "multialignment": "left"}
                axes.text(level, y, "\n".join(lines), fontsize=8, bbox=_BOX, **place)
        caption = (
            f"The top of the last forest's first tree, on {use['samples']:,} of the {unit}. Each "
            "node shows its share of their mass, and the true classes that make up most of it. "
            "A left turn goes up."
        )
        return picture("tree_top", caption, figure)


def _height(level: int, slot: int) -> float:
    """A node's number has its turns as bits, with the first turn in the lowest."""
    from_left = sum((slot >> turn & 1) << (level - 1 - turn) for turn in range(level))
    return (from_left + 0.5) / 2**level


def _short(name: str) -> str:
    name = " ".join(name.split())
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…"
