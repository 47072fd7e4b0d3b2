"""The kept curves of a stage's trials, in the style of dndfnet's reports."""

from benchmarks.study.results import Results
from benchmarks.study.stages import Stage
from dndfnet.reports.style import WIDTH, add_legend, picture, styled

_PANELS = {
    "Top-5 error (%)": ("held_out_top5_error", "top5_error"),
    "Log-loss": ("held_out_loss", "log_loss"),
}


def write_curves(stage: Stage, results: Results) -> None:
    """The first trial's curve, and the others' last scores as levels."""
    first, *others = runs = [results.of(stage.runs(trial)[0]) for trial in stage.trials]
    if not first or any(run and run["diverged"] for run in runs):
        return
    with styled(2 * WIDTH) as figure:
        for axes, (label, (curve, last)) in zip(
            figure.subplots(1, 2), _PANELS.items(), strict=True
        ):
            steps = first["curves"]["step"]
            axes.plot(steps, first["curves"][curve], "o-", gid=stage.figure[0])
            for name, run in zip(stage.figure[1:], others, strict=False):
                if run:
                    axes.plot([0, steps[-1]], [run[last]] * 2, "--", gid=name)
            axes.set(xlabel="Step", ylabel=label)
        add_legend(figure)
        (results.folder / f"{stage.name}.png").write_bytes(picture("", "", figure).png)
