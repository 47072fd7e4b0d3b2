"""What a run says at its start, and its scores as it goes, which figures 3 to 5 need."""

import logging
from typing import Any

import numpy as np
import torch

from dndfnet.config.run import Config
from dndfnet.data.randomness import training_sample
from dndfnet.data.sampler import Sampler
from dndfnet.data.splits import Dataset
from dndfnet.errors import counted
from dndfnet.evaluation.scoring import score
from dndfnet.evaluation.tally import head_names
from dndfnet.forest.leaves import mean_entropy_bits
from dndfnet.models.network import Network
from dndfnet.planning.sizing import sized_settings
from dndfnet.runtime.device import describe
from dndfnet.runtime.distributed import Ranks
from dndfnet.training.step import StepResult

log = logging.getLogger(__name__)


def announce(
    config: Config, network: Network, ranks: Ranks, images: Dataset, held_out: Dataset
) -> None:
    backbone, unit = config.backbone, config.unit
    body = "no backbone" if backbone.inputs else backbone.name
    watched = "held-out training" if config.data.holdout_per_class else "validation"
    size = f"{backbone.inputs:,} values" if backbone.inputs else f"{config.data.image_size} pixels"
    log.info(f"Run:      {config.run_dir}")
    log.info(
        f"Data:     {len(images):,} training and {len(held_out):,} {watched} {unit} "
        f"of {len(images.classes)} classes, at {size}"
    )
    log.info(f"Network:  {body}, with {backbone.taps} × {network.heads[0].description}")
    steps = Sampler(len(images), config.train).last_step
    turns = config.forest.steps_a_tree(steps) if network.trees else steps
    how_many = f"about {turns:,.0f}" if turns >= 1 else "fewer than one"
    log.info(
        f"Training: {counted(steps, 'step')} of up to {config.train.batch_size:,} {unit}, "
        f"on {ranks.size} × {describe(ranks.device)}"
        + (f"; each tree trains in {how_many} of them" if turns < steps else "")
    )
    if ranks.device.type == "cuda" and (sized := sized_settings(config)):
        log.info(f"Sized:    {' '.join(f'{key}={value}' for key, value in sized.items())}")


def step_row(
    result: StepResult,
    rate: float,
    samples: int,
    seconds: float,
    spent: dict[str, float],
    device: torch.device,
) -> dict[str, Any]:
    """Gives a step's figures for metrics.jsonl. `spent` has its seconds in each activity."""
    row = {"loss": result.loss} if result.images else {}
    for name, loss in zip(head_names(len(result.head_losses)), result.head_losses, strict=True):
        row[f"loss/{name}"] = loss
    row |= result.logged
    row["lr"] = rate
    row["gradient_norm"] = result.gradient_norm
    row["images_per_second"] = round(samples / seconds, 2)
    for activity, span in spent.items():
        row[f"time_share/{activity}"] = round(span / seconds, 3)
    return row | peak_gpu_memory(device)


def held_out_scores(
    network: Network, config: Config, training: Dataset, held_out: Dataset, ranks: Ranks
) -> dict[str, Any]:
    result, use = score(network, config, held_out, ranks, in_even_shares=True)
    scores: dict[str, Any] = {"held_out_loss": result.prediction.log_loss()}
    scores["held_out_samples"] = len(held_out)
    for name, outcomes in result.heads.items():
        scores[f"held_out_loss/{name}"] = outcomes.log_loss()
    for k in (1, 5):
        scores[f"held_out_top{k}_error"] = result.prediction.error(k)
        for name, outcomes in result.predictors.items():
            scores[f"held_out_top{k}_error/{name}"] = outcomes.error(k)

    if count := config.train.eval_train_images:
        chosen = training_sample(len(training), count)
        # Cropped as the held-out images are, so that the two errors can be compared.
        on_training, _ = score(network, config, training.select(chosen), ranks, in_even_shares=True)
        scores |= {f"train_top{k}_error": on_training.prediction.error(k) for k in (1, 5)}

    if network.trees:
        scores["split_histogram"] = [round(share, 6) for share in use.split_histogram()]
        for name, head in zip(head_names(len(network.heads)), network.heads, strict=True):
            entropies = torch.stack([mean_entropy_bits(tree.leaves) for tree in head.trees])
            scores[f"leaf_entropy/{name}"] = entropies.mean().item()
            for key, by_level in use.by_level(head.trees).items():
                scores[f"{key}_by_level/{name}"] = by_level
    return scores


def peak_gpu_memory(device: torch.device) -> dict[str, float]:
    if device.type != "cuda":
        return {}
    return {"peak_gpu_gib": round(torch.cuda.max_memory_reserved(device) / 2**30, 3)}


def summary(row: dict[str, Any]) -> str:
    """Puts a row with held-out scores on one line."""

    def values(prefix: str) -> list[float]:
        return [value for key, value in row.items() if key.startswith(f"{prefix}/head")]

    def errors(k: int) -> str:
        key = f"held_out_top{k}_error"
        of_heads = " ".join(f"{error:4.1f}" for error in values(key))
        return f"top-{k} error {row[key]:5.2f}% [{of_heads}]"

    line = f"epoch {row['epoch']:<4.4g} loss {row.get('loss', np.nan):.3f}"
    line += f"  held-out {errors(1)}  {errors(5)}"
    entropies = values("leaf_entropy")
    return f"{line}  leaves {np.mean(entropies):.2f} bits" if entropies else line
