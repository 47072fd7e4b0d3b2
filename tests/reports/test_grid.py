"""Any sweep's settings fall into rows, and LaTeX sets them within a column or a page."""

import itertools
import os
import re
import shutil
import subprocess

import pytest

from dndfnet.reports.grid import Grid, varying_settings
from dndfnet.reports.latex import latex
from dndfnet.reports.naming import label
from dndfnet.reports.table import Estimate, Spread, Table


def grid(*values):
    keys = [*{key for each in values for key in each}]
    scores = {"head": "forest", "top1_error": 88.88, "top1_deviation": 8.88}
    return Grid([scores | {"values": own, "label": label(own, keys)} for own in values]).table(1)


def forests(trees, depths):
    pairs = itertools.product(trees, depths)
    return [{"head": "forest", "forest.trees": t, "forest.depth": d} for t, d in pairs]


SOFTMAX = {"head": "softmax"}


def test_the_setting_with_fewer_values_goes_across_where_depth_would_not_fit():
    table = grid(*forests([1, 10], range(6, 16)), SOFTMAX)
    assert table.columns == ["Model", "1 tree", "10 trees"]
    assert [row[0] for row in table.rows] == [*(f"Depth {d}" for d in range(6, 16)), "Softmax"]


def test_heads_and_a_shared_setting_make_a_grid_and_a_missing_run_a_blank():
    values = [{"head": head, "train.lr": lr} for head in ("forest", "softmax") for lr in (0.1, 1.0)]
    table = grid(*values[:-1])
    assert table.columns == ["Model", "Lr 0.1", "Lr 1.0"]
    assert table.rows[1] == ["Softmax", Spread(88.88, 8.88), None]


def test_what_a_preset_brings_along_does_not_name_a_setting():
    presets = [{"experiment": "a", "train.lr": 1, "step": 5}, {"experiment": "b", "train.lr": 2}]
    settings = [preset | {"forest.depth": depth} for preset in presets for depth in (2, 3)]
    assert varying_settings(settings) == ["experiment", "forest.depth"]


def test_one_setting_alone_makes_no_grid():
    assert grid({"forest.depth": 2}, {"forest.depth": 3}) is None


@pytest.mark.skipif(not (shutil.which("pdflatex") or os.environ.get("CI")), reason="needs pdflatex")
def test_tables_compile_and_fit_a_column_or_a_page(tmp_path):
    gap, path = Estimate(-88.88, -88.88, -88.88), "/home/a_b/{runs}/#1%&$~^\\" * 8
    columns = ["Model", "Top-1 error", "Top-5 error", "Top-5 less baseline", "Training seconds"]
    tables = [
        grid(*forests([1, 10, 100], [4, 8, 12]), SOFTMAX),
        grid(*forests([1, 3, 10, 30, 100], [4, 6, 8, 10, 12]), SOFTMAX),
        Table("t", "T", [*columns, "Detail"], [["[a] *★ <b>", gap, gap, gap, 0.5, path]]),
    ]
    boxes = "".join(rf"\sbox0{{{latex(table)}}}\typeout{{width \the\wd0}}" for table in tables)
    source = rf"\documentclass{{article}}\begin{{document}}{boxes}\end{{document}}"
    (tmp_path / "t.tex").write_text(source)
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "t.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    centimetres = [float(points) / 28.45 for points in re.findall(r"width ([\d.]+)pt", done.stdout)]
    assert all(ours <= most for ours, most in zip(centimetres, (8, 8, 16), strict=True)), (
        centimetres
    )


@pytest.mark.skipif(not (shutil.which("pdflatex") or os.environ.get("CI")), reason="needs pdflatex")
def test_a_captioned_table_is_numbered_and_labelled_inside_a_float_or_outside(tmp_path):
    inside, outside = (
        latex(Table(name, "T", ["Model"], [["A"]], "A long note.", caption="5% of a_b ★"))
        for name in ("inside", "outside")
    )
    assert "A long note" not in inside
    body = rf"\begin{{table}}{inside}\end{{table}}{outside}"
    source = rf"\documentclass{{article}}\begin{{document}}{body}\end{{document}}"
    (tmp_path / "t.tex").write_text(source)
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "t.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "Overfull" not in done.stdout
    numbers = re.findall(r"newlabel\{tab:(\w+)\}\{\{(\d)", (tmp_path / "t.aux").read_text())
    assert dict(numbers) == {"inside": "1", "outside": "2"}
