"""Building each index once, outside the data's folder, and again when the data changes."""

import hashlib
import logging
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from dndfnet import outages
from dndfnet.data.dataset import Dataset
from dndfnet.data.finding.index import (
    Index,
    UnusableIndex,
    build_index,
    load_index,
    save_index,
)
from dndfnet.data.finding.layouts.places import Place, tables_near
from dndfnet.data.finding.layouts.recognition import recognise
from dndfnet.data.finding.layouts.scan import LISTING_THREADS, Scan, file_stamp, stamp
from dndfnet.data.finding.layouts.unfollowed import notes_on_unfollowed
from dndfnet.data.finding.spelling import notes_on_spelling
from dndfnet.data.image_bar import image_bar
from dndfnet.errors import Outage, UserError
from dndfnet.files import locked
from dndfnet.formats import VERSIONS

log = logging.getLogger(__name__)

_RULES = "3"  # goes up when the same files would be indexed differently
_FILES_AT_A_TIME = 2000
_REMOTE_SECONDS = 50e-6  # for one file

_listed: dict[tuple[int, Path], Dataset] = {}  # by command and index


def listed(place: Place, cache_dir: str | None) -> Dataset:
    """The images as they are now. A command opens them often, and lists many only once."""
    command, path = outages.commands, cache_path(place, cache_dir)
    for earlier in [key for key in _listed if key[0] != command]:
        del _listed[earlier]
    images = _listed.get((command, path)) or _load_if_fresh(path) or _indexed(place, path)
    if len(images) > _FILES_AT_A_TIME:
        _listed[command, path] = images
    return images


def _indexed(place: Place, path: Path) -> Dataset:
    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(path.with_suffix(".lock")))
        except OSError as error:
            _warn_uncached(path, error)
            return _stamped(outages.patiently(lambda: _scan(place))[0])[0]
        if images := _load_if_fresh(path):  # another rank built it meanwhile
            return images
        index, scan = outages.patiently(lambda: _scan(place))
        try:
            save_index(path, index, scan.stamps)
        except OSError as error:
            _warn_uncached(path, error)
    return _stamped(index)[0]


def cache_folder(cache_dir: str | None) -> Path:
    try:
        return Path(cache_dir).expanduser() if cache_dir else user_cache_path("dndfnet")
    except RuntimeError as error:
        raise UserError(
            "The cache is to be in a home folder, and there is none. Set HOME, or give a "
            "data.cache_dir without ~."
        ) from error


def cache_path(place: Place, cache_dir: str | None) -> Path:
    # A new table counts. The stamp of its folder would change with any other file too.
    tables = outages.reading(lambda: tables_near(place), place.folder)
    parts = _RULES, sys.getfilesystemencoding(), place.folder, *place.archives, *tables
    key = hashlib.sha256(os.fsencode("\0".join(map(str, parts))))
    return cache_folder(cache_dir) / f"index-v{VERSIONS['index']}-{key.hexdigest()[:24]}.npz"


def _scan(place: Place) -> tuple[Index, Scan]:
    scan = Scan(place)
    try:
        layout, entries = recognise(scan)
        with image_bar(f"Indexing {place}", items=entries) as counted:
            index = build_index(place.folder, layout, counted)
        scan.notes += notes_on_unfollowed(scan, index)
    except OSError as error:
        is_away = outages.may_pass(error) or not place.folder.exists()
        kind = Outage if is_away else UserError
        raise kind(f"Cannot read {error.filename or place}: {error.strerror}.") from error
    scan.notes += notes_on_spelling(index.classes, str(place))
    return replace(index, notes=scan.all_notes()), scan


def _load_if_fresh(path: Path) -> Dataset | None:
    try:
        index, stamps = load_index(path)
    except UnusableIndex:
        return None
    if any(stamp(Path(watched)) != then for watched, then in stamps.items()):
        return None
    images, has_its_sizes = _stamped(index)
    return images if has_its_sizes else None


def _stamped(index: Index) -> tuple[Dataset, bool]:
    """Every file is asked, because writing over one leaves its folder's stamp alone."""
    archives = [file_stamp(f"{index.folder}/{name}") for name in index.containers if name]
    names, bounds = index.name_bytes.tobytes(), np.concatenate([[0], index.name_ends])

    def ask(first: int) -> tuple[bytes, bool]:
        own = pairwise(bounds[first : first + _FILES_AT_A_TIME + 1].tolist())
        stamps = [file_stamp(f"{index.folder}/{os.fsdecode(names[a:b])}") for a, b in own]
        sizes = index.sizes[first : first + _FILES_AT_A_TIME].tolist()
        return hashlib.sha256(repr(stamps).encode()).digest(), [s[0] for s in stamps] == sizes

    firsts, started = range(0, 0 if archives else len(index), _FILES_AT_A_TIME), time.monotonic()
    parts = [*map(ask, firsts[:1])]
    # Threads hide a network's delays, and on a local disk they only get in each other's way.
    is_remote = time.monotonic() - started > _FILES_AT_A_TIME * _REMOTE_SECONDS
    with ThreadPoolExecutor(LISTING_THREADS if is_remote else 1) as threads:
        parts += threads.map(ask, firsts[1:])
    digest = hashlib.sha256(repr((archives, parts)).encode()).hexdigest()
    return replace(Dataset.whole(index), stamp=digest), all(same for _, same in parts)


def _warn_uncached(path: Path, error: Exception) -> None:
    log.warning(
        f"Cannot keep the index in {path.parent} ({error}), so it is built at every start. "
        "Set data.cache_dir to a writable folder."
    )
