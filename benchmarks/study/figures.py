"""The kept curves of a stage's trials, in the style of dndfnet's reports."""

from benchmarks.study.results import Results
from benchmarks.study.stages import Stage
from dndfnet.reports.style import WIDTH, add_legend, picture, styled

_PANELS = {"held_out_top5_error": "Top-5 error (%)", "held_out_loss": "Log-loss"}


def write_curves(stage: Stage, results: Results) -> None:
    runs = {" ".join(trial): results.of(stage.runs(trial)[0]) for trial in stage.trials}
    with styled(2 * WIDTH) as figure:
        for axes, (key, label) in zip(figure.subplots(1, 2), _PANELS.items(), strict=True):
            for name, curves in ((name, run["curves"]) for name, run in runs.items() if run):
                axes.plot(curves["step"], curves[key], "o-", gid=name)
            axes.set(xlabel="Step", ylabel=label)
        add_legend(figure)
        if figure.legends:
            (results.folder / f"{stage.name}.png").write_bytes(picture("", "", figure).png)
