"""A stand-in for a GPU. torch takes its tensors for cuda:0, and their values live on the host.

Dispatch, autocast, autograd and every `is_cuda` branch are the real ones. Triton is interpreted,
and Gloo carries the collectives. It cannot be removed again, so it needs a process of its own.
docs/cluster.md says what it cannot show.

    python -m tests.gpu.stand_in train experiment=demo
"""

import contextlib
import ctypes
import os
import sys
import time
import weakref
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

DEVICE = torch.device("cuda", 0)
FITTING_TORCH = ("2.14.",)
# The host has to wait for these, to learn a value or the size of the result.
_READS = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2"}


def misfit():
    """Why it cannot run on this torch, if it cannot. In CI that is a failure."""
    if torch.version.cuda and torch.__version__.startswith(FITTING_TORCH):
        return "this machine has a real GPU" if torch.cuda.device_count() else None
    reason = f"the stand-in GPU needs a CUDA build of torch 2.14, not {torch.__version__}"
    assert os.environ.get("CI") != "true", reason
    return reason


@dataclass
class Card:
    """What it claims to be, and what has been asked of it."""

    capability: tuple[int, int] = (8, 0)
    gib: float = 16.0
    has_values: bool = True  # without them, tensors of any size cost nothing

    operations: int = 0
    waits: int = 0
    variants: list = field(default_factory=list)  # of each Triton launch
    products: set = field(default_factory=set)  # the sizes (m, k, n) of matrix products
    allocations: list = field(default_factory=list)  # (address, bytes), and negative when freed
    allowed_share: float = 1.0

    def plug_in(self):
        global _card
        _card = self
        _teach_torch_the_device()
        _replace_the_driver(self)
        _interpret_triton(self)
        _use_gloo()
        _Creation().__enter__()
        return self


_card = Card()
_storages = set()


class GpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        layout = values.shape, values.stride(), values.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=DEVICE)
        tensor.on_host = values
        _note_allocation(values.untyped_storage())
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _dispatch(operation, args, kwargs or {})

    def tolist(self):
        return self.cpu().tolist()

    def __format__(self, specification):
        return format(self.cpu(), specification)


class _Creation(TorchDispatchMode):
    """Sees the calls that make a GPU's tensor out of none."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _dispatch(operation, args, kwargs or {})


def _note_allocation(storage):
    address, size = storage._cdata, storage.nbytes()

    def free():
        _storages.remove(address)
        _card.allocations.append((address, -size))

    if size and address not in _storages:
        _storages.add(address)
        _card.allocations.append((address, size))
        weakref.finalize(storage, free).atexit = False


def _on_host(value):
    return value.on_host if isinstance(value, GpuTensor) else value


def _widened(value):
    return value.float() if isinstance(value, torch.Tensor) else value


def _dispatch(operation, args, kwargs):
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    touches_gpu, target = any(each.is_cuda for each in tensors), kwargs.get("device")
    ends_on_gpu = touches_gpu if target is None else target.type == "cuda"
    if not (touches_gpu or ends_on_gpu):
        return operation(*args, **kwargs)
    name = operation.overloadpacket.__name__
    _audit(name, args, kwargs, tensors, ends_on_gpu)
    if name.startswith("_fused") and not _card.has_values:
        return None

    host_args, host_kwargs = tree_map(_on_host, (args, kwargs))
    if ends_on_gpu and target is not None:
        host_kwargs["device"] = torch.device("cpu" if _card.has_values else "meta")
    with torch._C._DisableAutocast():
        if name.startswith("avg_pool3d") and tensors[0].dtype == torch.bfloat16:
            result = operation(*tree_map(_widened, host_args)).bfloat16()  # a CPU lacks it
        else:
            result = operation(*host_args, **host_kwargs)
    if name.startswith("masked_scatter"):  # CUDA's kernel takes a prefix sum of the whole mask
        _card.allocations += [(0, 8 * result.numel()), (0, -8 * result.numel())]
    changed = {id(_on_host(each)): each for each in tensors if operation._schema.is_mutable}

    def back(value):
        if not isinstance(value, torch.Tensor) or id(value) in changed:
            return changed.get(id(value), value)
        return GpuTensor(value) if ends_on_gpu else value

    return tree_map(back, result)


def _audit(name, args, kwargs, tensors, ends_on_gpu):
    """Count the operation, and refuse it where a GPU would."""
    _card.operations += 1
    if name in ("_to_copy", "copy_"):
        source = args[name == "copy_"]
        crosses = source.is_cuda != (args[0].is_cuda if name == "copy_" else ends_on_gpu)
        is_queued = getattr(source, "is_pinned_here", False) and kwargs.get("non_blocking")
        _card.waits += crosses and not is_queued
    elif any(each.ndim and not each.is_cuda for each in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
    by_mask = name == "index" and any(each.dtype == torch.bool for each in tensors[1:])
    _card.waits += name in _READS or by_mask
    if name in ("mm", "addmm", "addmm_"):
        _card.products.add((*args[-2].shape, args[-1].shape[1]))


_virtual_table = (ctypes.c_void_p * 64)()


def _teach_torch_the_device():
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)
    torch.autograd.set_multithreading_enabled(False)
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    torch.backends.cudnn.enabled = False
    # Backward asks the driver for a context, through the C++ method hasPrimaryContext. In a copy
    # of that object's table of methods, isBuilt takes its place and always says yes.
    library = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))
    cuda_hooks = library["_ZN2at6detail12getCUDAHooksEv"]
    cuda_hooks.restype = ctypes.POINTER(ctypes.c_void_p)
    hooks, header, is_built, has_primary_context = cuda_hooks(), 16, 4, 6
    ctypes.memmove(_virtual_table, hooks[0] - header, ctypes.sizeof(_virtual_table))
    _virtual_table[has_primary_context] = _virtual_table[is_built]
    hooks[0] = ctypes.addressof(_virtual_table) + header


class _Event:
    def __init__(self, enable_timing):
        self.at = None

    def record(self):
        self.at, self.waits = time.perf_counter(), _card.waits

    def query(self):
        """The GPU is as far behind the host as it can be."""
        return _card.waits > self.waits

    def elapsed_time(self, later):
        return 1000 * (later.at - self.at)


def _replace_the_driver(card):
    def pin_memory(tensor):
        pinned = tensor.clone()
        pinned.is_pinned_here = True
        return pinned

    def synchronize():
        card.waits += 1

    major, minor = card.capability
    properties = SimpleNamespace(total_memory=int(card.gib * 2**30), major=major, minor=minor)
    torch.Tensor.pin_memory = pin_memory
    answers = {
        "_lazy_init": None,
        "is_available": True,
        "device_count": 8,
        "current_device": 0,
        "set_device": None,
        "get_rng_state": None,  # it draws from the host's generator
        "set_rng_state": None,
        "get_device_name": "Stand-in GPU",
        "get_device_properties": properties,
        "is_bf16_supported": major >= 8,
        "is_current_stream_capturing": False,
        "max_memory_reserved": 0,
        "max_memory_allocated": 0,
        "reset_peak_memory_stats": None,
        "device_of": contextlib.nullcontext(),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.cuda.Event, torch.cuda.synchronize = _Event, synchronize
    torch.cuda.set_per_process_memory_fraction = lambda share, _: setattr(
        card, "allowed_share", share
    )


def _interpret_triton(card):
    os.environ["TRITON_INTERPRET"] = "1"
    kernels = import_module("dndfnet.forest.kernels.gpu")
    interpret = kernels.launch

    def launch(kernel, grid, *arguments, **constants):
        tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
        assert all(each.is_cuda and each.is_contiguous() for each in tensors), kernel
        card.operations += 1
        card.variants.append((kernel.__name__, *(t.dtype for t in tensors), *constants.items()))
        if not card.has_values:
            return
        with _disable_current_modes():
            own = [*map(_on_host, arguments)]
            # The interpreter's bfloat16 is wrong, so it works on wider copies.
            is_half = [getattr(each, "dtype", None) == torch.bfloat16 for each in own]
            wide = [each.float() if half else each for each, half in zip(own, is_half, strict=True)]
            interpret(kernel, grid, *wide, **constants)
            for narrow, result, half in zip(own, wide, is_half, strict=True):
                if half:
                    narrow.copy_(result)

    kernels.launch = launch


def _use_gloo():
    def as_nccl_would_take(collective):
        def call(*args, **kwargs):
            tensors = [each for each in args if isinstance(each, torch.Tensor)]
            assert all(each.is_cuda and each.is_contiguous() for each in tensors), collective
            _card.operations += 1
            return collective(*map(_on_host, args), **kwargs)

        return call

    for name in ("all_reduce", "broadcast", "all_to_all_single"):
        setattr(dist, name, as_nccl_would_take(getattr(dist, name)))

    def as_a_wait(collective):
        def call(*args, **kwargs):
            _card.waits += 1
            return collective(*args, **kwargs)

        return call

    for name in ("all_gather_object", "broadcast_object_list", "barrier"):
        setattr(dist, name, as_a_wait(getattr(dist, name)))
    join = dist.init_process_group

    def join_by_gloo(backend, **options):
        assert backend == "nccl"
        join("gloo", **options)

    dist.init_process_group = join_by_gloo


if __name__ == "__main__":
    Card().plug_in()
    sys.argv = sys.argv[1:]
    import_module(f"dndfnet.cli.{sys.argv[0]}").main()
