"""Each image's result of one pass, kept so that comparing or redrawing needs no second one."""

import io
import json
import logging
import zipfile
import zlib
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np

from dndfnet import outages
from dndfnet.data.loading import Unreadable
from dndfnet.evaluation.metrics import Outcomes
from dndfnet.evaluation.tally import MEAN, Scores
from dndfnet.files import read_bytes, write_file
from dndfnet.formats import stamp, upgraded

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    """The scores, with what was scored and how, and what else was seen."""

    names: np.ndarray
    labels: np.ndarray
    scores: Scores
    split: str
    crops: int
    fingerprint: str  # of the images
    classes: list[str]
    leaves_in_use: dict[str, list[int]]  # of each head's trees
    examples: list[dict[str, Any]]
    provenance: dict[str, Any]
    by_level: dict[str, dict[str, list[float]]] = field(default_factory=dict)  # of each forest
    assumptions: list[str] = field(default_factory=list)  # such as what the labels mean
    among: int | None = None  # how many classes could be predicted, if not all
    paths: int | None = None  # that each tree followed, if not all
    path_use: dict[str, Any] = field(default_factory=dict)
    head_cost: dict[str, int] | None = None  # the fields of `Cost`; version 1 has none
    contents: str | None = None  # a digest of the samples, whatever their order
    source: str = ""  # version 1 has none, and so serves only once the images are gone
    code: dict[str, str] = field(default_factory=dict)  # of the plug-ins that scored it
    # These find it again once the samples or the weights are gone. Versions 1 to 3 have none.
    recipe: str = ""  # `Shelf.recipe`
    places: list[str] = field(default_factory=list)  # of the samples; it read the first
    pack_origin: str | None = None  # if it read a pack, the files that this was made from
    blocks: dict[str, str] = field(default_factory=dict)  # what they hold, as `Samples.contents`

    def save(self, path: Path) -> None:
        about = dict(vars(self))
        arrays = {key: about.pop(key) for key in ("names", "labels")}
        scores, about["circumstances"] = about.pop("scores"), about.pop("provenance")
        header = {
            **stamp("results"),
            "pass": about,
            "heads": list(scores.heads),
            "forest_sizes": list(scores.by_forest_size),
            "predicts_with": scores.predicts_with,
            "unreadable": scores.unreadable,
        }
        sized = {f"trees{size}": outcomes for size, outcomes in scores.by_forest_size.items()}
        arrays |= {
            f"{name}/{column}": values
            for name, outcomes in (scores.predictors | sized).items()
            for column, values in asdict(outcomes).items()
        }
        arrays |= {
            "header": np.frombuffer(json.dumps(header).encode(), np.uint8),
            "top_classes": scores.top_classes,
            "top_probabilities": scores.top_probabilities,
        }
        write_file(path, lambda file: np.savez_compressed(file, **arrays))
        outages.note_progress()

    @classmethod
    def read(cls, path: Path) -> "Result | None":
        """None if it is missing or damaged, since it can be made again."""
        try:
            content = io.BytesIO(read_bytes(path))
        except (FileNotFoundError, NotADirectoryError):
            return None
        try:
            with np.load(content, allow_pickle=False) as archive:
                return cls._from_archive(archive, path)
        except (zipfile.BadZipFile, EOFError, KeyError, ValueError, zlib.error) as error:
            log.warning(f"{path} is damaged ({error}), so the images are scored again.")
            return None

    @classmethod
    def _from_archive(cls, archive: Any, path: Path) -> "Result":
        header = upgraded("results", json.loads(archive["header"].tobytes()), path)

        def outcomes(name: str) -> Outcomes:
            return Outcomes(*(archive[f"{name}/{column.name}"] for column in fields(Outcomes)))

        scores = Scores(
            heads={name: outcomes(name) for name in header["heads"]},
            mean=outcomes(MEAN),
            by_forest_size={size: outcomes(f"trees{size}") for size in header["forest_sizes"]},
            predicts_with=header["predicts_with"],
            top_classes=archive["top_classes"],
            top_probabilities=archive["top_probabilities"],
            unreadable=[Unreadable(*image) for image in header["unreadable"]],
        )
        about = header["pass"]
        about["provenance"] = about.pop("circumstances")
        return cls(archive["names"], archive["labels"], scores, **about)
