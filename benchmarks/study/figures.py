"""The kept curves of a stage's trials, in the style of dndfnet's reports."""

from collections.abc import Mapping

from dndfnet.reports.style import WIDTH, add_legend, picture, styled

_PANELS = {"held_out_top5_error": "Top-5 error (%)", "held_out_loss": "Log-loss"}


def curves(rows: Mapping[str, Mapping[str, list[float]]]) -> bytes:
    with styled(2 * WIDTH) as figure:
        for axes, (key, label) in zip(figure.subplots(1, 2), _PANELS.items(), strict=True):
            for name, curve in rows.items():
                axes.plot(curve["step"], curve[key], "o-", gid=name)
            axes.set(xlabel="Step", ylabel=label)
        add_legend(figure)
        return picture("curves", "", figure).png
