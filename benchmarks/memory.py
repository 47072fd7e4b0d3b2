"""Peak resident memory and time of real runs at 1000 classes, beside the planner's estimate.

Each covers a whole process: start-up, the steps, scoring and saving. The images are generated,
unless --images names real ones.
On a GPU, training's peak is what torch had reserved there, which leaves out CUDA's own context.
"""

import argparse
import io
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.runs import REPOSITORY
from dndfnet.launch.settings import run_config
from dndfnet.planning.memory import make_plan
from dndfnet.planning.shapes import GIB
from dndfnet.runtime.metrics_log import read_metrics
from dndfnet.runtime.run_dir import RunDir

CLASSES = 1000
COMMON = ["wandb.mode=disabled", "data.workers=0", "train.eval_train_images=0"]
ONE_STEP = ["experiment=paper", "train.max_steps=1"]
THREE_STEPS = ["train.max_steps=3", "forest.split_inputs=500", "train.clip_norm=null"]
_SHOWN = ("time_share", "loss/", "gradient_norm", "crisp_by_level", "in_use_by_level")
CASES = {  # training images, and overrides
    "share": (8334, [*ONE_STEP, "cluster=k40"]),
    "literal": (8334, ["experiment=literal", "train.max_steps=1", "cluster=k40"]),
    "whole": (
        100_000,
        [*ONE_STEP, "data.image_size=32", "forest.depth=10", "train.micro_batch_size=250"],
    ),
    "modern": (1000, ["experiment=modern", "train.batch_size=64", *THREE_STEPS]),
    "tiny": (1000, ["experiment=tiny", "forest.depth=13", *THREE_STEPS]),
    "baseline": (1000, ["experiment=baseline", "train.max_steps=3"]),
}


def write_images(folder: Path, count: int) -> None:
    """A smooth random picture for each class, linked as often as needed.

    Each folder has its own, since a run is not scored on pictures that it has trained on.
    """
    random = np.random.default_rng([*folder.name.encode()])
    for number in range(count):
        path = folder / f"{number % CLASSES:03d}" / f"{number // CLASSES}.jpg"
        if number >= CLASSES:
            path.hardlink_to(path.with_name("0.jpg"))
            continue
        colours = random.integers(256, size=(4, 4, 3), dtype=np.uint8)
        Image.fromarray(colours).resize((100, 100)).save(encoded := io.BytesIO(), "JPEG")
        path.parent.mkdir(parents=True)
        path.write_bytes(encoded.getvalue())


def link_images(folder: Path, count: int, source: Path) -> None:
    """Real images in sorted order, cut into classes, so that each class is part of a real one."""
    files = sorted(path for path in source.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if len(files) < count:
        sys.exit(f"error: {source} has {len(files):,} JPEG files, and this case needs {count:,}.")
    for number in range(count):
        path = folder / f"{number * CLASSES // count:03d}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(files[number * len(files) // count].resolve())


def measured(program: str, *arguments: str) -> tuple[float, float]:
    """Peak resident GiB, and seconds."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, REPOSITORY / program, *arguments])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{program} failed.")
    return usage.ru_maxrss * 1024 / GIB, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--score", type=int, nargs="*", default=[], help="then run eval.py on this many images"
    )
    parser.add_argument("--images", type=Path, help="class folders of real images to train on")
    arguments = parser.parse_args()
    images, overrides = CASES[arguments.case]
    with tempfile.TemporaryDirectory() as name:
        data, run = Path(name, "data"), RunDir(Path(name, "run"))
        if arguments.images:
            link_images(data / "train", images, arguments.images)
        else:
            write_images(data / "train", images)
        write_images(data / "val", 256)
        places = [f"data.root={data}", f"data.cache_dir={name}/cache", f"run_dir={run.path}"]
        overrides = [*overrides, *COMMON, f"device={arguments.device}", *places]
        peak, seconds = measured("train.py", *overrides)
        plan = make_plan(run_config(overrides), images, CLASSES, 1, arguments.device == "cuda")
        planned, step = plan.memory_bytes / GIB, list(read_metrics(run.metrics_file))[-1]
        peak = step.get("peak_gpu_gib", peak)
        batch = min(images, plan.sampler.config.batch_size)
        print(
            f"\n{arguments.case}: peak {peak:.2f} GiB, planned {planned:.2f} "
            f"({planned / peak - 1:+.0%}); a step of {batch:,} images "
            f"{batch / step['images_per_second']:.1f} s, the process {seconds:.0f} s",
            {key: share for key, share in step.items() if key.startswith(_SHOWN)},
            flush=True,
        )
        for count in arguments.score:
            write_images(val := Path(name, f"val{count}"), count)
            peak, seconds = measured("eval.py", f"run={run.path}", f"data.val_root={val}")
            print(
                f"\neval.py on {count:,} images: peak {peak:.3f} GiB, {seconds:.0f} s", flush=True
            )


if __name__ == "__main__":
    main()
