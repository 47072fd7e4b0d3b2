"""Do the forests lose in their trees, or in the features that their backbone has learnt?

For each run of `paper` and of the softmax in a folder of `study=assumptions`, this trains a new
forest and a new softmax on the run's frozen features, and prints their top-1 validation errors.

    python -m benchmarks.swapped_heads runs/assumptions
"""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor

import dndfnet
from dndfnet.data.loading import Request, load
from dndfnet.data.splits import Split, open_dataset
from dndfnet.errors import UserError
from dndfnet.inference.saved_run import SavedRun
from dndfnet.runtime.metrics_log import read_metrics
from dndfnet.runtime.run_dir import RunDir, runs_in

# One tree for 1,300 turns, as in the study. The features are standardized already.
NEW_HEAD = (
    "experiment=paper device=cpu wandb.mode=disabled network.standardize_features=false "
    "forest.trees=1 forest.depth=6 forest.split_inputs=64 forest.fit_per_class=0 "
    "train.epochs=100 train.eval_every=100 train.batch_size=250 train.micro_batch_size=250 "
    "train.weight_decay=0.06"
)


@torch.no_grad()
def features_of(run: SavedRun, split: Split) -> tuple[Tensor, np.ndarray]:
    """All three heads' inputs side by side, and the labels."""
    network, data = run.network(torch.device("cpu")), run.config.data
    images = open_dataset(data, split, run.classes)
    parts = torch.arange(len(images)).split(500)
    with load(images, [Request(0, part.numpy()) for part in parts], data, view="eval") as batches:
        features = [torch.cat(network.features(batch.images), dim=1) for batch in batches]
    return torch.cat(features), images.labels


def dimensions(features: Tensor) -> float:
    """e to the entropy of the principal components' shares of the variance."""
    variances = torch.linalg.svdvals(features - features.mean(0)).square()
    return torch.special.entr(variances / variances.sum()).sum().exp().item()


def last_error(run: Path) -> float:
    *_, row = read_metrics(RunDir(run).metrics_file)
    return float(row["held_out_top1_error"])


def measure(run: Path) -> list[float]:
    """The features' dimensions, and the errors of the run's heads and of the two new ones."""
    saved = SavedRun.open(run)
    if saved.checkpoint.step < saved.checkpoint.header["total_steps"]:
        raise UserError(f"{run} has not finished training. Continue its study first.")
    x_train, y_train = features_of(saved, "train")
    x_val, y_val = features_of(saved, "val")
    figures = [dimensions(x_train), last_error(run)]
    with TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        vectors = Path(folder, "features.npz")
        np.savez(vectors, x_train=x_train, y_train=y_train, x_val=x_val, y_val=y_val)
        for head in ("forest", "softmax"):
            places = f"data.root={vectors}", f"data.cache_dir={folder}", f"run_dir={folder}/{head}"
            figures.append(last_error(dndfnet.train(*NEW_HEAD.split(), f"head={head}", *places)))
    return figures


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.swapped_heads", description=__doc__)
    parser.add_argument("study", type=Path)
    study = parser.parse_args().study
    rows = []
    try:
        runs = {stage: runs_in(study / stage) for stage in ("paper", "softmax")}
        if not all(runs.values()):
            raise UserError(f"{study} lacks paper or softmax. Give a folder of study=assumptions.")
        for stage, of_the_stage in runs.items():
            figures = np.array([measure(run) for run in of_the_stage]).T
            cells = [", ".join(f"{each:.1f}" for each in column) for column in figures]
            rows.append(f"| {stage} | {' | '.join(cells)} |")
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    print("| Features of | Dimensions | Own heads | New forest | New softmax |")
    print("|---|--:|--:|--:|--:|", *rows, sep="\n")


if __name__ == "__main__":
    main()
