"""The device that a rank computes on: choosing it, trying it, and how much memory it has."""

import atexit
import ctypes
import logging
import os
import platform
import shutil
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from dndfnet.config.run import Config
from dndfnet.errors import UserError

log = logging.getLogger(__name__)

_backends: Any = torch.backends  # whose types lack the newer switches of precision

OLDEST_FOR_NCCL = (6, 0)  # the compute capability, since NCCL 2.28
NO_NCCL = (
    "NCCL has no code for cards before Pascal, so this one can only train alone. For several "
    "ranks, ask for a P100 or newer."
)
_OLDER_CARDS = (
    "For a Maxwell, Pascal or Volta card, or a driver older than 580, run `make install-cuda12`."
)


def choose_device(name: str, local_rank: int = 0) -> torch.device:
    if name == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        if os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0":
            raise UserError(
                f"This job has GPUs, but torch {torch.__version__} cannot use them. `nvidia-smi` "
                f"shows the driver. {_OLDER_CARDS} To train on CPUs, give device=cpu."
            )
        if name == "auto":
            if Path("/dev/nvidiactl").exists() and not os.environ.get("SLURM_JOB_ID"):
                log.warning(f"torch cannot use this machine's GPU, so this is slow. {_OLDER_CARDS}")
            return torch.device("cpu")
    visible = torch.cuda.device_count()
    index = torch.device(name).index if ":" in name else None
    if index is None:
        # srun may show each task only its own GPU. torchrun shows all of them to every rank.
        index = 0 if visible == 1 and "LOCAL_RANK" not in os.environ else local_rank
    elif local_rank:
        raise UserError(f"device={name} would put several ranks on one GPU. Give device=cuda.")
    if index >= visible:
        raise UserError(
            f"device={name} needs GPU number {index}, but torch {torch.__version__} sees "
            f"{visible} GPUs here. Start one rank for each GPU, or give device=cpu."
        )
    device = torch.device("cuda", index)
    require_working(device)
    torch.cuda.set_device(device)
    _keep_triton_apart()
    return device


def _keep_triton_apart() -> None:
    """Nodes that compile into one ~/.triton, over a network file system, crash one another."""
    is_a_job = "SLURM_JOB_ID" in os.environ or int(os.environ.get("WORLD_SIZE", 1)) > 1
    if is_a_job and "TRITON_CACHE_DIR" not in os.environ:
        os.environ["TRITON_CACHE_DIR"] = folder = tempfile.mkdtemp(prefix="dndfnet-triton-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)


def require_working(device: torch.device) -> None:
    """Launch a kernel: CUDA counts as available even on a card that the wheel has no code for."""
    try:
        (torch.ones(2, 2, device=device) @ torch.ones(2, 2, device=device)).sum().item()
    except (RuntimeError, AssertionError) as error:
        raise UserError(
            f"torch {torch.__version__} cannot drive {device}: {str(error).splitlines()[0]}\n"
            f"It was built for {' '.join(torch.cuda.get_arch_list()) or 'no GPU'}; "
            "`nvidia-smi --query-gpu=name,compute_cap --format=csv` shows this card's number. "
            f"{_OLDER_CARDS} Or ask for other GPUs, or give device=cpu. "
            "No current torch drives a real K40."
        ) from error


def require_nccl(device: torch.device) -> torch.device:
    """torch drives older cards than its NCCL does, whose own error would blame the network."""
    is_old = device.type == "cuda" and torch.cuda.get_device_capability(device) < OLDEST_FOR_NCCL
    if is_old and torch.cuda.nccl.version() >= (2, 28):
        raise UserError(f"The GPU is a {describe(device)}. {NO_NCCL}")
    return device


def missing_compiler() -> str | None:
    """What Triton lacks to build its launchers on this node. It looks in the same places."""
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "a C compiler (gcc, clang or $CC)"
    return _missing_header()


def require_cpp_compiler() -> None:
    """For `backbone.compile` on a CPU, where torch builds C++."""
    compiler = os.environ.get("CXX", "clang++" if platform.system() == "Darwin" else "g++")
    missing = _missing_header() if shutil.which(compiler) else f"the C++ compiler {compiler}"
    if missing:
        raise UserError(
            f"backbone.compile=true on a CPU needs {missing}, which is not here. Install g++ and "
            "python3-dev, or give backbone.compile=false."
        )


def _missing_header() -> str | None:
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    header = Path(sysconfig.get_paths(scheme)["include"], "Python.h")
    return None if header.exists() else f"Python's header {header}"


def layout_for(device: torch.device, config: Config) -> str:
    """Channels last suits CPUs and tensor cores. cuDNN's plain float32 wants channels first."""
    if config.cluster.layout != "auto":
        return config.cluster.layout
    is_plain = device.type == "cuda" and config.precision == "float32"
    return "channels_first" if is_plain else "channels_last"


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, torch.bfloat16, enabled=precision == "bfloat16")


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from pinned memory joins a GPU's queue, where any other would wait for it to empty."""
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def set_determinism(wanted: bool) -> None:
    if wanted != torch.are_deterministic_algorithms_enabled():  # the call takes a second
        torch.use_deterministic_algorithms(wanted)
    # cuDNN's timings may favour another algorithm each time.
    torch.backends.cudnn.benchmark = not wanted


def has_tf32(device: torch.device) -> bool:
    return device.type == "cuda" and has_bfloat16(device)  # both came with Ampere


def prepare(device: torch.device, precision: str) -> None:
    """Hold torch to the run's precision, whatever a caller has set. A CPU has no tf32."""
    on_gpu = device.type == "cuda"
    if on_gpu and precision != "float32" and not has_tf32(device):
        raise UserError(f"{describe(device)} has no {precision}. Give precision=float32.")
    # torch has an older and a newer way to set each of these, and raises if they disagree.
    torch.set_float32_matmul_precision("high" if on_gpu and precision == "tf32" else "highest")
    _backends.mkldnn.matmul.fp32_precision = _backends.mkldnn.conv.fp32_precision = "ieee"
    if on_gpu:  # cuDNN rounds float32 convolutions to TF32 unless told not to
        cudnn = _backends.cudnn
        cudnn.allow_tf32 = precision != "float32"
        mode = "ieee" if precision == "float32" else "tf32"
        cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = mode


@contextmanager
def preserved_torch_state(device: str) -> Iterator[None]:
    """Put back the random generators, and all that `prepare` and `set_determinism` change."""
    # Reading a GPU's generator starts CUDA, which work on the CPU must not do.
    gpus = range(torch.cuda.device_count() if device != "cpu" and torch.cuda.is_available() else 0)
    cudnn, mkldnn = _backends.cudnn, _backends.mkldnn
    newer = [_backends.cuda.matmul, mkldnn.matmul, mkldnn.conv]
    newer += [cudnn.conv, cudnn.rnn] if gpus else []
    modes, benchmark = [each.fp32_precision for each in newer], cudnn.benchmark
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
    # The older switches can be read only while the newer do not contradict them.
    for each in newer:
        each.fp32_precision = "ieee"
    matmul_precision, cudnn_allows_tf32 = torch.get_float32_matmul_precision(), True
    with suppress(RuntimeError):
        cudnn_allows_tf32 = cudnn.allow_tf32
    try:
        torch.set_float32_matmul_precision("highest")
        if gpus:
            cudnn.allow_tf32 = False
        with torch.random.fork_rng(gpus):
            yield
    finally:
        if is_deterministic != torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(is_deterministic, warn_only=only_warns)
        torch.set_float32_matmul_precision(matmul_precision)
        cudnn.benchmark = benchmark
        if gpus:
            cudnn.allow_tf32 = cudnn_allows_tf32
        for each, mode in zip(newer, modes, strict=True):
            each.fp32_precision = "none"  # which follows the more general switch
            if each.fp32_precision != mode:
                each.fp32_precision = mode


def limit_allocator(device: torch.device, size: int | None) -> None:
    """Let torch have this many bytes of a GPU, or all."""
    if device.type == "cuda":
        share = 1.0 if size is None else size / memory_bytes(device, 1)
        torch.cuda.set_per_process_memory_fraction(min(share, 1.0), device)


def memory_bytes(device: torch.device, ranks_on_this_node: int) -> int:
    """The memory that one rank can count on."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = [psutil.virtual_memory().total, *cgroup_limits()]
    for unit, units in (("NODE", ""), ("CPU", "SLURM_CPUS_ON_NODE"), ("GPU", "SLURM_GPUS_ON_NODE")):
        if megabytes := int(os.environ.get(f"SLURM_MEM_PER_{unit}", 0)):
            limits.append(megabytes * int(os.environ.get(units, 1)) << 20)
    return min(limits) // ranks_on_this_node


def cgroup_limits(root: Path = Path("/")) -> list[int]:
    """The bytes that this process's cgroup and those above it allow, as in a container."""
    listing, mounted = root / "proc/self/cgroup", root / "sys/fs/cgroup"
    if not listing.exists():
        return []
    files = []
    for line in listing.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        # A container may see its own group as the top one, so not all of these exist.
        for folder in (group, *group.parents):
            if not controllers:  # version 2
                files.append(mounted / folder / "memory.max")
            elif "memory" in controllers.split(","):
                files.append(mounted / "memory" / folder / "memory.limit_in_bytes")
    limits = [file.read_text().strip() for file in files if os.access(file, os.R_OK)]
    return [int(limit) for limit in limits if limit != "max"]


def is_in_memory(folder: Path) -> bool:
    """Files on a tmpfs count against the memory of the job that wrote them."""
    kinds = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    folder = folder.resolve()
    kind = next((kinds[each] for each in (folder, *folder.parents) if each in kinds), None)
    return kind in ("tmpfs", "ramfs", "devtmpfs")


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().splitlines() if listing.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    threads = torch.get_num_threads()
    # Virtual machines give processors of several generations one name.
    name = f"{next(names, platform.machine())} ({torch.backends.cpu.get_cpu_capability()})"
    return f"{name}, {threads} thread{'s' if threads > 1 else ''}"


def release_freed_memory() -> None:
    """glibc keeps small blocks, such as activations, where large arrays cannot reuse them."""
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)
