"""The version of each stored format, and the one place where old files are brought up to date.

A file is upgraded in memory as it is read, so the rest of dndfnet knows only today's form.
"""

import io
import json
import shlex
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from dndfnet.errors import UserError
from dndfnet.files import read_bytes, write_json

Stored = dict[str, Any]

ANY_BASE = ""  # in a study's `bases`, the name of one whose name was not recorded
_MISSING_OR_DAMAGED = FileNotFoundError, NotADirectoryError, LookupError, TypeError, ValueError

VERSIONS = {
    "checkpoint": 1,
    "run": 1,  # config.yaml, provenance.json and the rows of metrics.jsonl
    "identity": 1,
    "origin": 2,
    "status": 2,
    "outcome": 3,  # trial.json
    "results": 4,
    "record": 1,  # of a checkpoint that was scored
    "stages": 1,
    "report": 1,  # report.json and tables.json
    "export": 2,
    "sweep": 4,
    "study": 3,
    "trials": 1,  # trials.jsonl, which is only read
    "pack": 1,
    # These are caches. One of another version is made again.
    "index": 1,
    "features": 2,
    "vectors": 2,
}

# The settings that were added after a release, with the value that earlier runs had in effect.
FORMER_SETTINGS: dict[str, Any] = {
    "init_from": None,
    "planned": [],
    "data.as_viewed": False,
    "data.holdout_share": None,
    "data.skip_suffixes": [
        *("jfif", "jpe", "mpo", "apng", "gif", "avif", "jp2", "j2k"),
        *("pbm", "pnm", "pfm", "qoi", "pcx", "tga"),
    ],
    "backbone.embedding": False,
    "backbone.frozen_statistics": False,
    "backbone.lr_multiplier": 1.0,
    "backbone.store_features": True,
    "backbone.width": 1.0,
    "network.standardize_features": False,
    "forest.catch_up_steps": 0,
    "forest.catch_up_turns": None,
    "forest.fit_from": "uniform",
    "forest.fit_per_class": 50,
    "forest.fit_when": "before",
    "forest.level_gain": 1.0,
    "forest.max_norm": None,
    "forest.reference_trees": None,
    "forest.scouts": None,
    "train.bias_lr_multiplier": 1.0,
    "train.decay_biases": True,
    "train.optimizer": "sgd",
    "train.statistics_samples": None,
    "train.stop_if_dead": True,
    "train.warmup_share": 0.0,
    "train.weight_decay_samples": None,
    "checkpoint.keep_every_epochs": None,
    "cluster.layout": "auto",
}


def with_former_settings(stored: Mapping[str, Any]) -> Stored:
    """A run's settings, with those that its release did not have."""
    settings = deepcopy(dict(stored))
    for key, value in FORMER_SETTINGS.items():
        group, _, name = key.rpartition(".")
        (settings[group] if group else settings).setdefault(name, value)
    return settings


def with_given_keys(start: Stored) -> Stored:
    """A start in provenance.json. The first releases kept only its command line."""
    if "given" in start:
        return start
    given = set()
    for argument in shlex.split(start["command"]):
        key, is_an_override, value = argument.lstrip("+~").partition("=")
        if is_an_override:
            given.add(f"{key}={value}" if key in ("cluster", "data") else key)
    if not given & {"experiment", "run_dir"}:  # a program in Python, which may have given these
        given |= {"precision", "train.epochs", "train.micro_batch_size"}
    return start | {"given": sorted(given)}


def with_former_presets(presets: Stored) -> Stored:
    """A study's record of an experiment, with the settings that its release did not have."""
    is_whole = "experiment" in presets
    return FORMER_SETTINGS | presets if is_whole else presets


class FormerIdentity(NamedTuple):
    contents: np.ndarray  # a digest of each sample, the run's own first
    start: str
    code: dict[str, str]


def former_identity(run: Path, fingerprint: str = "") -> FormerIdentity:
    """What a run without identity.json recorded in origin.npz and provenance.json, if anything."""
    contents, start, code = np.zeros(0, np.uint64), "", {}
    with suppress(*_MISSING_OR_DAMAGED):
        code = _json_in(run / "provenance.json")["starts"][-1]["code"]
    if fingerprint:
        with suppress(*_MISSING_OR_DAMAGED, zipfile.BadZipFile, EOFError):
            origin = np.load(io.BytesIO(read_bytes(run / "origin.npz")))
            if str(origin["fingerprint"]) == fingerprint:
                contents = origin["contents"]
                start = str(origin["start"])
    return FormerIdentity(contents, start, code)


def _outcome_with_step(outcome: Stored, path: Path) -> Stored:
    """The step that was scored is the one that has this score in the log."""
    rows = _scored_rows(path.parent)
    steps = [row["step"] for row in rows if row["held_out_loss"] == outcome.get("log_loss")]
    return outcome | {"step": max(steps, default=None)}


def _outcome_with_length(outcome: Stored, path: Path) -> Stored:
    """It had a digest of the settings instead. A study records only a run's first length."""
    run, step = path.parent, outcome.get("step")
    try:
        starts = _json_in(run / "provenance.json")["starts"]
        epochs = [start for start in starts if not start["step"]][-1]["settings"]["train.epochs"]
    except _MISSING_OR_DAMAGED:
        epochs = _train_settings(run)["epochs"]
    try:
        is_whole = step == epochs * _json_in(run / "status.json")["steps_per_epoch"]
    except _MISSING_OR_DAMAGED:
        is_whole = any((row["step"], row["epoch"]) == (step, epochs) for row in _scored_rows(run))
    return outcome | {"epochs": epochs, "is_whole": is_whole}


def _status_with_idle_gpus(status: Stored, _path: Path) -> Stored:
    """It counted only the GPUs that had a rank."""
    return status | {"idle_gpu_hours": 0.0, "whole_node": None}


def _sweep_with_max_steps(plan: Stored, path: Path) -> Stored:
    """Only its trials' settings say where they were cut short."""
    max_steps = None
    if plan.get("is_cut_short", True):
        with suppress(*_MISSING_OR_DAMAGED):
            first_trial = next(iter(plan["trials"].values()))[0]
            max_steps = _train_settings(path.parent / first_trial["name"])["max_steps"]
    return plan | {"max_steps": max_steps}


def _sweep_with_variants(plan: Stored, _path: Path) -> Stored:
    """Its variants were its heads, and its grids never grew."""
    return plan | {"variants": {head: {"head": head} for head in plan["trials"]}, "growth": 0}


# experiment=paper in the last release whose studies did not record their presets.
_PAPER_OF_THE_FIRST_STUDIES = """
    experiment: paper
    head: forest
    precision: float32
    data: {image_size: 100, train_crop: resize, eval_crop: resize, interpolation: bilinear,
      flip: false, as_viewed: false}
    backbone: {name: googlenet, batch_norm: false, taps: 3, embedding: true}
    network: {star_links: true, side_layers: true, normalize_features: false,
      standardize_features: true, dropout: [0.7, 0.7, 0.4], loss_weights: [0.3, 0.3, 1.0],
      predict: mean}
    forest: {trees: 10, depth: 15, split_inputs: 500, inputs_per: node, init_scale: 0.3,
      lr_multiplier: 3.0, level_gain: 2.0, reference_trees: 10, trees_per_step: one,
      catch_up_steps: 3, catch_up_turns: 10, initial_leaves: uniform, leaf_schedule: batch,
      leaf_iterations: 20, fit_from: last, scouts: 8, floor: 1.0e-5}
    softmax: {lr_multiplier: 1.0, label_smoothing: 0.0}
    train: {epochs: 1000, batch_size: 100000, micro_batch_size: 50, optimizer: sgd, lr: 0.05,
      momentum: 0.9, weight_decay: 2.0e-4, decay_biases: false, warmup_epochs: 20.0,
      schedule: cosine, clip_norm: 5.0}
"""


def _study_with_presets(study: Stored, _path: Path) -> Stored:
    """It did not record its presets. Of all but `paper`, these are the values that have changed."""
    warm_ups = {"modern": 5, "mnist": 0.5, "finetune": 0.5}
    warm_ups |= dict.fromkeys(["demo", "tiny", "probe", "letter"], 1)
    presets: Stored = {
        name: {"train.warmup_epochs": epochs, "forest.fit_when": "before"}
        for name, epochs in warm_ups.items()
    }
    presets["paper"] = {}
    for name, value in yaml.safe_load(_PAPER_OF_THE_FIRST_STUDIES).items():
        if isinstance(value, dict):
            presets["paper"] |= {f"{name}.{key}": inner for key, inner in value.items()}
        else:
            presets["paper"][name] = value
    file = study["file"] | {"settings": f"sweep.growth=0 {study['file']['settings']}"}
    return study | {"file": file, "presets": presets, "tf32": False, "estimates": {}}


def _study_with_bases(study: Stored, _path: Path) -> Stored:
    """It kept only its whole file, which now stands for whichever of ours that was built on.

    A pilot's winners outranked its overrides, and go on doing so.
    """
    base = deepcopy(study["file"])
    stages = base["stages"]
    forest = stages.get("forest")
    for name in ("control", "seeds"):  # like the forest again, so that an edit of it reaches them
        stage = stages.get(name)
        if forest and stage and stage["settings"].startswith(forest["settings"]):
            differing = {key: value for key, value in stage.items() if forest[key] != value}
            further = stage["settings"].removeprefix(forest["settings"]).strip()
            stages[name] = differing | {"like": "forest", "settings": further}
    return study | {"bases": {ANY_BASE: base}, "former_overrides": study["overrides"]}


def _json_in(path: Path) -> Any:
    return json.loads(read_bytes(path))


def _train_settings(run: Path) -> Stored:
    try:
        return yaml.safe_load(read_bytes(run / "config.yaml"))["train"]
    except yaml.YAMLError as error:
        raise ValueError(f"{run} has a damaged config.yaml") from error


def _scored_rows(run: Path) -> Iterator[Stored]:
    with suppress(FileNotFoundError), (run / "metrics.jsonl").open("rb") as log:
        for line in log:
            if b'"held_out_loss"' in line and line.endswith(b"\n"):
                yield json.loads(line)


# From each of these versions to the next. The other steps only added fields that have defaults.
_UPGRADES: dict[tuple[str, int], Callable[[Stored, Path], Stored]] = {
    ("outcome", 1): _outcome_with_step,
    ("outcome", 2): _outcome_with_length,
    ("status", 1): _status_with_idle_gpus,
    ("sweep", 2): _sweep_with_variants,
    ("sweep", 3): _sweep_with_max_steps,
    ("study", 1): _study_with_presets,
    ("study", 2): _study_with_bases,
}


def stamp(kind: str) -> Stored:
    return {"format_version": VERSIONS[kind]}


def upgraded(kind: str, stored: Mapping[str, Any], path: Path) -> Stored:
    """In today's form, without its version. Raises KeyError or TypeError if it has none."""
    content = dict(stored)
    version = int(content.pop("format_version"))
    if version > VERSIONS[kind]:
        raise UserError(
            f"{path} was written by a newer dndfnet, in format version {version}. This one reads "
            f"up to {VERSIONS[kind]}. Upgrade dndfnet."
        )
    for older in range(version, VERSIONS[kind]):
        if upgrade := _UPGRADES.get((kind, older)):
            content = upgrade(content, path)
    return content


def read_stored(kind: str, path: Path, parse: Callable[[Stored], Any], remedy: str) -> Any:
    """What `parse` makes of a JSON file, or None if there is none."""
    try:
        return parse(upgraded(kind, json.loads(read_bytes(path)), path))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is damaged. {remedy}") from error


def write_stored(kind: str, path: Path, content: Mapping[str, Any]) -> None:
    write_json(path, stamp(kind) | dict(content))
