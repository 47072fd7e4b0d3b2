"""train.py for a frozen backbone, which here sees each image once for all epochs and all trials.

It takes the same overrides and the same steps, and leaves its result in RUN_DIR.json.
It also takes ideas=A,B from ideas.py.
"""

import sys
import time
import zlib
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks.study.ideas import IDEAS
from benchmarks.study.results import Result, scores, trial_id
from dndfnet.cli.overrides import run_config
from dndfnet.config.run import Config
from dndfnet.data.loading import Batch, Request, load
from dndfnet.data.sets import ImageSet, held_out_split, open_images
from dndfnet.errors import UserError
from dndfnet.evaluation.predictions import Block, block_probabilities, forest_sizes
from dndfnet.evaluation.tally import tally
from dndfnet.evaluation.tree_use import TreeUse
from dndfnet.files import replacing, write_json
from dndfnet.models.backbone import Backbone
from dndfnet.models.network import Network
from dndfnet.runtime.device import autocast, choose_device, prepare
from dndfnet.runtime.provenance import circumstances
from dndfnet.runtime.ranks import Ranks
from dndfnet.training.leaf_schedules import Pass
from dndfnet.training.optimizer import learning_rate
from dndfnet.training.order import SampleOrder
from dndfnet.training.state import begin
from dndfnet.training.step import Diverged, Trainer

# Without augmentation and side layers, an image's pooled features never change.
_NEEDED = {
    "backbone.frozen": True,
    "backbone.taps": 1,
    "data.flip": False,
    "data.train_crop": "resize",
    "data.eval_crop": "resize",
}


class Replay(Backbone):
    """Stands in for the backbone: the "images" that it is given are already its features."""

    def __init__(self) -> None:
        super().__init__([0.0], [1.0])

    def standardize(self, images: Tensor) -> Tensor:
        return images

    def forward(self, images: Tensor) -> list[Tensor]:
        return [images[:, :, None, None]]


@torch.no_grad()
def features_of(images: ImageSet, network: Network, config: Config, ranks: Ranks) -> Tensor:
    data, backbone = config.data, network.backbone.eval()
    weights = torch.cat([each.flatten() for each in backbone.parameters()]).numpy(force=True)
    checksum = zlib.crc32(weights.tobytes())
    key = f"{images.fingerprint} {checksum} {config.precision} {data.image_size}"
    file = Path(config.run_dir).with_name(f"features_{trial_id([key, data.interpolation])}.npy")
    if not file.exists():
        blocks = np.array_split(np.arange(len(images)), -(-len(images) // 100))
        pooled = []
        with load(images, (Request(0, block) for block in blocks), data, view="eval") as batches:
            for batch in batches:
                if batch.unreadable:
                    raise UserError(f"{batch.unreadable[0].name} is unreadable. Restore it.")
                with autocast(ranks.device, config.precision):
                    (maps,) = backbone(backbone.standardize(batch.images.to(ranks.device)))
                pooled.append(maps.mean((2, 3)).float().cpu())
        with replacing(file) as output:
            np.save(output, torch.cat(pooled).numpy())
    return torch.from_numpy(np.load(file))


def train(trainer: Trainer, features: Tensor, labels: np.ndarray) -> Result:
    config = trainer.config
    order = SampleOrder(len(labels), config.train, config.seed)

    def batches(indices: np.ndarray) -> list[Batch]:
        parts = map(torch.from_numpy, order.micro_batches(indices))
        return [Batch(features[part], torch.from_numpy(labels)[part], part, []) for part in parts]

    def whole_epoch(epoch: int) -> Pass:
        return nullcontext(batches(order.epoch(epoch)))

    started = time.perf_counter()
    for step in range(order.last_step):
        epoch, position = divmod(step, order.steps_per_epoch)
        if position == 0:
            trainer.leaves.before_epoch(partial(whole_epoch, epoch))
        indices = order.batch(step)
        rate = learning_rate(config.train, step, order.steps_per_epoch)
        try:
            trainer.step(step, batches(indices), labels[indices], rate)
        except Diverged:
            return {"diverged": True, "steps": step}
    minutes = (time.perf_counter() - started) / 60
    return {"diverged": False, "steps": order.last_step, "minutes": minutes}


def score(trainer: Trainer, features: Tensor, images: ImageSet) -> Result:
    network, config, ranks = trainer.network.eval(), trainer.config, trainer.ranks
    use, classes = TreeUse(network.trees, ranks.device), len(images.classes)
    heads, by_size = block_probabilities(network, config, features.to(ranks.device), classes, use)
    block = Block(np.arange(len(images)), heads.cpu().numpy(), by_size.cpu().numpy(), [])
    outcome = tally(
        [block],
        images.labels,
        classes=classes,
        heads=1,
        sizes=forest_sizes(config),
        predict=config.network.predict,
        ranks=ranks,
    )
    in_use = [use.leaves_in_use(tree) for tree in network.trees]
    return scores(outcome, {"head0": in_use} if in_use else {})


def run(config: Config, ideas: Sequence[str] = ()) -> Result:
    if not set(ideas) <= set(IDEAS):
        raise UserError(f"ideas= takes {', '.join(IDEAS)}, joined by commas.")
    settings = config.substance()
    if wrong := [f"{key}={value}" for key, value in _NEEDED.items() if settings[key] != value]:
        raise UserError(f"A trial on frozen features needs {' '.join(wrong)}.")
    ranks, split = Ranks(choose_device(config.device)), held_out_split(config.data)
    prepare(ranks.device, config.precision)
    training = open_images(config.data, "train")
    held_out = open_images(config.data, split, training.classes)
    trainer = begin(config, len(training.classes), ranks).trainer
    seen, unseen = (features_of(s, trainer.network, config, ranks) for s in (training, held_out))
    trainer.network.backbone = Replay()
    torch.manual_seed(config.seed)
    for idea in ideas:
        IDEAS[idea](trainer, seen, torch.from_numpy(training.labels))

    where = circumstances(ranks)
    result = {key: where[key] for key in ("hardware", "commit", "versions")}
    result |= {"settings": settings, "split": split} | train(trainer, seen, training.labels)
    return result if result["diverged"] else result | score(trainer, unseen, held_out)


def without_ideas(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The overrides that train.py knows, and the ideas."""
    own = [each for each in arguments if each.startswith("ideas=")]
    ideas = [idea for each in own for idea in each.removeprefix("ideas=").split(",")]
    return [each for each in arguments if each not in own], ideas


def main() -> None:
    overrides, ideas = without_ideas(sys.argv[1:])
    try:
        config = run_config(overrides)
        result = run(config, ideas)
        write_json(Path(f"{config.run_dir}.json"), result)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Stopped. A trial on frozen features has no checkpoint, and starts afresh.")
    outcome = "Diverged" if result["diverged"] else f"Top-5 error {result['top5_error']:.2f}%"
    print(f"{outcome}. Wrote {config.run_dir}.json")


if __name__ == "__main__":
    main()
