"""What a run starts from: a checkpoint or its first weights, and the samples that those saw."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from dndfnet import outages
from dndfnet.config.run import Config, as_typed, differences
from dndfnet.data.splits import Dataset, held_out_split
from dndfnet.errors import UserError
from dndfnet.evaluation.unseen import seen_among, without_seen
from dndfnet.files import PARTIAL_SUFFIX
from dndfnet.inference.origin import Origin, identity_of
from dndfnet.inference.saved_run import SavedRun, is_weights_file, stored_tensors
from dndfnet.models.network import Network
from dndfnet.models.weights_file import load_backbone
from dndfnet.runtime.checkpoints import Checkpoint, list_checkpoints, newest_sound_checkpoint
from dndfnet.runtime.distributed import Ranks
from dndfnet.runtime.metrics_log import read_metrics
from dndfnet.runtime.outcome import keep_scored_checkpoint
from dndfnet.runtime.run_dir import RunDir
from dndfnet.runtime.run_state import run_state

log = logging.getLogger(__name__)

# The settings that decide which tensors a network has, and what they mean.
_OF_THE_BACKBONE = ("backbone.name", "backbone.batch_norm", "backbone.embedding")
_OF_THE_NETWORK = (
    *_OF_THE_BACKBONE,
    "backbone.inputs",
    "backbone.taps",
    "head",
    "network.star_links",
    "network.side_layers",
    "network.normalize_features",
    "network.standardize_features",
    "forest.trees",
    "forest.depth",
    "forest.split_inputs",
    "forest.inputs_per",
    "ensemble.voters",
    "ensemble.inputs",
)


def checkpoint_to_continue(config: Config, images: Dataset) -> tuple[Checkpoint | None, bool]:
    """None for a run that starts from step 0; and whether it is finished. Writes nothing."""
    run = RunDir(config.run_dir)
    checkpoint = newest_sound_checkpoint(run.checkpoints)
    found = run_state(identity_of(config, images), checkpoint=checkpoint)
    found.require("adjusted", "schedule", "max_steps", "start")
    if checkpoint is None and run.eval.exists():
        raise UserError(
            f"{run.path} has a report but no checkpoint to continue. Choose another run_dir."
        )
    if checkpoint and (adjusted := found.mismatch("schedule", "max_steps", "start")):
        log.warning(f"Continuing with changed settings:{adjusted.cause.partition(':')[2]}")
    return checkpoint, found.state == "finished"


def clear_the_way(run: RunDir, checkpoint: Checkpoint | None) -> None:
    """Remove half-written files, and set damaged checkpoints aside so that pruning ignores them."""
    if checkpoint is None:  # whatever a study recorded here was of another run
        run.outcome_file.unlink(missing_ok=True)
    keep_scored_checkpoint(run)
    for partial in run.checkpoints.glob(f".*{PARTIAL_SUFFIX}"):
        partial.unlink()
    if checkpoint is None and any(read_metrics(run.metrics_file)):
        kept = run.metrics_file.replace(run.path / "metrics.discarded.jsonl")
        log.warning(f"There is no checkpoint, so the run starts again. Its old log is {kept}.")
    for path in reversed(list_checkpoints(run.checkpoints)):
        if checkpoint is None or path == checkpoint.path:
            break
        path.rename(path.with_suffix(".damaged"))
    outages.make_folder(run.checkpoints)
    outages.remember(run.checkpoints)


def origin_and_unseen(
    config: Config, images: Dataset, held_out: Dataset, last: Checkpoint | None, ranks: Ranks
) -> tuple[Origin, Dataset]:
    """What the run is made from, and the held-out samples that are no part of that."""

    def find() -> tuple[Origin, np.ndarray]:
        origin = last and Origin.read(SavedRun(RunDir(config.run_dir), last))
        origin = origin or Origin.of(images, config)
        return origin, seen_among(held_out, origin, config)

    origin, seen = ranks.on_first(find)
    if last and seen.all():  # which must not cost the run its work; it cannot be reported on them
        log.warning(f"The model has trained on all the held-out {config.unit}, so none is scored.")
        return origin, held_out.select(~seen)
    unseen = without_seen(held_out, seen, config, held_out_split(config.data))
    if seen.any():
        log.warning(unseen.assumptions[-1])
    return origin, unseen


def first_network(config: Config, classes: Sequence[str], ranks: Ranks) -> Network:
    source = ranks.on_first(lambda: _source(config, classes))
    torch.default_generator.manual_seed(config.seed)  # and not the caller's GPUs
    network = Network(config, len(classes), pretrained=config.backbone.pretrained and not source)
    # Another kind of CPU may round the same random numbers differently.
    ranks.copy_from_first_(list(network.to(ranks.device).parameters()))
    if isinstance(source, Path):
        ranks.on_each(lambda: load_backbone(network.backbone, source, config.backbone.name))
    elif source and config.init_from:
        source.load_into(stored_tensors(network))
        log.info(f"The weights and leaves start from {source.path}")
    elif source:
        source.load_into(stored_tensors(network.backbone, within="backbone."))
        log.info(f"The backbone starts from {source.path}")
    return network


def _source(config: Config, classes: Sequence[str]) -> Checkpoint | Path | None:
    if not (path := config.init_from or config.backbone.init_from):
        return None
    if not config.init_from and is_weights_file(Path(path)):
        return Path(path)
    source = SavedRun.open(path)
    keys = set(_OF_THE_NETWORK if config.init_from else _OF_THE_BACKBONE)
    if config.backbone.name != "googlenet":
        keys.remove("backbone.batch_norm")  # a setting of googlenet's
    changed = differences(source.config, config)
    if config.init_from and "gradient" in changed.get("forest.leaf_schedule", ()):
        keys.add("forest.leaf_schedule")  # such leaves are stored as logits
    if conflicts := [key for key in changed if key in keys]:
        theirs, ours = (
            " ".join(f"{key}={as_typed(changed[key][side])}" for key in conflicts)
            for side in (0, 1)
        )
        option = "init_from" if config.init_from else "backbone.init_from"
        raise UserError(f"{option}={path} has {theirs}, and this run has {ours}. They must agree.")
    if config.init_from and source.classes != tuple(classes):
        raise UserError(
            f"init_from={path} was trained on other classes than these {len(classes):,}. "
            "backbone.init_from takes only its backbone."
        )
    return source.checkpoint
