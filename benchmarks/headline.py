"""Draw the README's picture: each seed's validation errors in a folder of `study=assumptions`.

python -m benchmarks.headline runs/assumptions
"""

import argparse
import sys
from pathlib import Path

from dndfnet.errors import UserError
from dndfnet.reports.style import COLOURS, add_legend, styled
from dndfnet.runtime.metrics_log import read_metrics
from dndfnet.runtime.run_dir import RunDir, runs_in

STAGES = {"paper": "Our recipe", "softmax": "Softmax", "literal": "The paper as printed"}


def draw(study: Path, out: Path) -> None:
    with styled(8) as figure:
        panels = dict(zip((1, 5), figure.subplots(1, 2), strict=True))
        for (stage, name), colour in zip(STAGES.items(), COLOURS, strict=False):
            runs = runs_in(study / stage)
            if not runs:
                raise UserError(f"{study / stage} has no runs. Give a folder of study=assumptions.")
            for run in runs:
                rows = read_metrics(RunDir(run).metrics_file)
                scored = [row for row in rows if "held_out_loss" in row]
                steps = [row["step"] for row in scored]
                for k, axes in panels.items():
                    errors = [row[f"held_out_top{k}_error"] for row in scored]
                    label = name if run == runs[0] else None
                    axes.plot(steps, errors, color=colour, linewidth=1.2, gid=label)
        for k, axes in panels.items():
            axes.set(xlabel="Step", ylabel=f"Top-{k} validation error, %", xlim=(0, None))
            axes.locator_params(axis="x", nbins=4)
        add_legend(figure)
        figure.savefig(out, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.headline", description=__doc__)
    parser.add_argument("study", type=Path)
    parser.add_argument("--out", type=Path, help="default: headline.png in the study's folder")
    arguments = parser.parse_args()
    out = arguments.out or arguments.study / "headline.png"
    try:
        draw(arguments.study, out)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    print(f"Wrote {out}")


if __name__ == "__main__":
    main()
