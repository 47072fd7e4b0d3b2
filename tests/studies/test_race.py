"""The forest and its control while they train."""

import json
import re
from pathlib import Path

import pytest

import dndfnet
from dndfnet.studies.study import Work
from tests.helpers import ON_VECTORS, metrics, succeed, vector_arrays, write_vectors
from tests.studies.helpers import STUDY, write_study


@pytest.fixture
def data(tmp_path):
    return write_vectors(tmp_path / "x.npz", **vector_arrays(separation=1))


def watch(monkeypatch, stopping):
    """Gives the list of the runs that are trained. One of them stops all, at its step 8."""
    trained, perform = [], Work.perform

    def noting(work, config, ranks, stop):
        trained.append("/".join(Path(config.run_dir).parts[-2:]))
        if len(trained) != stopping:
            return perform(work, config, ranks, stop)
        train = config.train.model_copy(update={"max_steps": 8})
        perform(work, config.model_copy(update={"train": train}), ranks, stop)
        Path(config.run_dir, "trial.json").unlink()
        return False

    monkeypatch.setattr(Work, "perform", noting)
    return trained


def test_seeds_train_in_pairs_and_are_shown_at_the_epoch_that_both_have(
    data, tmp_path, monkeypatch
):
    file = re.sub(r".*pilot: .*\n", "", STUDY).replace("tuned_by: pilot", "seeds: [0, 1, 2]")
    study = tmp_path / "study"
    command = write_study(tmp_path, file), data, "train.eval_every=1", f"run_dir={study}"
    trained = watch(monkeypatch, stopping=4)
    with pytest.raises(KeyboardInterrupt):
        dndfnet.train(*command)

    def errors(seed, step):
        runs = (study / stage / str(seed) for stage in ("forest", "control"))
        return [metrics(run)[step - 1]["held_out_top1_error"] for run in runs]

    shown = succeed("status", study)
    assert "no verdict" in shown and "2 of 3 runs" in shown and "1 of 3 runs" in shown
    assert re.search(r"\n1 +2 +{:.2f} +{:.2f}".format(*errors(1, 8)), shown)
    assert "no verdict" in succeed("eval", f"run={study}")
    race = json.loads((study / "eval/tables.json").read_text())["tables"]["race"]
    assert [[*row.values()][:4] for row in race] == [
        ["0", "3", *errors(0, 12)],
        ["1", "2", *errors(1, 8)],
    ]

    dndfnet.train(*command)
    order = ["forest/0", "control/0", "forest/1", "control/1", "control/1", "forest/2", "control/2"]
    assert trained == order
    assert not (study / "eval/tables/race.csv").exists()
    mean = sum(errors(seed, 12)[0] for seed in range(3)) / 3
    assert re.search(rf"forest +finished +3 of 3 runs .* {mean:.2f}", succeed("status", study))


def test_a_sweep_counts_its_trials_and_the_time_that_is_left(data, tmp_path, monkeypatch):
    sweep = ["sweep=fair", "sweep.growth=0", "sweep.rates=2", "experiment=probe", *ON_VECTORS]
    sweep += [data, "train.epochs=3", f"run_dir={tmp_path / 'fair'}"]
    trained = watch(monkeypatch, stopping=2)
    with pytest.raises(KeyboardInterrupt):
        dndfnet.train(*sweep)
    shown = succeed("status", tmp_path / "fair")
    assert re.search(r"In all +1 of 4 trials, 0 of 4 further seeds +[\d.]+ min", shown)
    dndfnet.train(*sweep)
    assert [name[-1] for name in trained[-4:]] == [*"1122"]
