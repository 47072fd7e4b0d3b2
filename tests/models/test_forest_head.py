"""Subclasses of `dndfnet.ForestHead`: an empty one, and the three of docs/changing.md."""

import inspect
import re
import runpy
from unittest import mock

import numpy as np
import onnxruntime
import pytest
import torch

import dndfnet
from dndfnet.config import registry
from dndfnet.data.loading import Batch
from dndfnet.forest import reference
from dndfnet.launch.settings import run_config
from dndfnet.models.network import Network
from dndfnet.runtime.distributed import Ranks
from dndfnet.training.step import TrainingStep
from tests.helpers import (
    ON_VECTORS,
    REPOSITORY,
    always_by_class,
    assert_same_run,
    drawn_figures,
    metrics,
    refusal,
    succeed,
    vector_arrays,
    write_vectors,
)
from tests.processes import Job, real_command

IDEAS = "balanced", "annealed", "smoothed"
ROWS = torch.from_numpy(vector_arrays()["x_val"][:9]).float()


def register():
    @dndfnet.register_head("empty")
    class Empty(dndfnet.ForestHead):
        pass

    @dndfnet.register_head("everything")
    class Everything(dndfnet.ForestHead):
        def __init__(self, width, classes, forest):
            super().__init__(width, classes, forest)
            self.gain = torch.nn.Parameter(torch.linspace(0.5, 2, 2**forest.depth - 1))

        def split_logits(self, logits, nodes):
            return (1 + self.progress) * self.gain[nodes] * logits

        def penalty(self, tree, routing):
            return routing.square().sum() + 0.01 * tree.splits.weight.abs().sum()

        def leaf_rule(self, counts):
            return counts / counts.sum(0).sqrt().clamp_min(1e-6)

    return runpy.run_module("benchmarks.ideas")


@pytest.fixture(autouse=True, scope="module")
def ideas():
    with mock.patch.dict(registry.HEADS), mock.patch.dict(registry._SETTINGS):
        yield register()


def with_the_heads(*arguments):
    register()
    return real_command(*arguments)


@pytest.fixture
def train(tmp_path):
    data = write_vectors(tmp_path / "x.npz")
    shared = ["experiment=probe", *ON_VECTORS, data, "train.epochs=2", "forest.split_inputs=7"]
    shared += ["forest.inputs_per=node", "forest.online_refresh=50", "network.dropout=[0,0,0.2]"]

    def run(name, *overrides, ranks=1):
        arguments = "train", *shared, *overrides, f"run_dir={tmp_path / name}"
        if ranks == 1:
            succeed(*arguments)
        else:
            outcomes = Job(ranks, with_the_heads, *arguments).results()
            assert not any(each.status for each in outcomes), outcomes
        return tmp_path / name

    return run


@pytest.mark.parametrize(("schedule", "ranks"), [("online", 1), ("gradient", 1), ("batch", 3)])
def test_an_empty_subclass_trains_and_resumes_as_the_stock_forest(train, schedule, ranks):
    own = f"forest.leaf_schedule={schedule}"
    train("empty", own, "head=empty", "train.max_steps=3", ranks=ranks)
    assert_same_run(
        train("empty", own, "head=empty", ranks=ranks), train("stock", own, ranks=ranks)
    )


def predictions(run, folder, *options):
    """Of the safetensors export, which the run and the ONNX export must repeat."""
    succeed("export", f"run={run}", f"out={folder / run.name}.safetensors", *options)
    return dndfnet.load(f"{folder / run.name}.safetensors")(ROWS)


def through_onnx(run, folder):
    succeed("export", f"run={run}", f"out={folder / run.name}.onnx")
    session = onnxruntime.InferenceSession(f"{folder / run.name}.onnx")
    return torch.from_numpy(session.run(None, {"vectors": ROWS.numpy()})[0])


def test_an_empty_subclass_is_scored_drawn_and_exported_as_the_stock_forest(train, tmp_path):
    found = []
    for run in (train("empty", "head=empty"), train("stock")):
        with drawn_figures() as drawn:
            scores = [
                dndfnet.evaluate(run, *o)["log_loss"] for o in (["paths=2"], ["temperature=2"], [])
            ]
        lines = {n: [x.get_xydata().tolist() for x in f.axes[0].lines] for n, f in drawn.items()}
        exported = [predictions(run, tmp_path, *o).tolist() for o in (["paths=2"], [])]
        found.append((scores, lines, exported))
    assert found[0] == found[1] and {"split_outputs", "leaf_entropy"} <= lines.keys()
    expected = torch.tensor(exported[-1])
    torch.testing.assert_close(
        through_onnx(tmp_path / "empty", tmp_path), expected, atol=1e-4, rtol=0
    )


def test_changed_logits_reach_every_way_to_predict(train, tmp_path):
    run = train("run", "head=everything", "train.max_steps=6")
    model = dndfnet.load(run)
    (head,), (features,) = model.network.heads, model.network.features(ROWS)
    assert head.progress == 6 / 8 and not torch.equal(head.gain, torch.linspace(0.5, 2, 15))
    votes = [
        reference.prediction(1.75 * head.gain * linear_logits(tree, features), tree.leaves.T)
        for tree in head.trees
    ]
    expected = torch.stack(votes).mean(0).log().float()
    ways = [model(ROWS), model(ROWS[:1].expand(9, -1))[:1], through_onnx(run, tmp_path)]
    ways += [predictions(run, tmp_path), predictions(run, tmp_path, "paths=16")]
    for found in ways:
        torch.testing.assert_close(found, expected[: len(found)], atol=1e-4, rtol=1e-4)
    assert dndfnet.evaluate(run)["log_loss"] == pytest.approx(metrics(run)[-1]["held_out_loss"])


def linear_logits(tree, features):
    return features @ tree.splits.matrix().T + tree.splits.bias


@pytest.mark.parametrize(
    ("head", "schedule"),
    [
        ("balanced", "batch"),
        ("annealed", "gradient"),
        ("smoothed", "online"),
        ("everything", "batch"),
    ],
)
def test_a_run_is_the_same_for_any_micro_batch_and_ranks(train, monkeypatch, head, schedule):
    own = f"head={head}", f"forest.leaf_schedule={schedule}", "forest.lr_multiplier=5"
    whole = train("whole", *own)
    assert metrics(whole)[-1]["loss"] != metrics(train("stock", *own[1:]))[-1]["loss"]
    always_by_class(monkeypatch)
    ranks = 3 if head == "everything" else 1
    assert_same_run(train("cut", *own, "train.micro_batch_size=7", ranks=ranks), whole, 1e-3)
    assert ("balanced/divergence/head0" in metrics(whole)[-1]) == (head == "balanced")


def one_step(head, *overrides):
    """Gives the network before a plain step at rate 1 and after it, with the step's samples."""
    sizes = "forest.trees=1", "forest.depth=3", "forest.split_inputs=999", "forest.lr_multiplier=1"
    plain = (
        "train.momentum=0",
        "train.weight_decay=0",
        "network.dropout=[0,0,0]",
        "forest.floor=0",
        "forest.reference_trees=1",
    )
    body = (
        "backbone.name=lenet",
        "backbone.taps=1",
        "data.image_size=28",
        "train.micro_batch_size=4",
    )
    scaling = "network.normalize_features=false", "network.standardize_features=false"
    config = run_config([f"head={head}", *sizes, *plain, *body, *scaling, *overrides])
    torch.manual_seed(0)
    network, images = Network(config, 3), torch.randint(256, (10, 28, 28, 3), dtype=torch.uint8)
    network.heads[0].reach(0.5)
    before, labels = Network(config, 3), torch.arange(10) % 3
    before.load_state_dict(network.state_dict())
    batches = [Batch(images[part], labels[part], part, []) for part in torch.arange(10).split(4)]
    TrainingStep(network, config, Ranks(torch.device("cpu"))).run(0, batches, labels.numpy(), 1.0)
    return before.double(), network, images, labels


@pytest.mark.parametrize("head", ["balanced", "annealed"])
def test_the_gradient_is_that_of_float64_autograd_on_the_whole_batch(head):
    before, after, images, labels = one_step(head, "balanced.strength=2")
    (tree,), (features,) = before.trees, before.features(images)
    f = features @ tree.splits.weight.T + tree.splits.bias
    loss = reference.loss(f / 3**0.5 if head == "annealed" else f, tree.leaves.T, labels).mean()
    if head == "balanced":
        share = reference.routing(f).mean(0)
        loss = loss + 2 * (share * (8 * share).log()).sum()
    loss.backward()
    for (name, old), new in zip(before.named_parameters(), after.parameters(), strict=True):
        np.testing.assert_allclose((old - new).detach(), old.grad, atol=2e-5, err_msg=name)


def test_the_leaf_rule_is_applied_in_every_iteration():
    own = "forest.leaf_schedule=batch", "forest.fit_when=before", "forest.leaf_iterations=3"
    before, after, images, labels = one_step("smoothed", *own, "smoothed.prior=0.6")
    (tree,), (features,) = before.trees, before.features(images)
    f, pi = (features @ tree.splits.weight.T + tree.splits.bias).detach(), torch.full((8, 3), 1 / 3)
    for _ in range(3):
        counts = reference.responsibilities(f, pi, labels).T @ torch.eye(3).double()[labels] + 0.2
        pi = counts / counts.sum(1, keepdim=True)
    np.testing.assert_allclose(after.trees[0].leaves.T, pi, atol=1e-5)


def test_a_subclass_is_told_once_what_slows_it(tmp_path):
    def said(head):
        own = (
            "experiment=probe",
            write_vectors(tmp_path / "x.npz"),
            "train.epochs=2",
            f"head={head}",
        )
        return succeed("train", *own, *ON_VECTORS, f"run_dir={tmp_path / head}")

    assert (said("annealed").count("is slower"), said("empty").count("is slower")) == (1, 0)


@pytest.mark.parametrize(
    ("method", "override", "message"),
    [
        ({"split_logits": lambda _, logits, nodes: logits - logits.mean(0)}, "", "by itself"),
        ({"penalty": lambda _, tree, routing: routing}, "", "one number"),
        ({"leaf_rule": lambda _, counts: counts / counts.sum(1, keepdim=True)}, "", "NaN"),
        ({"leaf_rule": lambda _, counts: counts.T}, "", "[leaves, classes]"),
        ({"penalty": lambda _, tree, routing: routing.detach().max()}, "", "no gradient"),
        ({"split_logit": lambda _, logits, nodes: logits}, "", "Did you mean split_logits?"),
        ({"leaves_rule": lambda _, counts: counts}, "", "Did you mean leaf_rule?"),
        ({"forward": lambda self, features: self.forest(2 * features)}, "", "does not call"),
        ({"leaf_rule": lambda _, counts: counts}, "forest.leaf_schedule=gradient", "never call"),
    ],
)
def test_a_method_that_cannot_work_is_refused(tmp_path, method, override, message):
    dndfnet.register_head("faulty")(type("Faulty", (dndfnet.ForestHead,), method))
    own = "experiment=probe", write_vectors(tmp_path / "x.npz"), f"run_dir={tmp_path / 'run'}"
    assert message in refusal("train", *own, "head=faulty", *override.split())


def test_the_guide_shows_the_classes_that_are_tested_here(ideas):
    """But for their annotations."""

    def bare(text):
        return re.sub(r"(?<=\w): (Tensor|Any|int)\b| -> \w+", "", text)

    guide = (REPOSITORY / "docs/changing.md").read_text()
    for name in IDEAS:
        for method in filter(inspect.isfunction, vars(ideas[name.capitalize()]).values()):
            assert bare(inspect.getsource(method)) in guide
    blocks = re.findall(r"```python\n(.*?)```", guide, re.DOTALL)
    assert max(block.count("\n") for block in blocks) < 25


def test_the_cost_counts_a_subclasss_own_weights(ideas):
    def weights(head):
        config = run_config(["experiment=probe", f"head={head}", "forest.depth=4"]).for_vectors(9)
        return Network(config, 3).heads[0].cost().weights

    assert weights("everything") - weights("forest") == 15
