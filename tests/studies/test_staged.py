"""Staged studies, on vectors wherever the images do not matter."""

import json
import re
import shutil
import subprocess
import sys

import pytest

import dndfnet
from dndfnet.errors import UserError
from dndfnet.runtime.run_dir import RunDir
from dndfnet.studies.staged.budget import Budget
from dndfnet.studies.staged.running import begin
from dndfnet.studies.staged.study import StagedStudy
from tests.helpers import (
    REPOSITORY,
    metrics,
    refusal,
    report,
    succeed,
    write_class_folders,
    write_vectors,
)
from tests.studies.helpers import STUDY, write_study


@pytest.fixture
def command(tmp_path):
    data = write_vectors(tmp_path / "vectors.npz")
    return [write_study(tmp_path, STUDY), data, f"run_dir={tmp_path / 'study'}"]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """The stages of table2 on 18 images, with a further control, and two models for seven."""
    folder = tmp_path_factory.mktemp("finished")
    study = write_study(
        folder,
        """
        base: miniature
        stages:
          pilot:
            settings: >-
              head=forest,softmax,ensemble sweep.rates=2 data.train_per_class=4
              data.holdout_per_class=2
            tasks: 1
          seeds: {seeds: [1]}
          ensemble: {like: control, settings: head=ensemble}
        rows:
          "A & B_1": {stage: ensemble}
        differences:
          Trees for voters: [dNDF.NET, "A & B_1"]
        """,
    )
    images = write_class_folders(folder / "images", train=6, val=(4,))
    small = "backbone.name=test_resnet backbone.taps=1 train.epochs=1 data.first_classes=3 "
    small += "forest.trees=2 forest.depth=3 data.image_size=28 study.ignore_gate=true"
    run = dndfnet.train(study, f"data.root={images}", f"run_dir={folder / 'study'}", *small.split())
    return run, images


def errors(study):
    return {row["name"]: row["top1_error"] for row in report(study)["rows"]}


def test_each_row_is_what_eval_gives_for_its_runs(finished, tmp_path):
    study, images = finished
    rows = {row["name"]: row for row in report(study)["rows"]}
    published = [row["published"] for row in rows.values()]
    assert published == [11.1, 10.02, None, None, 7.84, 7.08, 6.38, None]
    assert None not in errors(study).values()
    for name, runs, crops in [
        ("dNDF.NET, 10 crops", ["forest"], 10),
        ("dNDF.NET, 7 models", ["forest", "seeds/1"], 1),
        ("A & B_1", ["ensemble"], 1),
    ]:
        settings = f"crops={crops}", f"data.root={images}", f"out={tmp_path / runs[-1]}"
        alone = dndfnet.evaluate([study / run for run in runs], *settings)
        assert rows[name]["top1_error"] == alone["top1_error"]
    assert any("may be out of reach" in caution for caution in report(study)["cautions"])
    assert r"A \& B\_1" in (study / "eval/tables/table2.tex").read_text()


def test_the_winners_and_the_pack_reach_the_stages_that_ask_for_them(finished):
    study, images = finished
    winners = report(study)["pilots"]["pilot"]["winners"]
    for run in ("forest", "seeds/1", "control", "ensemble"):
        config = RunDir(study / run).read_config()
        rate = config.head_settings.lr_multiplier
        assert winners[config.head] == [f"{config.head}.lr_multiplier={rate}"]
        assert config.data.root == str(study / "data/pack")
    assert RunDir(study / "baseline").read_config().softmax.lr_multiplier == 1
    assert RunDir(study / "bvlc").read_config().data.root == str(images)


def test_a_pack_serves_another_forest_but_not_another_size(finished, tmp_path):
    for name in ("study.json", "data/job-0.done"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(finished[0] / name, tmp_path / name)
    samples = StagedStudy.open(tmp_path).samples
    StagedStudy.of([f"run_dir={tmp_path}", "forest.depth=5"]).save(samples)
    with pytest.raises(UserError, match=r"data was begun with another data\.image_size"):
        StagedStudy.of([f"run_dir={tmp_path}", "data.image_size=40"]).save(samples)


def test_a_pack_of_ones_own_is_used_and_leads_to_the_original_files(finished, tmp_path):
    study, images = finished
    pack = str(study / "data/pack")
    other = StagedStudy.of(["study=miniature", f"data.root={pack}", f"run_dir={tmp_path}"])
    assert [other.configs(name)[0].data.root for name in ("forest", "bvlc")] == [pack, str(images)]


def test_overrides_reach_every_stage_that_they_concern():
    given = ["forest.trees=3", "forest.depth=9", "data.image_size=64", "seed=10"]
    study = StagedStudy.of(["study=table2", *given])
    assert [*study.file.stages] == [*StagedStudy.of(["study=miniature"]).file.stages]
    for name in study.file.stages:
        for config in study.configs(name):
            assert (config.forest.trees, config.forest.depth) == (3, 9)
            assert config.data.image_size == (224 if name == "bvlc" else 64)
    assert [config.seed for config in study.configs("seven_models")] == [*range(10, 17)]


def test_the_manuals_file_adds_a_control_of_the_forests_size(tmp_path):
    page = (REPOSITORY / "docs/reproducing.md").read_text()
    (tmp_path / "study").mkdir()
    write_study(tmp_path / "study", page.partition("```yaml")[2].partition("```")[0])
    study = StagedStudy.of(["study=mine", "--config-dir", str(tmp_path), "forest.depth=9"])
    (mlp,) = study.configs("mlp")
    assert (mlp.experiment, mlp.head_settings.depth) == ("paper", 9)
    assert [*study.sweep("pilot").grids] == ["forest", "softmax", "mlp"]
    assert [*study.file.rows][-2:] == ["dNDF.NET, 7 models", "MLP"]


def test_the_parts_of_the_gain_are_differences_of_the_right_heads(tmp_path, small):
    study = write_study(
        tmp_path,
        """
        stages: {control: {settings: head=softmax network.predict=mean train.epochs=1}}
        rows: {Last: {stage: control, predict: last}, Mean: {stage: control}}
        differences: {Averaging: [Mean, Last]}
        """,
    )
    images = write_class_folders(tmp_path / "images", classes="abcdefgh", train=2, val=(6,))
    run = dndfnet.train(study, *small, f"data.root={images}", f"run_dir={tmp_path / 'study'}")
    logged = metrics(run / "control")[-1]
    last, mean = (logged[f"held_out_top5_error/{name}"] for name in ("head2", "mean"))
    assert last != mean
    assert [row["top5_error"] for row in report(run)["rows"]] == pytest.approx([last, mean])
    assert report(run)["differences"][0]["top5"]["difference"] == pytest.approx(mean - last)


@pytest.mark.parametrize(
    ("spoiler", "reason"),
    [
        ("forest.depth=1 forest.trees=1", "the forest is clearly behind the softmax"),
        ("forest.initial_leaves=uniform forest.online_refresh=99999", "the forest is dead, as its"),
        ("forest.lr_multiplier=1e37 train.lr=100", "the forest is dead, as none"),
    ],
)
def test_a_spoiled_pilot_stops_the_study(command, tmp_path, spoiler, reason):
    study = tmp_path / "study"
    assert reason in refusal("train", *command, *spoiler.split())
    assert not (study / "forest").exists() and not (study / "control").exists()
    assert reason in report(study)["cautions"][0] and reason in succeed("status", study)
    if "behind" in reason:
        succeed("train", f"run_dir={study}", "study.ignore_gate=true")
        assert errors(study)["Forest"] > errors(study)["Control"] + 10
        assert any(reason in caution for caution in report(study)["cautions"])


def test_a_stage_that_the_measured_speed_puts_past_the_budget_is_not_started(command, tmp_path):
    folder = tmp_path / "study"
    endless = "  endless: {like: forest, settings: train.epochs=1000000}\n  forest:"
    file = STUDY.replace("  forest:", endless.replace("\n", "\n" + " " * 4), 1)
    command[0] = write_study(tmp_path, file)
    # By this card's data sheet it may fit, but the CPU that then does the work is far slower.
    command += ["card=b200", "study.gpu_hours=1000"]
    planned = Budget(StagedStudy.of(command)).costs()["endless"]
    assert planned.least < planned.most
    command[-1] = f"study.gpu_hours={planned.least * 1.01}"
    assert re.search(r"endless +1 × 1 .* perhaps", succeed("plan", *command))

    output = succeed("train", *command)
    assert "The stage endless is not started: it needs" in output
    assert not (folder / "endless").exists() and None not in errors(folder).values()
    study = StagedStudy.open(folder)
    corrected = Budget(study).costs()
    assert corrected["endless"].least == corrected["endless"].most > planned.least * 1.01
    assert corrected["forest"].most == 0 < study.spent("forest") < study.spent()
    assert "halted" in succeed("status", folder)
    begin(study, Budget(study))
    assert "halted" not in succeed("status", folder)


def test_the_same_command_goes_on_and_another_is_refused(command, tmp_path):
    study = tmp_path / "study"
    (study.parent / "blocked").write_text("")
    file = STUDY.replace("head=softmax", f"head=softmax init_from={tmp_path / 'blocked'}")
    assert "blocked" in refusal("train", write_study(tmp_path, file), *command[1:])
    assert errors(study)["Control"] is None and errors(study)["Forest"] is not None
    assert "1 of 2 rows" in report(study)["verdict"]

    write_study(tmp_path, STUDY)
    assert "control was begun with another init_from" in refusal("train", *command)
    shutil.rmtree(study / "control")
    output = succeed("train", *command)
    assert "Stage control" in output and "Stage forest" not in output
    assert None not in errors(study).values()
    assert "Top-5" not in (study / "eval/report.md").read_text()  # of four classes
    assert not any("tuned equally" in caution for caution in report(study)["cautions"])

    assert "another forest.depth" in refusal("train", *command, "forest.depth=2")
    other = write_vectors(tmp_path / "other.npz", y_val=[0, 1, 2, 3] * 30)
    assert "other samples" in refusal("train", *command, other)
    assert "leave out crops" in refusal("eval", f"run={study}", "crops=10")


@pytest.mark.parametrize(
    ("old", "new", "override", "message"),
    [
        ("kind: tune", "kind: tune, after: [control]", "", "cycle: pilot → control → pilot"),
        ("tuned_by: pilot", "tuned_by: pilots", "", "names pilots, which is no stage"),
        ("tuned_by: pilot", "tuned: pilot", "", "stages.forest.tuned"),
        ("like: forest", "like: control", "", "like each other in a cycle"),
        ("  control:", "  forest:", "", "duplicate key forest"),
        ("head=softmax", "head=mlp", "", "which pilot does not tune"),
        ("head=softmax", "forest.dept=3", "", "stage control: There is no setting named"),
        ("[Forest, Control]", "[Forest, Contrl]", "", "'Contrl', which is no row"),
        ("stages:", "base: mine.yaml\n    stages:", "", "its own base"),
        ("head=softmax", "data.holdout_per_class=50", "", "control: data.holdout_per_class=50"),
        ("", "", "study.gpu_hours=1e-9", "pays for no row"),
        ("", "", "study.gpu_hour=1", "Did you mean study.gpu_hours"),
        ("", "", "head=softmax", "has its own head"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(
    command, tmp_path, old, new, override, message
):
    write_study(tmp_path, STUDY.replace(old, new, 1))
    assert message in refusal("train", *command, *override.split())
    assert not (tmp_path / "study").exists()


def test_a_sweep_is_planned_run_by_run(command):
    one = ["experiment=probe", command[1], "card=t4", "ranks=2", "train.epochs=100000"]
    hours = succeed("plan", *one).rpartition("GPU-hours")[2].replace(",", "").split()[::2]
    *_, total, _ = succeed("plan", "--multirun", *one, "seed=0,1,2").splitlines()
    count, *ends, _ = map(float, total.split()[2:])
    assert [count, *ends] == pytest.approx([3, *(3 * float(each) for each in hours)], abs=0.2)


def test_the_status_of_a_study_needs_no_torch(finished):
    program = "import sys; sys.modules['torch'] = None; from dndfnet.cli.status import main; main()"
    shown = subprocess.check_output([sys.executable, "-c", program, finished[0]], text=True)
    assert shown.count("finished") == len(
        json.loads((finished[0] / "study.json").read_text())["file"]["stages"]
    )
