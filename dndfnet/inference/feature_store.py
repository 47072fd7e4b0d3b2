"""A frozen backbone's features, computed once and shared by every run that would get the same.

The ranks write parts side by side, each whole or not at all, so work that a kill cuts short is
completed by the next start. The parts are then joined into one file.
"""

import json
import logging
import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import Event
from typing import IO

import numpy as np
import torch

from dndfnet import outages
from dndfnet.config.run import Config
from dndfnet.data.dataset import Dataset, Vectors
from dndfnet.data.decoding.batches import in_requests
from dndfnet.data.decoding.rendering import any_denied
from dndfnet.data.finding.index_cache import cache_folder
from dndfnet.data.loading import load
from dndfnet.errors import UserError
from dndfnet.files import locked, read_bytes, write_file, write_json
from dndfnet.formats import VERSIONS
from dndfnet.inference.sources import source_of, weights_digest
from dndfnet.models.network import Network
from dndfnet.runtime.device import autocast, send
from dndfnet.runtime.distributed import Ranks
from dndfnet.runtime.identity import Identity
from dndfnet.runtime.progress import progress

log = logging.getLogger(__name__)

_IMAGES_A_PART = 512


class NoRoomForFeatures(UserError):
    pass


def can_store(config: Config, network: Network) -> bool:
    """Whether each image has one vector of features, the same in every epoch and in scoring."""
    data, backbone = config.data, config.backbone
    one_view = data.train_crop == data.eval_crop and not data.flip
    fixed = backbone.frozen and not backbone.inputs and not network.shared_parameters()
    return backbone.store_features and one_view and fixed


def with_stored_features(
    images: Dataset, network: Network, config: Config, ranks: Ranks, stop: Event
) -> Dataset | None:
    """The same samples as vectors. None if asked to stop before they were all stored."""
    store = ranks.on_each(lambda: _Store(images, network, config, ranks.device))
    if ranks.any(not store.is_whole())[0]:
        ranks.on_first(store.prepare)
        ranks.on_each(lambda: store.write_parts(store.parts[ranks.rank :: ranks.size], stop))
        if ranks.any(stop.is_set())[0]:
            return None
        ranks.on_each(store.join)
    positions = np.zeros(len(images.index), np.int32)
    positions[images.rows] = np.arange(len(images))
    return replace(images, vectors=Vectors(store.file, positions, store.unreadable()))


class _Store:
    def __init__(
        self, images: Dataset, network: Network, config: Config, device: torch.device
    ) -> None:
        self.images, self.network, self.config, self.device = images, network, config, device
        self.shape = len(images), sum(network.backbone.channels)
        self.file = (
            cache_folder(config.data.cache_dir)
            / f"features-v{VERSIONS['features']}-{self._key()}.npy"
        )
        self.unreadable_file = self.file.with_suffix(".json")
        self.parts = range(0, len(images), _IMAGES_A_PART)  # each is known by its first image

    def is_whole(self) -> bool:
        try:
            if any_denied(self.unreadable().values()):
                return False
            return np.load(self.file, mmap_mode="r").shape == self.shape
        except (OSError, EOFError, ValueError):
            return False

    def unreadable(self) -> dict[int, str]:
        failed = json.loads(read_bytes(self.unreadable_file))
        return {int(position): reason for position, reason in failed.items()}

    def prepare(self) -> None:
        folder, size = self.file.parent, 4 * self.shape[0] * self.shape[1]
        log.info(f"Storing the features of {len(self.images):,} images in {self.file}")
        try:
            outages.make_folder(folder)
            outages.remember(folder)
            # The parts and the joined file are there together for a moment.
            has_room = os.access(folder, os.W_OK) and 2 * size < shutil.disk_usage(folder).free
        except OSError:
            has_room = False
        if not has_room:
            raise NoRoomForFeatures(
                f"Cannot write {2 * size / 2**30:.2f} GiB of features to {folder}. Give another "
                "data.cache_dir, or backbone.store_features=false to run the backbone each time."
            )

    @torch.no_grad()
    def write_parts(self, parts: Sequence[int], stop: Event | None = None) -> None:
        missing = [first for first in parts if not self._has_part(first)]
        if not missing:
            return
        size = self.config.train.micro_batch_size
        indices = [np.arange(f, min(f + _IMAGES_A_PART, len(self.images))) for f in missing]
        requests = [list(in_requests(own, size)) for own in indices]
        in_order = (request for own in requests for request in own)
        with (
            load(
                self.images, in_order, self.config.data, view="eval", device=self.device
            ) as batches,
            progress("part", 0, len(missing)) as storing,
        ):
            for done, first in enumerate(missing):
                if (stop and stop.is_set()) or self.is_whole():  # another run may have been faster
                    return
                rows = np.zeros((len(indices[done]), self.shape[1]), np.float32)
                unreadable: dict[int, str] = {}
                for _ in requests[done]:
                    batch = next(batches)
                    unreadable |= {image.index: image.reason for image in batch.unreadable}
                    if len(batch.labels):
                        with autocast(self.device, self.config.precision):
                            pooled = self.network.eval().pooled(send(batch.images, self.device))
                        rows[batch.indices.numpy() - first] = pooled.float().cpu().numpy()
                content = partial(np.savez, rows=rows, unreadable=json.dumps(unreadable))
                write_file(self._part(first), content)
                outages.note_progress()
                storing.reach(done + 1, "storing features")

    def join(self) -> None:
        with locked(self.file.with_suffix(".lock")):
            if not self.is_whole():
                self.write_parts(self.parts)  # those of other nodes, if the cache is not shared
                self.file.unlink(missing_ok=True)  # a kill must not leave it beside the new list
                write_file(self.file, self._write_joined)
            for first in self.parts:
                self._part(first).unlink(missing_ok=True)

    def _write_joined(self, file: IO[bytes]) -> None:
        header = {"descr": "<f4", "fortran_order": False, "shape": self.shape}
        np.lib.format.write_array_header_1_0(file, header)
        unreadable: dict[str, str] = {}
        for first in self.parts:
            with np.load(self._part(first), allow_pickle=False) as part:
                file.write(part["rows"].data)
                unreadable |= json.loads(str(part["unreadable"]))
        write_json(self.unreadable_file, unreadable)

    def _has_part(self, first: int) -> bool:
        try:
            with np.load(self._part(first), allow_pickle=False) as part:
                return not any_denied(json.loads(str(part["unreadable"])).values())
        except OSError:
            return False

    def _part(self, first: int) -> Path:
        return self.file.with_suffix(f".part-{first}.npz")

    def _key(self) -> str:
        # Where the weights came from, and how they are run, makes no difference.
        # Their digest covers the width.
        idle = {"pretrained", "init_from", "compile", "lr_multiplier", "frozen_statistics"}
        settings = self.config.backbone.model_dump(exclude={*idle, "relative_to", "width"})
        code = Identity.of(self.config).code
        settings |= {key: code[key] for key in code if key.startswith("backbone.")}
        return source_of(self.images, self.config, weights_digest(self.network.backbone), settings)
