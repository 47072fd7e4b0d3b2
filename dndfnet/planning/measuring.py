"""What one sample costs a backbone or a head of any kind, found by running it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from dndfnet.runtime.device import autocast

Work = Callable[[int], object]  # a forward pass on that many samples


def saved_bytes(work: Work, precision: str) -> int:
    """What autograd keeps for backward."""

    def of(samples: int) -> int:
        saved = {}  # which holds each storage, so that no other can take its address

        def note(tensor: Tensor) -> None:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

        hooks = torch.autograd.graph.saved_tensors_hooks(note, lambda nothing: nothing)
        with hooks, autocast(torch.device("cpu"), precision):
            work(samples)
        return sum(storage.nbytes() for storage in saved.values())

    return _of_one_more(of)


def forward_flops(work: Work) -> int:
    """Of convolutions and matrix products."""

    def of(samples: int) -> int:
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            work(samples)
        return counter.get_total_flops()

    return _of_one_more(of)


def forward_launches(work: Work) -> int:
    """The operations that would each start a kernel on a GPU, whatever the number of samples."""

    class Counter(TorchDispatchMode):
        launches = 0

        def __torch_dispatch__(self, call: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            # cuDNN leaves a convolution's bias to a kernel of its own.
            self.launches += (not call.is_view) + (call is torch.ops.aten.convolution.default)
            return call(*args, **kwargs or {})

    counter = Counter()
    with torch.random.fork_rng(devices=[]), torch.no_grad(), counter:
        work(2)
    return counter.launches


def moved_bytes(work: Callable[[int], Sequence[Tensor]]) -> int:
    """What the operations read and write, forward and back, if no cache keeps it between them."""

    class Counter(TorchDispatchMode):
        moved = 0

        def __torch_dispatch__(self, call: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            results = call(*args, **kwargs or {})
            if not call.is_view:
                tensors = filter(torch.is_tensor, tree_leaves((args, kwargs, results)))
                self.moved += sum(tensor.nbytes for tensor in tensors)
            return results

    def of(samples: int) -> int:
        with Counter() as counter, torch.enable_grad():
            outputs = [output for output in work(samples) if output.requires_grad]
            torch.autograd.backward(outputs, [output.detach() for output in outputs])
        return counter.moved

    with torch.random.fork_rng(devices=[]):
        of(2)  # after which every parameter has a gradient to add to
    return _of_one_more(of)


def _of_one_more(cost: Callable[[int], int]) -> int:
    """The difference leaves the weights out. Batch norm needs at least two samples."""
    with torch.random.fork_rng(devices=[]):
        return cost(3) - cost(2)
