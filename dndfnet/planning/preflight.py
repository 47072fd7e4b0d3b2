"""What every rank checks before any long work. A failure names its nodes."""

import logging
import math
import shutil
import tempfile
from pathlib import Path

import torch
from tqdm import tqdm

from dndfnet.config.data import DataConfig
from dndfnet.config.run import Config
from dndfnet.data.loading import try_loader
from dndfnet.data.packs.reading import is_pack
from dndfnet.data.splits import Dataset, held_out_split, open_dataset, require_width
from dndfnet.errors import SharedError, UserError
from dndfnet.forest.kernels.choice import OLDEST_GPU
from dndfnet.planning.memory import MemoryPlan, make_plan
from dndfnet.planning.shapes import GIB
from dndfnet.planning.sizing import sized_for
from dndfnet.runtime.checkpoints import list_checkpoints
from dndfnet.runtime.device import (
    is_in_memory,
    limit_allocator,
    memory_bytes,
    missing_compiler,
    prepare,
    require_cpp_compiler,
)
from dndfnet.runtime.distributed import Ranks, node_name
from dndfnet.runtime.run_dir import RunDir

log = logging.getLogger(__name__)


def open_samples(data: DataConfig, staged: bool = True) -> tuple[Dataset, Dataset]:
    data = data if staged else data.model_copy(update={"stage_dir": None})
    images = open_dataset(data, "train")
    held_out = open_dataset(data, held_out_split(data), images.classes)
    require_width(held_out, images.width)
    return images, held_out


def open_run(config: Config, ranks: Ranks) -> tuple[Config, Dataset, Dataset]:
    """The settings for this data, the training samples, and the held-out ones."""

    def on_this_rank() -> tuple[Dataset, Dataset]:
        prepare(ranks.device, config.precision)
        if staged_in_memory(config.data):  # the copy itself could get the job killed
            _require_host(_plan(config, open_samples(config.data, staged=False)[0], ranks), ranks)
        images, held_out = open_samples(config.data)
        try_loader(images, config.data, ranks.device)
        return images, held_out

    images, held_out = ranks.on_each(on_this_rank)
    first = ranks.on_first(lambda: images.fingerprint)
    ranks.on_each(lambda: _require_same(images, first, config))
    return config.for_vectors(images.width), images, held_out


def fit_to_ranks(config: Config, images: Dataset, ranks: Ranks) -> Config:
    """The settings as sized for the smallest device, once each rank has shown that it has room."""
    plan = ranks.on_each(lambda: _plan(config, images, ranks))
    plan = sized_for(plan, min(ranks.gather(memory_limit(config, ranks))))

    def on_this_rank() -> None:
        claim_room(plan, ranks)
        _require_disk(plan, Path(config.run_dir))
        if config.backbone.compile and ranks.device.type == "cpu":
            require_cpp_compiler()

    ranks.on_each(on_this_rank)
    _name_missing_compilers(config, ranks)
    return plan.config


def bytes_to_stage(data: DataConfig) -> int:
    """What `data.stage_dir` will hold on each node."""
    roots = {Path(root).expanduser() for root in (data.root, data.val_root) if root}
    packs = filter(is_pack, roots) if data.stage_dir else ()
    return sum(array.stat().st_size for pack in packs for array in pack.glob("*.npy"))


def staged_in_memory(data: DataConfig) -> int:
    in_memory = data.stage_dir and is_in_memory(Path(data.stage_dir).expanduser())
    return bytes_to_stage(data) if in_memory else 0


def host_memory(config: Config, ranks: Ranks) -> int:
    """A rank's share of what a staged pack leaves."""
    staged = staged_in_memory(config.data) // ranks.on_this_node
    return memory_bytes(torch.device("cpu"), ranks.on_this_node) - staged


def memory_limit(config: Config, ranks: Ranks) -> int:
    limit = int((config.cluster.memory_gib or 0) * GIB)
    if ranks.device.type != "cuda":
        return limit or host_memory(config, ranks)
    own = memory_bytes(ranks.device, ranks.on_this_node)
    return min(limit or own, own)


def claim_room(plan: MemoryPlan, ranks: Ranks) -> None:
    """Refuse a run that this rank cannot hold, and keep torch within cluster.memory_gib."""
    config, limit = plan.config, memory_limit(plan.config, ranks)
    if plan.memory_bytes > limit:
        raise UserError(
            f"This run needs about {plan.memory_bytes / GIB:,.1f} GiB a rank, and a rank has "
            f"{limit / GIB:.1f}. {plan.advice(limit)} dndfnet-plan gives the details, and "
            "cluster.memory_gib sets the limit."
        )
    if plan.on_gpu:
        _require_host(plan, ranks)
    limit_allocator(
        ranks.device, plan.allocator_bytes(limit) if config.cluster.memory_gib else None
    )


def _plan(config: Config, images: Dataset, ranks: Ranks) -> MemoryPlan:
    return make_plan(
        config, len(images), len(images.classes), ranks.size, ranks.device.type == "cuda"
    )


def _require_host(plan: MemoryPlan, ranks: Ranks) -> None:
    data, own = plan.config.data, plan.host_bytes if plan.on_gpu else plan.memory_bytes
    staged, node = staged_in_memory(data), memory_bytes(torch.device("cpu"), 1)
    if (needed := ranks.on_this_node * own + staged) > node:
        of_pack = (
            f" The pack takes {staged / GIB:,.1f} GiB of that, because "
            f"data.stage_dir={data.stage_dir} is in memory; a folder on a disk takes none."
        )
        raise UserError(
            f"This run needs about {needed / GIB:,.1f} GiB of host memory a node, and has "
            f"{node / GIB:.1f}.{of_pack if staged else ''} Under Slurm, give sbatch at least "
            f"--mem={math.ceil(needed / GIB)}G."
        )


def _name_missing_compilers(config: Config, ranks: Ranks) -> None:
    """Trees can do without Triton, more slowly. `backbone.compile` cannot."""
    device, compiles = ranks.device, config.backbone.compile
    wanted = compiles or (config.has_trees and config.forest.kernel == "auto")
    can_run = device.type == "cuda" and torch.cuda.get_device_capability(device) >= OLDEST_GPU
    missing = ranks.gather((node_name(), missing_compiler() if wanted and can_run else None))
    if lacking := {node: what for node, what in missing if what}:
        cause = (
            f"On {', '.join(lacking)}, Triton lacks {' and '.join(sorted({*lacking.values()}))}. "
            "Install gcc and python3-dev there, or load their modules in slurm/site.sh."
        )
        if compiles:
            raise SharedError(f"{cause} Or give backbone.compile=false.")
        log.warning(f"{cause} Until then the forests use plain torch, which is slower.")


def _require_same(images: Dataset, fingerprint: str, config: Config) -> None:
    if images.fingerprint != fingerprint:
        raise UserError(
            f"{config.data.root} holds other training samples than on the first node. "
            "Copy the data again, or give a data.root that all nodes share."
        )


def _require_disk(plan: MemoryPlan, run_dir: Path) -> None:
    folder = next(each for each in (run_dir, *run_dir.parents) if each.exists())
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(
            f"Cannot write to run_dir={run_dir}: {error.strerror}. Choose one that all nodes share."
        ) from error
    one, kept = plan.checkpoint_bytes, plan.checkpoints_kept
    saved = sum(file.stat().st_size for file in list_checkpoints(RunDir(run_dir).checkpoints))
    if (size := max(one, kept * one - saved)) > (free := shutil.disk_usage(folder).free):
        each, needed, left = (tqdm.format_sizeof(n, "iB", 1024) for n in (one, size, free))
        raise UserError(
            f"A checkpoint takes {each}, and the run holds up to {kept}. That needs {needed} more, "
            f"and only {left} are free in {run_dir}. Make room, or choose another run_dir."
        )
