"""Building each index once, outside the data's folder, and again when the data changes."""

import hashlib
import logging
import os
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
from filelock import FileLock
from platformdirs import user_cache_path

from dndfnet import outages
from dndfnet.data.finding.index import (
    FORMAT_VERSION,
    Index,
    UnusableIndex,
    build_index,
    load_index,
    save_index,
)
from dndfnet.data.finding.layouts.places import Place
from dndfnet.data.finding.layouts.recognition import recognise
from dndfnet.data.finding.layouts.scan import Scan, file_size, stamp
from dndfnet.data.image_bar import image_bar
from dndfnet.errors import Outage, UserError

log = logging.getLogger(__name__)

_FILES_SPOT_CHECKED = 1000
_RULES = "2"  # goes up when the same files would be indexed differently


def cached_index(place: Place, cache_dir: str | None) -> Index:
    path = cache_path(place, cache_dir)
    if (index := _load_if_fresh(path)) is not None:
        return index
    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        except (OSError, NotImplementedError) as error:
            _warn_uncached(path, error)
            return outages.patiently(lambda: _scan(place))[0]
        if (index := _load_if_fresh(path)) is not None:  # another rank built it meanwhile
            return index
        index, scan = outages.patiently(lambda: _scan(place))
        try:
            save_index(path, index, scan.stamps)
        except OSError as error:
            _warn_uncached(path, error)
        return index


def cache_folder(cache_dir: str | None) -> Path:
    return Path(cache_dir).expanduser() if cache_dir else user_cache_path("dndfnet")


def cache_path(place: Place, cache_dir: str | None) -> Path:
    key = hashlib.sha256(os.fsencode("\0".join((_RULES, str(place.folder), *place.archives))))
    return cache_folder(cache_dir) / f"index-v{FORMAT_VERSION}-{key.hexdigest()[:24]}.npz"


def _scan(place: Place) -> tuple[Index, Scan]:
    scan = Scan(place)
    try:
        layout, entries = recognise(scan)
        with image_bar(f"Indexing {place}", items=entries) as counted:
            index = build_index(place.folder, layout, counted)
    except OSError as error:
        is_away = outages.may_pass(error) or not place.folder.exists()
        kind = Outage if is_away else UserError
        raise kind(f"Cannot read {error.filename or place}: {error.strerror}.") from error
    return replace(index, notes=scan.all_notes()), scan


def _load_if_fresh(path: Path) -> Index | None:
    try:
        index, stamps = load_index(path)
    except UnusableIndex:
        return None
    if any(stamp(Path(watched)) != then for watched, then in stamps.items()):
        return None
    # Writing over a file leaves its folder's stamp alone, and a million files are too many to ask.
    rows = np.linspace(0, len(index) - 1, min(len(index), _FILES_SPOT_CHECKED)).round()
    for row in rows.astype(int).tolist():
        location = index.location(row)
        if location.offset is None and file_size(location.path) != index.sizes[row]:
            return None
    return index


def _warn_uncached(path: Path, error: Exception) -> None:
    log.warning(
        f"Cannot keep the index in {path.parent} ({error}), so it is built at every start. "
        "Set data.cache_dir to a writable folder."
    )
