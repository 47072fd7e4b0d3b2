"""Train the paper's configuration, shrunk, on one rank and on many, and compare the runs."""

import argparse
import tempfile
from pathlib import Path

import psutil

from benchmarks.runs import largest_differences, train_to_the_end
from dndfnet.launch.settings import run_config
from dndfnet.planning.memory import make_plan

STEPS, IMAGES, CLASSES = 3, 1000, 10
OVERRIDES = [
    "experiment=paper",
    "device=cpu",
    "data.builtin=digits",
    "data.image_size=32",
    "data.workers=0",
    f"data.train_per_class={IMAGES // CLASSES}",
    "data.val_per_class=2",
    "forest.depth=8",
    "forest.trees=1",  # a tree's first turn has no gradient, so each must come again
    "train.batch_size=250",
    "train.micro_batch_size=10",
    "train.statistics_samples=50",
    "train.warmup_epochs=0",
    "train.lr=0.002",
    f"train.max_steps={STEPS}",
    "train.eval_train_images=0",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=12)
    ranks = parser.parse_args().ranks
    with tempfile.TemporaryDirectory() as folder:
        alone, together = Path(folder, "alone"), Path(folder, "together")
        train_to_the_end([*OVERRIDES, f"run_dir={alone}"])
        before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
        train_to_the_end([*OVERRIDES, f"run_dir={together}"], ranks)
        sent = psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before
        print(f"{ranks} ranks against one, after {STEPS} steps. Largest relative differences:")
        for kind, gap in largest_differences(together, alone).items():
            print(f"  {kind:<10}{gap:.1e}")
    plan = make_plan(run_config(OVERRIDES), IMAGES, CLASSES, ranks, on_gpu=False)
    at_the_start = plan.shapes.parameter_bytes() * (ranks - 1)  # the first rank's go to the others
    print(
        f"Sent by a rank in a step: {(sent - at_the_start) / ranks / STEPS / 1e6:.1f} MB "
        f"over the loopback interface, and {plan.shapes.traffic() / 1e6:.1f} MB by the planner"
    )


if __name__ == "__main__":
    main()
