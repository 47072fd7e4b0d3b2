"""What a budget buys, and what the plan says."""

import re
import shlex
from dataclasses import replace
from functools import cache
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dndfnet.config.cards import CARDS
from dndfnet.config.overrides import choices
from dndfnet.launch.settings import run_config
from dndfnet.planning.forecast import Forecast
from dndfnet.planning.timing import IMAGENET_FILE_BYTES, loading_rate
from dndfnet.studies.budget import Budget, Cost, cost_key
from dndfnet.studies.plan import Planner, _about_the_verdict
from dndfnet.studies.runner import begin
from dndfnet.studies.schedule import jobs_in_turn, waits_for_gpus
from dndfnet.studies.staged import StagedStudy
from tests.helpers import command, succeed, write_vectors
from tests.studies.helpers import STUDY, write_study


@pytest.fixture(autouse=True, scope="module")
def each_network_is_measured_once():
    """The plans below share most of their runs, and a forecast of one takes half a second."""
    known = {}

    def forecast(config, *hardware):
        key = cost_key("", config), config.precision, config.data.workers, *hardware
        if key not in known:
            known[key] = Forecast(config, *hardware)
        return known[key]

    with mock.patch("dndfnet.studies.plan.Forecast", forecast):
        yield


@cache
def table2():
    return StagedStudy.of(["study=table2", "run_dir=/nowhere"])


@given(
    hours=st.floats(0.1, 30_000),
    costs=st.lists(st.floats(0.01, 300), min_size=10, max_size=10),
    end=st.sampled_from(["least", "most"]),
)
@settings(derandomize=True, deadline=None, max_examples=60)
def test_no_budget_pays_for_half_of_a_pair_or_for_other_rows_before_it(hours, costs, end):
    study = table2()
    of_stage = dict(zip(study.file.stages, costs, strict=True))
    budget = Budget(study, lambda name, _: Cost(of_stage[name], 3 * of_stage[name]))
    budget.left = hours
    paid = budget.paid(end)
    assert ("forest" in paid) == ("control" in paid) == bool(paid)
    assert not paid or getattr(budget.gpu_hours(*paid), end) <= hours * (1 + 1e-9)


@pytest.mark.parametrize("hours", [20, 200, 2000, 20000])
def test_a_plan_buys_a_verdict_or_says_what_would(hours):
    plan = ["study=table2", "card=a100", f"study.gpu_hours={hours}"]
    said = command("plan", *plan).output
    if "The budget buys the verdict:" not in said:
        assert "not comparable with the paper" in said
        offered = shlex.split(re.search(r"add these overrides:\n(.*)", said)[1])
        said = succeed("plan", *plan, *offered)
        assert "The budget buys the verdict:" in said and "not comparable with the paper" in said


def test_the_plan_has_what_an_application_asks_for():
    given = "card=h100", "study.gpus=64", "study.gpus_per_node=8", "train.epochs=300"
    said = succeed("plan", "study=table2", *given)
    assert re.search(r"forest +3 +8 +64 +384 +216 +\d+:00:00 +tf32", said)
    assert "baseline, ten_crops, bvlc and seven_models take one GPU each" in said
    assert "hours on the clock" in said
    assert "train.epochs=300 reaches forest, control, literal, seeds." in said
    assert "heads alone" not in said


@given(
    at_once=st.integers(1, 40),
    a_node=st.sampled_from([1, 4, 8]),
    lengths=st.lists(st.floats(0.01, 100), min_size=30, max_size=30),
)
@settings(derandomize=True, deadline=None, max_examples=40)
def test_no_lengths_of_the_jobs_take_a_study_past_its_gpus_at_once(at_once, a_node, lengths):
    limits = {"gpus_at_once": at_once, "gpus_per_node": a_node}
    study = replace(table2(), settings=table2().settings.model_copy(update=limits))
    tasks = {name: range(stage.jobs) for name, stage in study.file.stages.items()}
    waits = waits_for_gpus(study, jobs_in_turn(study, tasks), dict.fromkeys(tasks, 1.0))
    spans = {}
    for (job, earlier), length in zip(waits.items(), lengths, strict=False):
        start = max((spans[other][1] for other in earlier), default=0)
        spans[job] = start, start + length
    assert len(spans) == sum(map(len, tasks.values()))
    for moment, _ in spans.values():
        running = [job for job, (start, end) in spans.items() if start <= moment < end]
        assert sum(study.gpus(job.stage) for job in running) <= at_once


def test_on_one_card_the_clock_shows_all_the_gpu_hours():
    study = StagedStudy.of(["study=table2", "study.gpus_at_once=1"])
    budget = Budget(study, lambda name, _: Cost() if name == "data" else Cost(1, 3))
    assert budget.wall_clock() == pytest.approx(budget.gpu_hours(*study.file.stages))


@pytest.mark.parametrize(("card", "has_bfloat16"), [("a100", True), ("v100", False)])
def test_the_offer_keeps_all_classes_as_long_as_it_can(card, has_bfloat16, monkeypatch):
    def estimate(_planner, name, config):
        hours = config.backbone.width**2 * (0.6 if config.precision == "bfloat16" else 1)
        return Cost(hours, hours) if name in ("forest", "control") else Cost()

    monkeypatch.setattr(Planner, "_estimate", estimate)
    study = StagedStudy.of(["study=table2", f"card={card}", "study.gpus=1", "run_dir=/nowhere"])
    offer = Planner(study)._offer(3)
    assert ("precision=bfloat16" in offer) == has_bfloat16 == ("first_classes" not in offer)
    assert "may still fit" not in offer


def test_an_offer_of_fewer_classes_names_a_comparable_verdict_that_may_fit(monkeypatch):
    def estimate(_planner, name, config):
        hours = config.backbone.width**2
        return Cost(hours / 2, hours) if name in ("forest", "control") else Cost()

    monkeypatch.setattr(Planner, "_estimate", estimate)
    study = StagedStudy.of(["study=table2", "card=a100", "study.gpus=1", "run_dir=/nowhere"])
    offer = Planner(study)._offer(3)
    assert "may still fit, as it needs 2 to 4" in offer and "data.first_classes=500" in offer


def test_idle_gpus_of_whole_nodes_are_spent_and_planned_but_slow_no_run(tmp_path, monkeypatch):
    file = STUDY.replace("pilot}", "pilot, gpus: 8}").replace("softmax}", "softmax, gpus: 1}")
    file = file.replace("train.epochs=3", "train.epochs=15")
    given = write_study(tmp_path, file), write_vectors(tmp_path / "x.npz")
    study = StagedStudy.of([*given, f"run_dir={tmp_path}/study", "study.gpus_per_node=8"])
    begin(study, Planner(study))
    monkeypatch.setenv("DNDFNET_ALLOCATED_GPUS_A_NODE", "8")
    said = succeed("train", f"run_dir={study.folder}", "--stage=pilot")
    assert "allocated 8 GPUs to this job, which uses 1" in said

    runs = study.work("pilot").statuses()
    used = sum(run.gpu_hours - run.idle_gpu_hours for run in runs)
    assert study.spent() == pytest.approx(8 * used)
    budget = Budget(study, lambda _name, _config: Cost(1, 1))
    assert budget.hours["control"].most < used
    for name in ("forest", "control"):
        assert budget.gpu_hours(name).most == pytest.approx(8 * budget.hours[name].most)


def test_a_control_that_no_longer_matches_is_named():
    study = StagedStudy.of(["study=table2", "stages.forest.train.epochs=9", "stages.forest.gpus=2"])
    assert "now differ in train.epochs" in next(_about_the_verdict(study))
    assert [study.gpus(name) for name in ("forest", "seeds", "control")] == [2, 2, 12]


@pytest.mark.parametrize("name", choices("study", None))
def test_every_study_that_ships_composes(name, tmp_path):
    study = StagedStudy.of([f"study={name}", f"data.root={tmp_path}"])
    study.check()
    assert all(study.scoring(row.stage).models for row in study.file.rows.values())


@pytest.mark.parametrize(
    ("given", "precision"),
    [("card=v100", "float32"), ("device=cpu", "float32"), ("precision=bfloat16", "bfloat16")],
)
def test_every_row_has_one_precision_and_the_card_has_it(given, precision):
    study = StagedStudy.of(["study=table2", given])
    assert {study.configs(row.stage)[0].precision for row in study.file.rows.values()} == {
        precision
    }


def test_the_pilots_trees_have_as_many_turns_as_the_real_ones():
    for name, images in (("pilot", 25 * 1181), ("forest", 1_281_167)):
        config = table2().configs(name)[0]
        steps = config.train.epochs * -(-images // config.train.batch_size)
        assert config.forest.steps_a_tree(steps) == pytest.approx(1300, abs=1)


def hours_of(*overrides, ranks=1, card=CARDS["h100"], **options):
    return Forecast(run_config(["experiment=paper", *overrides]), ranks, card, **options).hours


def test_the_hours_count_the_bandwidth_the_network_and_the_scorings():
    small = "backbone.width=0.25", "precision=tf32"
    least, most = hours_of(*small, ranks=8)
    assert hours_of(*small, ranks=8, card=replace(CARDS["h100"], bandwidth=30))[0] > 5 * least
    # Each of 12,812 whole steps sends over 0.3 GB, at 3 GB a second between nodes and 10 within.
    assert most - hours_of(*small, ranks=8, gpus_a_node=8)[1] > 12_812 * 0.07 / 3600
    assert hours_of(*small, "train.eval_every=1000", ranks=8)[0] < least


def test_a_stage_that_reads_files_is_priced_so_without_a_data_root():
    planner = Planner(StagedStudy.of(["study=table2", "card=h100"]))
    (bvlc,) = planner.study.configs("bvlc")
    decoding = bvlc.train.epochs * 1_281_167 / loading_rate(bvlc.data, IMAGENET_FILE_BYTES) / 3600
    assert planner.budget().hours["bvlc"].least > 0.99 * decoding > 13


def test_the_pilot_shrinks_the_network_with_the_data():
    pilot, forest = (table2().configs(name)[0] for name in ("pilot", "forest"))
    share = pilot.train.batch_size / forest.train.batch_size
    assert pilot.backbone.width**2 == pytest.approx(share, rel=0.05)
    tried = {(run.train.lr, run.train.weight_decay) for run in table2().configs("pilot")}
    assert len(tried) == 9 and (forest.train.lr, forest.train.weight_decay) in tried


def test_the_printed_method_is_paid_for_after_the_verdict_and_takes_none_of_our_rules():
    study = StagedStudy.of(["study=table2", "forest.max_norm=4", "forest.trees=5"])
    order = study.file.in_order()
    assert order.index("literal") == order.index("control") + 1
    (literal,) = study.configs("literal")
    assert (literal.forest.max_norm, literal.forest.trees) == (None, 5)


@pytest.mark.parametrize(
    "study, stage, key, override",
    [
        ("assumptions", "literal", "forest.level_gain", "2"),
        ("assumptions", "literal", "forest.catch_up_steps", "3"),
        ("assumptions", "dropout", "network.dropout", "[0.1,0.1,0.1]"),
        ("assumptions", "raw_features", "network.standardize_features", "true"),
        ("assumptions", "no_bound", "forest.max_norm", "4"),
        ("assumptions", "no_level_gain", "forest.level_gain", "2"),
        ("assumptions", "fit_before", "forest.fit_when", "after"),
        ("assumptions", "fit_from_uniform", "forest.fit_from", "last"),
        ("assumptions", "no_scouts", "forest.scouts", "4"),
        ("assumptions", "quarter_softmax", "data.train_per_class", "500"),
        ("ladder", "unbounded", "forest.max_norm", "4"),
        ("ladder", "no_level_gain", "forest.level_gain", "2"),
        ("single_pass", "whole", "train.statistics_samples", "10"),
    ],
)
def test_no_override_undoes_what_a_row_is_named_for(study, stage, key, override):
    changed = StagedStudy.of([f"study={study}", f"{key}={override}"])
    assert key not in changed.reaching(stage)
