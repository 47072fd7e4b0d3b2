"""The GPU's path, on the stand-in: the same numbers as a CPU's, in the planned room and waits."""

import json
import os
from functools import partial

import pytest
import torch

from dndfnet.runtime.run_dir import RunDir, runs_in
from dndfnet.training.step import TrainingStep
from tests.gpu.published_step import published_step
from tests.gpu.stand_in import Card, misfit
from tests.helpers import (
    NO_BATCH_NORM,
    ON_VECTORS,
    always_by_class,
    assert_same_run,
    command,
    metrics,
    report,
    succeed,
    vector_arrays,
    write_vectors,
)
from tests.processes import Job

pytestmark = pytest.mark.skipif(bool(misfit()), reason=misfit() or "")


def on_the_card(card, commands):
    """Gives each command's outcome, the card, and what each step asked of it."""
    card.plug_in()
    steps, step = [], TrainingStep.run

    def watched(*arguments):
        waits, known, card.products = card.waits, set(card.variants), set()
        result = step(*arguments)
        new = set(card.variants) - known
        steps.append({"waits": card.waits - waits, "new": new, "products": set(card.products)})
        return result

    TrainingStep.run = watched
    outcomes = [command(*each) for each in commands]
    card.allocations = []
    switches = {"cudnn": torch.backends.cudnn, "matmul": torch.backends.cuda.matmul}
    state = {name: each.allow_tf32 for name, each in switches.items()} | dict(os.environ)
    return outcomes, card, steps, state


def run(*commands, ranks=1, status=0, **card):
    results = Job(ranks, on_the_card, Card(**card), commands).results()
    assert [each.status for each in results[0][0]] == [status] * len(commands), results[0][0]
    return results[0]


@pytest.fixture
def vectors(tmp_path):
    """Two steps of eight samples. 13 features and 7 nodes are no multiples of 8."""
    data = write_vectors(tmp_path / "x.npz", **vector_arrays(2, train=8, val=2, width=13))
    sizes = "forest.depth=3", "forest.split_inputs=5", "train.batch_size=8", "train.epochs=1"
    return ["experiment=probe", *ON_VECTORS, data, *sizes, "train.eval_train_images=0"]


@pytest.mark.parametrize(
    ("settings", "capability"),
    [
        ("forest.leaf_schedule=online forest.online_refresh=8", (8, 0)),
        ("forest.leaf_schedule=epoch forest.inputs_per=node", (8, 0)),
        ("forest.leaf_schedule=batch forest.inputs_per=node forest.trees_per_step=one", (6, 0)),
    ],
)
def test_each_leaf_schedule_stops_continues_and_ends_as_on_a_cpu(
    vectors, tmp_path, settings, capability
):
    train = ["train", *vectors, *settings.split(), "forest.leaf_iterations=2"]
    train += ["forest.init_scale=1"]  # near zero, the biases' gradient cancels down to rounding
    succeed(*train, f"run_dir={tmp_path}/cpu")
    on_gpu = [*train, "device=auto", f"run_dir={tmp_path}/gpu"]
    _, card, steps, _ = run([*on_gpu, "train.max_steps=1"], on_gpu, capability=capability)
    assert_same_run(tmp_path / "gpu", tmp_path / "cpu", tolerance=1e-4)
    assert bool(card.variants) == (capability >= (7, 0))
    assert [(step["waits"], step["new"]) for step in steps] == [(1, set())] * 2
    assert {size % 8 for step in steps for sizes in step["products"] for size in sizes} == {0}


def test_two_ranks_end_as_one_cpu_does_and_wait_once_more_for_a_leaf_fit(vectors, tmp_path):
    train = ["train", *vectors, "forest.leaf_schedule=batch", "forest.leaf_iterations=2"]
    succeed(*train, f"run_dir={tmp_path}/cpu")
    _, _, steps, state = run([*train, "device=cuda", f"run_dir={tmp_path}/gpu"], ranks=2)
    assert_same_run(tmp_path / "gpu", tmp_path / "cpu", tolerance=1e-4)
    assert [step["waits"] for step in steps] == [2, 2]
    assert "dndfnet-triton-" in state["TRITON_CACHE_DIR"]


def test_by_class_two_ranks_end_as_one_dense_cpu_does(vectors, tmp_path):
    train = ["train", *vectors, "forest.leaf_schedule=batch", "forest.scouts=1", "forest.trees=1"]
    train += ["forest.inputs_per=node", "forest.leaf_iterations=2"]
    succeed(*train, f"run_dir={tmp_path}/cpu")
    on_gpu = [[*train, "device=cuda", f"run_dir={tmp_path}/gpu"]]
    (((outcome,), _, steps, _), _) = Job(2, by_class_on_the_card, Card(), on_gpu).results()
    assert outcome.status == 0, outcome.output
    assert_same_run(tmp_path / "gpu", tmp_path / "cpu", tolerance=1e-4)
    # No dense product. One wait for each of the two supports, whatever the number of classes.
    assert [(step["products"], step["waits"]) for step in steps] == [(set(), 2 + 2)] * 2


def test_the_host_waits_six_times_in_a_step_of_the_papers_three_forests(small, tmp_path):
    """Only the threshold for going by class is lowered. The first step also catches up."""
    train = ["train", "experiment=paper", *small, "backbone.name=googlenet", "data.image_size=32"]
    train += ["train.batch_size=21", "train.micro_batch_size=10", "train.statistics_samples=6"]
    train += ["device=cuda", "train.lr=0.002"]
    train += ["forest.trees=1", "forest.catch_up_steps=3", "forest.catch_up_turns=1"]
    train += ["forest.leaf_iterations=2"]
    train += ["data.workers=0", "train.eval_train_images=0", f"run_dir={tmp_path}/run"]
    (((outcome,), _, steps, _), _) = Job(2, by_class_on_the_card, Card((6, 0)), [train]).results()
    assert outcome.status == 0, outcome.output
    # The gradient's supports, the deal of classes to ranks, a support for each fit, and the loss.
    assert [step["waits"] for step in steps] == [1 + 1 + 3 + 1] * 2


def by_class_on_the_card(card, commands):
    always_by_class(pytest.MonkeyPatch())
    return on_the_card(card, commands)


def test_images_train_in_bfloat16_and_are_scored_and_predicted_as_on_a_cpu(
    small, pictures, tmp_path
):
    train = ["train", *small, *NO_BATCH_NORM, "backbone.taps=1", "forest.trees=1"]
    train += ["train.max_steps=1", "train.micro_batch_size=10", "train.eval_train_images=0"]
    succeed(*train, f"run_dir={tmp_path}/cpu", "evaluate=true")
    expected, predict = (
        report(tmp_path / "cpu"),
        ["predict", tmp_path / "cpu", pictures / "val/red"],
    )
    (*_, predicted), card, steps, state = run(
        [*train, "device=cuda", "precision=bfloat16", f"run_dir={tmp_path}/gpu"],
        ["eval", f"run={tmp_path}/cpu", "device=cuda", "rescore=true"],
        [*predict, "device=cuda"],
    )
    (ours,), (theirs,) = metrics(tmp_path / "gpu"), metrics(tmp_path / "cpu")
    assert ours["loss"] == pytest.approx(theirs["loss"], rel=0.05)
    assert ours["loss"] != theirs["loss"] and not steps[0]["new"]
    assert any(torch.bfloat16 in variant for variant in card.variants)
    assert report(tmp_path / "cpu")["log_loss"] == pytest.approx(expected["log_loss"], rel=1e-4)
    assert predicted.output == succeed(*predict, "device=cpu")
    assert not state["cudnn"] and not state["matmul"]


def test_the_sizes_that_the_planner_chose_are_recorded_and_tf32_is_on_by_name(vectors, tmp_path):
    train = ["train", *vectors, "experiment=paper", "device=cuda", "precision=tf32"]
    train += ["train.batch_size=16", "forest.leaf_iterations=1", "cluster.memory_gib=8"]
    _, card, _, state = run([*train, f"run_dir={tmp_path}/a"])
    (start,) = json.loads((tmp_path / "a/provenance.json").read_text())["starts"]
    assert start["planned"].keys() == {"train.micro_batch_size", "forest.routing_cache_gib"}
    assert state["matmul"] and card.allowed_share == pytest.approx((8 - 0.9) / 16)


def test_the_job_script_takes_tf32_only_for_a_new_run_whose_precision_is_open(vectors, tmp_path):
    def train(name, *more):
        return ["train", *vectors, "device=cuda", f"run_dir={tmp_path / name}", *more]

    outcomes, *_ = run(
        train("new", "--prefer-tf32", "train.max_steps=1"),
        train("new", "--prefer-tf32"),
        train("given", "--prefer-tf32", "precision=float32"),
        train("begun", "train.max_steps=1"),
        train("begun", "--prefer-tf32"),
        capability=(8, 0),
    )
    run(train("old", "--prefer-tf32"), capability=(7, 0))
    assert "Continuing" in outcomes[1].output and "keeps its own" not in outcomes[1].output
    found = {name.name: RunDir(name).read_config().precision for name in runs_in(tmp_path)}
    assert found == {"new": "tf32", "given": "float32", "begun": "float32", "old": "float32"}


def test_too_little_host_memory_is_refused(vectors, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "2000")
    (outcome,), *_ = run(["train", *vectors, "device=cuda", f"run_dir={tmp_path}/r"], status=1)
    assert "host memory" in outcome.output and "--mem=3G" in outcome.output


def test_a_published_step_on_a_large_card_takes_few_operations():
    (step,) = Job(1, partial(published_step, step=1000), 80, (8, 0), 12).results()
    assert step["operations"] < 20_000 and step["fits"]
    assert {sizes for sizes in step["products"] if {32_767, 500} & set(sizes)} == set()


@pytest.mark.parametrize(
    ("capability", "ranks", "number"), [((7, 0), 12, 0), ((6, 0), 4, 0), ((6, 0), 12, 1000)]
)
def test_the_first_and_a_later_published_step_fit_in_12_gb(capability, ranks, number):
    work = partial(published_step, step=number, real_passes=1)
    (step,) = Job(1, work, 11.17, capability, ranks, "forest.leaf_iterations=1").results()
    assert step["fits"] and step["peak_gib"] + 0.9 < step["planned_gib"] <= 11.17
