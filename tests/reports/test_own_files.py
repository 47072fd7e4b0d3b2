"""dndfnet replaces or removes only what it wrote itself, and clears up after a kill."""

import json
import os
import shutil
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import dndfnet
from dndfnet import files
from tests.helpers import ON_VECTORS, command, refusal, succeed, vector_arrays, write_vectors
from tests.processes import Job

RELEASED = Path(__file__).parents[1] / "release/format-1"
QUICK = ["experiment=probe", *ON_VECTORS, "train.epochs=1"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    data = write_vectors(root / "x.npz")
    for name, own in {"forest": "seed=0", "a": "head=softmax", "b": "seed=1"}.items():
        succeed("train", *QUICK, data, own, f"run_dir={root / name}")
    return root


@pytest.fixture(autouse=True)
def among_the_runs(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(trained, tmp_path / "project"))


def plant(*names):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    return lambda: all(Path(name).read_text() == "mine" for name in names)


def test_a_report_leaves_the_users_tables_and_figures_alone():
    intact = plant("paper/tables/comparison.tex", "paper/figures/leaf_entropy.pdf")
    succeed("eval", "run=a", "out=paper")
    before = Path("paper/report.json").read_bytes()
    assert "overwrite=true" in refusal("eval", "run=forest", "baseline=a", "out=paper")
    assert intact() and Path("paper/report.json").read_bytes() == before
    succeed("eval", "run=forest", "baseline=a", "out=paper", "overwrite=true")
    assert "tabular" in Path("paper/tables/comparison.tex").read_text()

    edited = plant("paper/tables/comparison.tex")
    succeed("eval", "run=a", "out=paper")
    assert edited() and not Path("paper/tables/comparison.csv").exists()


def test_a_page_in_the_way_is_refused_before_any_scoring():
    intact = plant("paper/report.md", "paper/report.json")
    assert "Scoring" not in refusal("eval", "run=a", "out=paper")
    assert intact()


def test_a_report_without_a_receipt_is_refreshed_and_its_neighbours_stay():
    succeed("eval", "run=a")
    Path("a/eval/.report.json.dndfnet").unlink()
    intact = plant("a/eval/figures/leaf_entropy.png", "a/eval/tables/comparison.tex")
    succeed("eval", "run=a", "names=[Renamed]")
    assert intact() and "Renamed" in Path("a/eval/report.md").read_text()


def test_the_reports_of_two_pairs_are_both_kept():
    for baseline in "abbab":
        succeed("eval", "run=forest", f"baseline={baseline}")
    against = {
        path.parent: json.loads(path.read_text())["baseline"]["name"]
        for path in Path("forest").rglob("report.json")
    }
    assert against.pop(Path("forest/eval")) == "b"
    assert sorted(against.values()) == ["a", "b"]
    assert all((folder / "tables/comparison.tex").exists() for folder in against)


@pytest.mark.parametrize("option", ["out=labels.csv", "explain=why.html"])
def test_predictions_replace_only_unedited_predictions(option):
    image = RELEASED / "pictures/val/red/0.png"
    predict = ["predict", RELEASED / "model.safetensors", image, option]
    for _ in range(2):
        intact = plant(option.partition("=")[2])
        assert "overwrite=true" in refusal(*predict) and intact()
        succeed(*predict, "overwrite=true")
    succeed(*predict, "k=1")
    assert not intact()


def test_a_contact_sheet_does_not_replace_the_users_picture():
    check = ["data", "check", f"data.root={RELEASED / 'pictures'}", "decode=false"]
    intact = plant("contact-sheet.png")
    assert "overwrite=true" in succeed(*check)
    assert "overwrite=true" in refusal(*check, "out=contact-sheet.png") and intact()
    succeed(*check, "overwrite=true")
    assert "Contact sheet:" in succeed(*check)


@pytest.mark.parametrize("has_its_runs_id", [True, False])
def test_an_export_does_not_replace_that_of_an_earlier_run_in_its_folder(has_its_runs_id):
    export, out = ["export", "run=run", "out=kept.safetensors"], Path("kept.safetensors")
    train = ["train", *QUICK, write_vectors("own.npz"), "run_dir=run"]
    succeed(*train)
    succeed(*export)
    if not has_its_runs_id:
        with safe_open(out, "pt") as file:
            header = json.loads(file.metadata()["dndfnet"])
        del header["run"]
        save_file(load_file(out), "old", {"dndfnet": json.dumps(header)})
        shutil.copy("old", out)
    succeed(*train, "train.epochs=2")
    succeed(*export)
    if not has_its_runs_id:
        shutil.copy("old", out)
        os.utime(out, (0, out.stat().st_mtime - 5))

    before = out.read_bytes()
    shutil.rmtree("run")
    write_vectors("own.npz", **vector_arrays(seed=1))
    succeed(*train)
    assert "overwrite=true" in refusal(*export)
    assert out.read_bytes() == before


def killed_before_a_file_is_in_place(folder, *arguments):
    os.chdir(folder)
    with mock.patch("os.fsync", lambda _: os.kill(os.getpid(), signal.SIGKILL)):
        command(*arguments)


def test_the_next_writer_removes_what_a_killed_one_left():
    export = ["export", "run=forest", "out=out/model.safetensors"]
    Job(1, killed_before_a_file_is_in_place, Path.cwd(), *export).processes[0].join()
    (left,) = Path("out").iterdir()
    dead = left.name.split(".")[-2].partition("@")[0]
    plant(f"out/.features.npy.{dead}.partial", old := "out/.old.npy.7@0badc0de.partial")
    os.utime(old, (0, 0))
    others = ".notes.partial", f".new.npy.{dead}@0badc0de.partial"  # the user's; another machine's
    plant(*(f"out/{name}" for name in others))
    with files.replacing(Path("out/alive.txt")):
        succeed(*export)
    assert {path.name for path in Path("out").iterdir()} == {
        *others,
        "alive.txt",
        "model.safetensors",
    }


def test_the_callers_gpu_generators_are_put_back(monkeypatch):
    seeds = [5, 6]  # of two GPUs, which stand in for their generators' states
    for name, stand_in in {
        "is_available": lambda: True,
        "device_count": lambda: len(seeds),
        "get_rng_state": seeds.__getitem__,
        "set_rng_state": lambda state, gpu: seeds.__setitem__(gpu, state),
        "manual_seed_all": lambda seed: seeds.__setitem__(slice(None), [seed, seed]),
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)

    def train_and_seed(*_):
        torch.cuda.manual_seed_all(0)
        return "run", True

    monkeypatch.setattr("dndfnet.api.train_on_ranks", train_and_seed)
    dndfnet.train("device=cuda")
    assert seeds == [5, 6]


def test_training_on_the_cpu_seeds_no_gpu():
    with mock.patch("torch.cuda.manual_seed_all") as seeding:
        dndfnet.train(*QUICK, "data.root=x.npz", "run_dir=run")
    seeding.assert_not_called()
