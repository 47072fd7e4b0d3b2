"""Figures go into a paper as they are, whatever the user's matplotlib is set to."""

import os
import subprocess
import sys
from itertools import combinations

import pytest

import dndfnet
from dndfnet.reports import row_figures
from dndfnet.reports.grid import Grid
from dndfnet.reports.naming import label
from tests.helpers import ON_VECTORS, REPOSITORY, drawn_figures, metrics, write_vectors
from tests.studies.helpers import write_study

TWO_FORESTS = """
    settings: experiment=probe train.epochs=10 train.eval_every=1
    stages:
      plain: {settings: head=softmax}
      ours: {settings: forest.max_norm=1}
      theirs: {settings: forest.max_norm=null}
    rows:
      Plain: {stage: plain}
      Theirs: {stage: theirs}
      Ours: {stage: ours}
    differences:
      The bound: [Ours, Theirs]
"""


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Its folder, and its figures."""
    root = tmp_path_factory.mktemp("figures")
    given = write_study(root, TWO_FORESTS), write_vectors(root / "x.npz"), *ON_VECTORS
    with drawn_figures() as drawn:
        return dndfnet.train(*given, f"run_dir={root / 'study'}"), drawn


def test_a_row_has_one_colour_in_every_figure(study):
    colours = {"Plain": set(), "Theirs": set(), "Ours": set()}
    assert "all_rows" in study[1]
    for figure in study[1].values():
        for line in (line for axes in figure.axes for line in axes.lines):
            colours.get(str(line.get_gid()).partition(",")[0], set()).add(line.get_color())
    assert [len(found) for found in colours.values()] == [1, 1, 1]
    assert len(set.union(*colours.values())) == 3


def test_figures_3_to_5_have_the_papers_panels_for_each_forest(study):
    folder, drawn = study
    panels = drawn["split_outputs"].axes
    titles = [f"{name}, epoch {epoch}" for name in ("Ours", "Theirs") for epoch in (1, 5, 10)]
    assert [axes.get_title() for axes in panels] == titles
    logged = metrics(folder / "theirs")[-1]["split_histogram"]
    assert [bar.get_height() / 100 for bar in panels[-1].patches] == pytest.approx(logged)

    (entropy,) = drawn["leaf_entropy"].axes
    assert [line.get_gid() for line in entropy.lines] == ["Ours", "Theirs"]
    assert entropy.get_ylim() == (0, 2)  # of four classes

    whole, enlarged = drawn["error_by_epoch"].axes
    assert (whole.get_xlim()[0], enlarged.get_xlim()[0]) == (0, 5)


def test_the_labels_of_crowded_points_do_not_overlap():
    settings = []
    for trees in (1, 2, 3):
        for depth in (2, 9):
            values = {"forest.trees": trees, "forest.depth": depth}
            scores = {"top1_error": 30 - depth + trees / 50, "top1_deviation": None}
            cost = {"multiply_adds": 100 * 2**depth + trees}
            names = {"label": label(values, list(values)), "head": "forest"}
            settings.append(scores | names | {"values": values, "head_cost": cost})
    palette = {setting["label"]: "black" for setting in settings}
    with drawn_figures() as drawn:
        row_figures.row_figures(Grid(settings), 1, palette, shows_names=False)
    boxes = [text.get_window_extent() for text in drawn["cost"].axes[0].texts]
    assert len(boxes) == 6 and not any(a.overlaps(b) for a, b in combinations(boxes, 2))


def test_a_notebooks_backend_and_a_users_usetex_do_no_harm(tmp_path):
    (tmp_path / "matplotlibrc").write_text("text.usetex: True\nsavefig.facecolor: red\n")
    script = """
import io, os
from dndfnet.reports.style import picture, styled
from PIL import Image
with styled() as figure:
    figure.subplots().set_title("a_b & ★")
    print(Image.open(io.BytesIO(picture("", "", figure).png)).getpixel((0, 0))[:3])
print(os.environ["MPLBACKEND"])
"""
    users = {"MPLBACKEND": "inline_of_a_notebook", "PYTHONPATH": str(REPOSITORY)}
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | users, capture_output=True)
    assert done.stdout.decode().splitlines() == ["(255, 255, 255)", users["MPLBACKEND"]], done
