"""A sweep of a forest's subclass keeps its report once the plug-in is gone."""

from unittest import mock

import dndfnet
from dndfnet.config import registry
from tests.helpers import ON_VECTORS, command, report, write_vectors


class Subclass(dndfnet.ForestHead):
    def __init__(self, width, classes, forest):
        super().__init__(width, classes, forest)


def test_stored_results_give_the_same_report_without_the_plugin(tmp_path):
    fair = ["-m", "sweep=fair", "sweep.growth=0", "sweep.rates=2", "sweep.seeds=2", "evaluate=true"]
    fair += ["experiment=probe", *ON_VECTORS, write_vectors(tmp_path / "x.npz"), "train.epochs=2"]
    with (
        mock.patch.dict(registry.HEADS),
        mock.patch.dict(registry._SETTINGS),
        mock.patch.dict(registry._CODE),
        mock.patch.object(registry, "_FORESTS", {"forest"}),
    ):
        dndfnet.register_head("gone")(Subclass)
        sweep = dndfnet.train(*fair, "head=gone,softmax", f"run_dir={tmp_path}/sweep")
        before = report(sweep)
    outcome = command("eval", f"run={sweep}")
    assert outcome.status == 0, outcome.output
    assert report(sweep) == before
