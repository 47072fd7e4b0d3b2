"""Staged studies, on vectors wherever the images do not matter."""

import json
import re
import shutil
import subprocess
import sys
from threading import Event

import pytest
import torch

import dndfnet
from dndfnet.errors import UserError
from dndfnet.evaluation.score_rows import score_rows
from dndfnet.formats import write_stored
from dndfnet.runtime.distributed import Ranks
from dndfnet.runtime.run_dir import RunDir, runs_in
from dndfnet.studies.plan import Planner
from dndfnet.studies.runner import begin
from dndfnet.studies.search import Plan, Search, Trial
from dndfnet.studies.staged import StagedStudy
from tests.helpers import (
    ON_VECTORS,
    REPOSITORY,
    cautions,
    metrics,
    refusal,
    report,
    succeed,
    vector_arrays,
    write_class_folders,
    write_vectors,
)
from tests.studies.helpers import STUDY, small_copy, whole_report, write_study


@pytest.fixture
def command(tmp_path):
    data = write_vectors(tmp_path / "vectors.npz")
    return [write_study(tmp_path, STUDY), data, f"run_dir={tmp_path / 'study'}"]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """The stages of table2 on 18 images, with a further control, and three models for seven."""
    folder = tmp_path_factory.mktemp("finished")
    study = write_study(
        folder,
        """
        base: miniature
        settings: >-
          backbone.name=test_resnet backbone.taps=1 data.first_classes=3 data.image_size=28
          forest.trees=2 forest.depth=3
        stages:
          pilot:
            settings: >-
              head=forest,softmax,ensemble sweep.growth=0 data.first_classes=3 forest.depth=3
              data.train_per_class=4 data.holdout_per_class=2
            tasks: 1
          forest: {seeds: [0, 1]}
          seeds: {seeds: [2]}
          ensemble: {like: control, settings: head=ensemble, seeds: [0]}
        rows:
          "A & B_1": {stage: ensemble}
        differences:
          Trees for voters: [dNDF.NET, "A & B_1"]
        """,
    )
    images = write_class_folders(folder / "images", train=6, val=(4,))
    shutil.copy(images / "train/red/2_0.png", images / "val/red/copy.png")
    small = "train.epochs=1 stages.baseline.train.epochs=1 stages.bvlc.train.epochs=1 "
    small += "study.ignore_gate=true"
    run = dndfnet.train(study, f"data.root={images}", f"run_dir={folder / 'study'}", *small.split())
    return run, images


def errors(study):
    return {row["name"]: row["top1_error"] for row in report(study)["rows"]}


def test_each_row_is_what_eval_gives_for_its_runs(finished, tmp_path):
    study, _ = finished
    rows = {row["name"]: row for row in report(study)["rows"]}
    published = [row["published"] for row in rows.values()]
    # Three models are not seven.
    assert published == [11.1, 10.02, None, None, 7.84, 7.84, 7.08, None, None]
    assert None not in errors(study).values()
    for name, runs, crops in [
        ("dNDF.NET, 10 crops", ["forest/0", "forest/1"], 10),
        ("dNDF.NET, 3 models", ["forest/0", "forest/1", "seeds/2"], 1),
        ("A & B_1", ["ensemble/0"], 1),
    ]:
        alone = dndfnet.evaluate(
            [study / run for run in runs], f"crops={crops}", f"out={tmp_path / runs[-1]}"
        )
        of_seeds = alone["across_runs"]["top1_error"]["mean"] if crops == 10 else None
        assert rows[name]["top1_error"] == pytest.approx(of_seeds or alone["top1_error"])
    assert any("may be out of reach" in caution for caution in report(study)["cautions"])
    assert r"A \& B\_1" in (study / "eval/tables/table2.tex").read_text()


def test_rows_that_share_their_checkpoints_or_their_seeds_are_paired(finished):
    found = report(finished[0])
    paired = {pair["name"]: pair["across_runs"]["seeds_are_paired"] for pair in found["pairs"]}
    assert paired["Averaging three heads"] and paired["Forests for softmaxes"]
    assert not paired["Batch and schedule"]


def test_the_advice_of_a_report_moves_the_pilots_grid(command, tmp_path):
    advice = cautions(report(dndfnet.train(*command, "study.ignore_gate=true")))
    (override,) = re.findall(r"Give (\S+softmax\S+) to centre the grid there, in a new run", advice)
    again = dndfnet.train(*command[:2], "study.ignore_gate=true", override, f"run_dir={tmp_path}/b")
    trials = json.loads((again / "eval/tables.json").read_text())["tables"]["trials"]
    tried = [float(row["Settings"].split("=")[1]) for row in trials if row["Model"] == "Control"]
    assert min(tried) < float(override.split("=")[1]) < max(tried)


def test_every_row_leaves_out_an_image_that_was_trained_on(finished):
    assert {run["images"] for row in report(finished[0])["rows"] for run in row["runs"]} == {12}


def test_the_report_is_a_write_up_with_a_verdict_on_the_methods(finished):
    found, folder = report(finished[0]), finished[0] / "eval"
    assert found["verdict"].startswith("After 2 trials of each head")
    assert "over 2 seeds and 12 images); these seeds are too few" in found["verdict"]
    assert "not of the methods" not in cautions(found)
    tables = json.loads((folder / "tables.json").read_text())["tables"]
    assert {"table2", "gain", "runs", "hours", "trials"} <= tables.keys()
    assumed = {row["Override"]: row for row in tables["assumptions"]}
    assert assumed["forest.max_norm"]["dNDF.NET"] == "2.0" and "forest.depth" not in assumed
    for name in ("table2", "gain"):
        latex = (folder / f"tables/{name}.tex").read_text()
        assert "not comparable" in latex and "Published" not in latex
    figures = {file.stem for file in folder.glob("figures/*.pdf")}
    assert {"split_outputs", "leaf_entropy", "error_by_epoch", "all_rows"} <= figures
    assert "so far" not in (folder / "report.md").read_text()
    for file in folder.glob("tables/*.tex"):  # pdflatex knows no other signs without a package
        assert re.sub("[“”]", "", file.read_text()).isascii(), file


def test_the_winners_and_the_pack_reach_the_stages_that_ask_for_them(finished):
    study, images = finished
    winners = report(study)["pilots"]["pilot"]["winners"]
    for run in ("forest/1", "seeds/2", "control/0", "ensemble/0"):
        config = RunDir(study / run).read_config()
        rate = config.head_settings.lr_multiplier
        assert winners[config.head] == [f"{config.head}.lr_multiplier={rate}"]
        assert config.data.root == str(study / "data/pack")
    assert RunDir(study / "baseline").read_config().softmax.lr_multiplier == 1
    assert RunDir(study / "bvlc").read_config().data.root == str(images)


@pytest.fixture
def moved_images(finished):
    moved = finished[1].rename(finished[1].with_name("moved"))
    yield moved
    moved.rename(finished[1])


def test_its_small_files_give_the_same_report_and_status(finished, moved_images, tmp_path):
    copy = small_copy(finished[0], tmp_path)
    assert "Scoring" not in succeed("eval", f"run={copy}")
    assert whole_report(copy) == whole_report(finished[0])
    assert succeed("status", copy) == succeed("status", finished[0])


def test_renamed_and_with_its_images_moved_nothing_is_lost_or_scored_again(finished, moved_images):
    before = errors(finished[0])
    renamed = finished[0].rename(finished[0].with_name("renamed"))
    try:
        assert "Scoring" not in succeed("eval", f"run={renamed}")
        assert errors(renamed) == before
    finally:
        renamed.rename(finished[0])


def test_the_scores_on_a_deleted_pack_are_kept(finished, tmp_path):
    pack = (finished[0] / "data/pack").rename(tmp_path / "pack")
    try:
        study = StagedStudy.open(finished[0])
        ranks = Ranks(torch.device("cpu"))
        (row,) = score_rows([study.scoring("seven_models").request(ranks)], ranks, paired=True)
        assert {result.places[0] for result in row.results} == {str(finished[0] / "data/pack")}
        assert study.state("data") == "finished"
    finally:
        pack.rename(finished[0] / "data/pack")


def test_ten_crops_of_moved_images_are_scored_as_the_message_advises(
    finished, moved_images, tmp_path
):
    copy = shutil.copytree(finished[0], tmp_path / "study")
    for file in copy.glob("forest/*/eval/results/*10crop*"):
        file.unlink()
    before = (copy / "eval/report.json").read_bytes()
    assert "data.val_root" in refusal("eval", f"run={copy}")
    assert (copy / "eval/report.json").read_bytes() == before
    crops = StagedStudy.of([f"run_dir={copy}", f"data.root={moved_images}"]).scoring("ten_crops")
    assert crops.settings.data["val_root"] == str(moved_images)
    succeed("eval", f"run={copy}", f"data.val_root={moved_images}")
    assert errors(copy) == errors(finished[0])


def test_a_pack_serves_another_forest_and_a_flip_but_not_another_size(finished, tmp_path):
    shutil.copy(finished[0] / "study.json", tmp_path)
    shutil.copytree(finished[0] / "data", tmp_path / "data")
    StagedStudy.of([f"run_dir={tmp_path}", "forest.depth=5", "data.flip=true"]).begin({})
    with pytest.raises(UserError, match=r"stage data: .* other settings .*image_size=28"):
        StagedStudy.of([f"run_dir={tmp_path}", "data.image_size=40"]).begin({})


def test_a_stop_ends_the_packing_and_the_same_command_goes_on(pictures, tmp_path):
    packing = StagedStudy.of(
        ["study=miniature", "data.first_classes=3", f"data.root={pictures}", f"run_dir={tmp_path}"]
    ).work("data")
    (stop := Event()).set()
    ranks = Ranks(torch.device("cpu"))
    assert not packing.perform(packing.config, ranks, stop) and not packing.has_ended()
    assert packing.perform(packing.config, ranks, Event()) and packing.has_ended()


def test_a_pack_of_ones_own_is_used_and_leads_to_the_original_files(finished, tmp_path):
    study, images = finished
    pack = str(study / "data/pack")
    other = StagedStudy.of(["study=miniature", f"data.root={pack}", f"run_dir={tmp_path}"])
    assert [other.configs(name)[0].data.root for name in ("forest", "bvlc")] == [pack, str(images)]


def test_an_override_reaches_the_pair_and_a_published_recipe_only_by_name():
    given = "forest.trees=3 train.epochs=300 data.image_size=64 seed=10 data.first_classes=50"
    aimed = "stages.bvlc.train.lr=0.02 stages.forest.forest.depth=9 stages.control.seeds=[0,1]"
    study = StagedStudy.of(["study=table2", *given.split(), *aimed.split()])
    assert [*study.file.stages] == [*StagedStudy.of(["study=miniature"]).file.stages]
    names = "pilot", "forest", "seeds", "control", "baseline", "bvlc"
    own = [study.configs(name)[0] for name in names]
    assert [each.train.epochs for each in own] == [1084, 300, 300, 300, 250, 60]
    assert [each.data.image_size for each in own] == [64, 64, 64, 64, 100, 224]
    assert [each.forest.depth for each in own[:4]] == [10, 9, 9, 15]
    assert [each.data.first_classes for each in own] == [25, 50, 50, 50, 50, 50]
    assert {each.precision for each in own} == {"tf32"}
    assert [each.train.lr for each in own[-2:]] == [0.01, 0.02]
    assert [config.seed for config in study.configs("seven_models")] == [*range(10, 17)]
    assert len(study.configs("control")) == 2 and not study.reads_a_pack("baseline")


def test_the_manuals_file_adds_a_control_of_the_forests_size(tmp_path):
    page = (REPOSITORY / "docs/reproducing.md").read_text()
    (tmp_path / "study").mkdir()
    write_study(tmp_path / "study", page.partition("```yaml")[2].partition("```")[0])
    study = StagedStudy.of(["study=mine", "--config-dir", str(tmp_path), "forest.depth=9"])
    mlp, *_ = study.configs("mlp")
    assert (mlp.experiment, mlp.head_settings.depth) == ("paper", 9)
    assert [*study.pilot("pilot").variants.grids] == ["forest", "softmax", "mlp"]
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
    assert [bool(row["head_cost"]) for row in report(run)["rows"]] == [False, True]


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
    assert reason in cautions(report(study)) and reason in succeed("status", study)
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
    planned = Planner(StagedStudy.of(command)).budget().gpu_hours("endless")
    assert planned.least < planned.most
    command[-1] = f"study.gpu_hours={planned.least * 1.01}"
    assert re.search(r"endless .* at the low estimate", succeed("plan", *command))

    output = succeed("train", *command)
    assert "The stage endless is not started: that needs" in output
    assert not (folder / "endless").exists() and None not in errors(folder).values()
    study = StagedStudy.open(folder)
    corrected = Planner(study).budget().hours
    assert corrected["endless"].least == corrected["endless"].most > planned.least * 1.01
    assert corrected["forest"].most == 0 < study.spent("forest") < study.spent()
    assert re.search(r"halted.*Spent: .* are left", succeed("status", folder), re.DOTALL)
    begin(study, Planner(study))
    assert "halted" not in succeed("status", folder)


def test_the_same_command_goes_on_and_another_is_refused(command, tmp_path):
    study = tmp_path / "study"
    (study.parent / "blocked").write_text("")
    file = STUDY.replace("head=softmax", f"head=softmax init_from={tmp_path / 'blocked'}")
    assert "blocked" in refusal("train", write_study(tmp_path, file), *command[1:])
    assert errors(study)["Control"] is None and errors(study)["Forest"] is not None
    assert "1 of 2 rows" in report(study)["verdict"]

    write_study(tmp_path, STUDY)
    output = succeed("train", *command)
    assert "Stage control" in output and "Stage forest" not in output
    assert None not in errors(study).values()
    assert "Top-5" not in (study / "eval/report.md").read_text()  # of four classes
    assert not any("tuned equally" in caution for caution in report(study)["cautions"])

    assert "forest.depth: was 4, now 2" in refusal("train", *command, "forest.depth=2")
    other = write_vectors(tmp_path / "other.npz", y_train=[0, 1, 2, 3] * 50)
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
        ("", "", "study.gpu_hours=1e-9", "buys no verdict"),
        ("The head: [Forest, Control]", "{}", "study.gpu_hours=1e-9", "pays for no row"),
        ("", "", "stages.forrest.train.lr=1", "one of pilot, forest, control"),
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


def test_a_study_that_was_cut_short_ends_as_a_fresh_one(command, tmp_path):
    assert "names no winners" in succeed("train", *command, "train.max_steps=2")
    assert not (tmp_path / "study/forest").exists()
    succeed("train", *command)
    fresh = dndfnet.train(*command, f"run_dir={tmp_path / 'fresh'}")
    assert report(fresh)["verdict"] == report(tmp_path / "study")["verdict"]

    write_study(tmp_path, re.sub(r"(?m)^ +(control|Control|The head|differences):.*$", "", STUDY))
    succeed("train", *command)
    write_study(tmp_path, STUDY)
    assert "Run:" not in succeed("train", *command)  # a stage that is put back has not changed
    assert errors(tmp_path / "study") == errors(fresh)


def test_a_run_that_another_job_has_is_left_to_it_and_leaves_no_trace(command, tmp_path):
    succeed("train", *command, "train.max_steps=1")
    with RunDir(tmp_path / "study/forest").locked():
        assert "Another job is training" in succeed("train", *command)
    succeed("train", *command)
    shown = succeed("status", tmp_path / "study")
    assert shown.count("finished") == 3 and "Another job" not in shown


@pytest.mark.parametrize("change", ["softmax.lr_multiplier=50", "sweep.growth=2"])
def test_a_pilot_is_not_reopened_once_its_winners_are_trained(command, tmp_path, change):
    succeed("train", *command)
    before = report(tmp_path / "study")
    assert "already been trained in forest, control" in refusal("train", *command, change)
    assert dndfnet.evaluate(tmp_path / "study")["verdict"] == before["verdict"]


def test_a_stage_that_diverges_is_named(command, tmp_path):
    wild = "stages.control.train.lr=1e30"
    assert re.search("The stage control has failed.*diverged", refusal("train", *command, wild))
    assert re.search("In the stage control.*diverged", cautions(report(tmp_path / "study")))


@pytest.mark.parametrize(
    ("forest", "softmax", "stops"),
    [
        ((40, 20), (40, 20), False),  # however low either error was on the way
        ((40, 20), (20, 5), True),
        ((21, 20), (20, 5), False),
        ((40, 5), (20, 5), False),
    ],
)
def test_the_gate_stops_only_a_forest_that_is_behind_in_both_errors(
    tmp_path, forest, softmax, stops
):
    """The errors are made up, as a real decay takes hundreds of steps."""
    trials = {}
    for head, (top1, top5) in {"forest": forest, "softmax": softmax}.items():
        trials[head] = [Trial(name=head, settings={})]
        stored = {"errors": {1: top1, 5: top5}, "lowest_errors": {1: 1, 5: 0}}
        stored |= {"epochs": 1, "is_whole": True}
        write_stored("outcome", tmp_path / head / "trial.json", stored)
    plan = Plan(
        k=5,
        seeds=[0],
        growth=0,
        variants={head: {"head": head} for head in trials},
        trials=trials,
        fingerprint="",
        holdout_per_class=100,
        holdout_sizes=[100] * 25,
    )
    objection = Search(tmp_path, plan).objection(gate=1.1)
    assert "clearly behind" in objection if stops else objection is None


def test_a_pair_a_grid_a_fair_sweep_and_a_study_agree_on_the_same_runs(command, tmp_path):
    shared = [command[1], "data.holdout_per_class=10", "sweep.growth=0"]
    fair = "sweep=fair", "sweep.rates=1", "experiment=probe", *ON_VECTORS, "train.epochs=3"
    write_vectors(tmp_path / "vectors.npz", **vector_arrays(separation=1))
    sweep = dndfnet.train(*fair, *shared, f"run_dir={tmp_path / 'fair'}")
    file = STUDY.replace("pilot}", "pilot, seeds: [0, 1, 2]}").replace(", gate: 1.1", "")
    write_study(tmp_path, file.replace("sweep.rates=2", "sweep.rates=1"))
    study = dndfnet.train(*command, *shared)
    theirs = f"[{','.join(map(str, runs_in(study / 'control')))}]"
    both = "split=val", "names=[Forest,Control]"
    reports = [
        report(study),
        dndfnet.evaluate(sweep, both[1]),
        dndfnet.evaluate(study / "forest", f"baseline={study / 'control'}", *both),
        dndfnet.evaluate(runs_in(study / "forest"), f"baseline={theirs}", *both),
    ]
    words = re.sub(r"^After .*? head, ", "", reports[0]["verdict"])
    assert "over 3 seeds" in words
    for found in reports:
        assert any(words.lower() in each.lower() for each in (found["verdict"], *found["cautions"]))
        assert found["pairs"][0]["across_runs"] == reports[0]["pairs"][0]["across_runs"]


def test_a_sweep_is_planned_run_by_run(command):
    one = ["experiment=probe", command[1], "card=t4", "ranks=2", "train.epochs=100000"]
    hours = succeed("plan", *one).rpartition("GPU-hours")[2].replace(",", "").split()[::2]
    _, total, *_ = succeed("plan", "--multirun", *one, "seed=0,1,2").splitlines()
    count, *ends = map(float, total.split()[1:4])
    assert [count, *ends] == pytest.approx([3, *(3 * float(each) for each in hours)], abs=0.2)


def test_the_status_of_a_study_needs_no_torch(finished):
    program = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules))\n"
    program += "from dndfnet.cli.status import main; main()"
    shown = subprocess.check_output([sys.executable, "-c", program, finished[0]], text=True)
    assert shown.endswith("False\n")
    assert shown.count("finished") == len(
        json.loads((finished[0] / "study.json").read_text())["file"]["stages"]
    )
