"""UCI's Letter Recognition, split as in the paper's table 1."""

import re
from pathlib import Path

import numpy as np

from dndfnet.data.finding.arrays.rows import index_rows
from dndfnet.data.finding.layouts.label_tables import read_label_file, text_lines
from dndfnet.data.image_set import ImageSet, Vectors
from dndfnet.errors import UserError

_FILE = "letter-recognition.data"
_LINES, _TRAINING = 20_000, 16_000
_LINE = re.compile(r"[A-Z](,(1[0-5]|[0-9])){16}")
_WHERE = f"Give data.root={_FILE}, from archive.ics.uci.edu/dataset/59/letter+recognition."


def letter(root: str | None, split: str) -> ImageSet:
    if root is None:
        raise UserError(f"Letter needs its file. {_WHERE}")
    path = Path(root, _FILE) if Path(root).is_dir() else Path(root)
    try:
        text = text_lines(read_label_file(path))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. {_WHERE}") from error
    lines = []
    for number, line in enumerate(text, 1):
        if packed := ",".join(re.findall(r"""[^\s,;"']+""", line)):
            if not _LINE.fullmatch(packed):
                raise UserError(
                    f"Line {number} of {path} is not a capital letter and 16 integers from 0 to "
                    f"15, separated by commas: {line[:60]!r}. Correct it, or download it again."
                )
            lines.append(packed.split(","))
    if len(lines) != _LINES:
        raise UserError(
            f"{path} has {len(lines):,} samples, and Letter has {_LINES:,}. Download it again. "
            "Other tables can be given as an .npz file of vectors."
        )
    lines = lines[:_TRAINING] if split == "train" else lines[_TRAINING:]
    rows = np.array([line[1:] for line in lines]).astype(np.float32)
    index = index_rows(path, "Letter", split, (line[0] for line in lines), rows)
    return ImageSet.whole(index, vectors=Vectors(rows, index.offsets))
