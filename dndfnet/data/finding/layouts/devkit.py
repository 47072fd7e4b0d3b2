"""The ILSVRC2012 devkit, whose ground truth counts classes from 1 and in an order of its own."""

import io
import re
import tarfile
import zlib
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from dndfnet.data.finding.layouts.label_tables import read_label_file, text_lines, whole_number
from dndfnet.data.finding.layouts.scan import Scan, damaged_archive
from dndfnet.errors import UserError

GROUND_TRUTH = "ILSVRC2012_validation_ground_truth.txt"
VALIDATION_IMAGE = re.compile(r"ilsvrc2012_val_(\d{8})")

_META = "meta.mat"
_NAME = "ILSVRC2012_devkit_t12"
_FULL_COUNT = 50_000


def find_devkit(scan: Scan, folders: Sequence[Path]) -> Path | None:
    """The archive, or the folder that holds the ground truth."""
    for folder in folders:
        for inner in (f"{_NAME}/data", "devkit/data", "data", "."):
            if scan.watch(folder / inner / GROUND_TRUTH) and scan.watch(folder / inner / _META):
                return folder / inner
        for suffix in (".tar.gz", ".tar"):
            if scan.watch(archive := folder / f"{_NAME}{suffix}"):
                return archive
    return None


def devkit_labels(devkit: Path, images: Sequence[str]) -> dict[str, str]:
    """The WordNet id of each image stem. Line n of the ground truth belongs to image n."""
    files = _read_files(devkit)
    wordnet_ids = _wordnet_ids(files[_META], devkit)
    where = f"{GROUND_TRUTH} in {devkit}"
    classes: list[str] = []
    numbered_lines: list[int] = []
    for line, text in enumerate(text_lines(files[GROUND_TRUTH]), start=1):
        text = re.sub(r"""^[\s,;"']+|[\s,;"']+$""", "", text)
        number = whole_number(text)
        if not text or (number is None and not classes):  # blank, or a heading
            continue
        if number is None or number not in wordnet_ids:
            raise UserError(
                f"{where}, line {line}: {text[:40]!r} is not one of the class numbers of {_META}, "
                "which start at 1. Use the devkit's own file, with one number a line."
            )
        classes.append(wordnet_ids[number])
        numbered_lines.append(line)

    # Only position ties a label to its image, so a line lost or gained shifts all that follow.
    last = max(int(match[1]) for match in map(VALIDATION_IMAGE.fullmatch, images) if match)
    untouched = numbered_lines == list(range(1, len(classes) + 1))
    if not (
        len(classes) in (last, _FULL_COUNT) or (untouched and last < len(classes) < _FULL_COUNT)
    ):
        raise UserError(
            f"{where} has {len(classes):,} labels, but the images are numbered up to {last:,}, so "
            "they cannot be matched by line. Use the devkit's own file, with one number a line."
        )
    return {f"ilsvrc2012_val_{n:08d}": name for n, name in enumerate(classes, start=1)}


def _read_files(devkit: Path) -> dict[str, bytes]:
    wanted = (GROUND_TRUTH, _META)
    if devkit.is_dir():
        return {name: read_label_file(devkit / name) for name in wanted}
    files = {}
    try:
        with tarfile.open(devkit) as archive:
            for member in archive:
                name = PurePosixPath(member.name).name
                if name in wanted and member.isfile() and (file := archive.extractfile(member)):
                    files[name] = file.read()
    except (tarfile.TarError, EOFError, OSError, zlib.error) as error:
        raise damaged_archive(devkit, str(error).splitlines()[0]) from error
    for name in wanted:
        if name not in files:
            raise damaged_archive(devkit, f"it has no {name}")
    return files


def _wordnet_ids(meta: bytes, devkit: Path) -> dict[int, str]:
    import scipy.io  # slow to import, and only this layout needs it

    try:
        synsets = scipy.io.loadmat(io.BytesIO(meta), squeeze_me=True)["synsets"].reshape(-1)
        # The file also lists the inner nodes of the hierarchy, which label no image.
        if "num_children" in synsets.dtype.names:
            synsets = synsets[synsets["num_children"] == 0]
        return {int(synset["ILSVRC2012_ID"]): str(synset["WNID"]) for synset in synsets}
    except Exception as error:  # scipy raises errors of many kinds for a damaged file
        raise damaged_archive(devkit, f"{_META}: {error}") from error
