"""Leaf distributions π without the many classes that each leaf all but rules out."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dndfnet.forest.kernels import NodeMeans
from dndfnet.forest.leaves import WideBuffers

# A class that exceeds its leaf's least likely one by less than this share is stored as that one.
TOLERANCE = 1e-5


class SparseLeaves(WideBuffers):
    least: Tensor  # [leaves]: the smallest probability in each
    positions: Tensor  # [entries]: leaf × classes + class, in rising order
    excess: Tensor  # [entries]: that class's probability, less the leaf's smallest

    def __init__(self, leaves: Tensor) -> None:
        """`leaves` is class-major, [classes, leaves]."""
        super().__init__()
        self.classes = len(leaves)
        least = leaves.amin(0)
        if leaves.is_meta:  # to be filled by load_state_dict
            labels = leaf = torch.empty(0, dtype=torch.int64, device="meta")
        else:
            labels, leaf = (leaves > least * (1 + TOLERANCE)).nonzero(as_tuple=True)
        positions, order = (leaf * self.classes + labels).sort()
        self.register_buffer("least", least)
        self.register_buffer("positions", positions.int() if leaves.numel() < 2**31 else positions)
        self.register_buffer("excess", (leaves[labels, leaf] - least[leaf])[order])

    def dense(self) -> Tensor:
        """π, [leaves, classes]."""
        leaves = self.least.shape[0]
        excess = self.least.new_zeros(leaves * self.classes)
        excess = excess.scatter(0, self.positions.long(), self.excess)
        return excess.view(leaves, self.classes) + self.least[:, None]

    @cached_property
    def node_means(self) -> NodeMeans:
        from scipy import sparse

        least = [self.least.float().cpu().numpy()]
        places = np.divmod(self.positions.cpu().numpy(), self.classes)
        entries = self.excess.float().cpu().numpy()
        rows = [sparse.csr_array((entries, places), (len(least[0]), self.classes))]
        while width := len(least[-1]) // 2:
            least.append((least[-1][:width] + least[-1][width:]) / 2)
            rows.append((rows[-1][:width] + rows[-1][width:]) / 2)
        table = sparse.vstack(rows[::-1], format="csr")
        starts, classes = table.indptr.astype(np.int64), table.indices.astype(np.uint32)
        return NodeMeans(np.concatenate(least[::-1]), starts, classes, table.data)

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        # How many entries there are depends on the values.
        if (positions := state.get(f"{prefix}positions")) is not None:
            if ((positions < 0) | (positions >= len(self.least) * self.classes)).any():
                raise ValueError(f"{prefix}positions points outside the leaves")
            self.positions = self.positions.new_empty(len(positions))
            self.excess = self.excess.new_empty(len(positions))
        self.__dict__.pop("node_means", None)
        super()._load_from_state_dict(state, prefix, *rest)
