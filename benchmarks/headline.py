"""Draw the README's picture: each finished study's first difference, beside the paper's gain.

python -m benchmarks.headline 'MNIST=runs/mnist' 'Stored features=runs/controls_features'
"""

import argparse
import sys
from collections.abc import Mapping
from pathlib import Path

from benchmarks.runs import REPOSITORY
from dndfnet.errors import UserError
from dndfnet.evaluation.published import BASELINE, FOREST
from dndfnet.formats import read_stored
from dndfnet.reports.style import COLOURS, styled


def relative_gap(study: Path) -> list[float]:
    """The difference and the ends of its interval, in per cent of the control's error."""
    report = read_stored("report", study / "eval/report.json", dict, "Run eval.py on it again.")
    if not (report and report.get("pairs")):
        raise UserError(f"{study} has no report with a difference. Give a finished study.")
    gap, pair = report["gaps"][0], report["pairs"][0]
    (control,) = (row for row in report["rows"] if row["name"] == pair["less"])
    return [100 * gap[key] / control[report["decided_by"]] for key in ("value", "low", "high")]


def draw(gaps: Mapping[str, list[float]], out: Path) -> None:
    with styled(7.5) as figure:
        figure.set_figheight(1.3 + 0.4 * len(gaps))
        axes = figure.subplots()
        axes.axvline(0, color="black", linewidth=0.8)
        axes.plot(100 * (FOREST.error / BASELINE.error - 1), 0, "D", color=COLOURS[1], markersize=6)
        for place, (value, low, high) in enumerate(gaps.values(), 1):
            axes.plot([low, high], [place, place], color=COLOURS[0])
            axes.plot(value, place, "o", color=COLOURS[0], markersize=6)
        axes.set_yticks(range(len(gaps) + 1), ["Published, on ImageNet", *gaps])
        axes.set_ylim(len(gaps) + 0.5, -0.5)
        axes.xaxis.set_major_formatter("{x:+.0f}%")
        axes.set_xlabel("The forest's error beside the softmax's (left is better)")
        figure.savefig(out, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.headline", description=__doc__)
    parser.add_argument("studies", nargs="+", metavar="LABEL=FOLDER")
    parser.add_argument("--out", type=Path, default=REPOSITORY / "docs/headline.png")
    arguments = parser.parse_args()
    named = (each.rpartition("=") for each in arguments.studies)
    try:
        gaps = {label or folder: relative_gap(Path(folder)) for label, _, folder in named}
        draw(gaps, arguments.out)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
