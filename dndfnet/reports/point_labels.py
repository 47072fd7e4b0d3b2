"""Placing the labels of a figure's points where they cover neither each other nor a line."""

from itertools import pairwise

import numpy as np

from dndfnet.reports.plotting import Axes, Bbox, Figure

Label = tuple[str, float, float, str]  # its text, its point and its colour

_DIRECTIONS = ((1, 1), (-1, -1), (-1, 1), (1, -1), (1, 0), (-1, 0), (0, 1), (0, -1))
_DISTANCES = (4, 10, 17)  # in points
_ALONG_A_LINE = np.linspace(0, 1, 40)[:, None]


def label_points(axes: Axes, labels: list[Label]) -> None:
    """Gives each label the nearest free place around its point. The figure must be complete."""
    if not labels:
        return
    figure = axes.figure
    assert isinstance(figure, Figure)
    figure.draw_without_rendering()  # which settles where everything is
    ink = _ink(axes)
    pixels_a_point = figure.dpi / 72
    offsets = [np.multiply(side, distance) for distance in _DISTANCES for side in _DIRECTIONS]
    taken: list[Bbox] = []
    for text, x, y, colour in labels:
        label = axes.annotate(text, (x, y), (0, 0), textcoords="offset points", color=colour)
        label.set(fontsize=8, horizontalalignment="center", verticalalignment="center")
        label.set_in_layout(False)
        centred = label.get_window_extent().padded(1)
        # A shift moves the label's near edge, and not its centre, that far from the point.
        shifts = [
            pixels_a_point * offset + np.sign(offset) * centred.size / 2 for offset in offsets
        ]
        boxes = [centred.translated(*shift) for shift in shifts]
        best = int(np.argmin([_clash(box, taken, ink, axes.bbox) for box in boxes]))
        label.xyann = tuple(shifts[best] / pixels_a_point)
        taken.append(boxes[best])


def _ink(axes: Axes) -> np.ndarray:
    """Points along every line and error bar, in pixels: [points, 2]."""
    paths = [np.asarray(line.get_xydata()) for line in axes.lines]
    for bars in axes.containers:
        paths += [segment for lines in bars.lines[2] for segment in lines.get_segments()]  # type: ignore[attr-defined]
    points = []
    for path in paths:
        corners = axes.transData.transform(path)
        points.append(corners)
        for start, end in pairwise(corners):
            points.append(start + _ALONG_A_LINE * (end - start))
    return np.concatenate(points)


def _clash(box: Bbox, taken: list[Bbox], ink: np.ndarray, frame: Bbox) -> int:
    """Covering a label is worst, then leaving the axes, and then covering a line."""
    is_inside = frame.contains(box.x0, box.y0) and frame.contains(box.x1, box.y1)
    clash = 4 * box.count_overlaps(taken)
    if not is_inside:
        clash += 2
    if box.count_contains(ink):
        clash += 1
    return clash
