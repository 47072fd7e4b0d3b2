"""The stages that train nothing: packing the images, and scoring runs."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Any

from dndfnet.config.evaluation import EvalConfig
from dndfnet.config.run import Config
from dndfnet.data.packs.reading import Pack, is_pack
from dndfnet.errors import UserError, counted
from dndfnet.files import read_bytes, write_text
from dndfnet.runtime.checkpoints import Checkpoint
from dndfnet.runtime.journal import Journal
from dndfnet.studies.grid import Grid
from dndfnet.studies.study import WHOLE, Planned, Work

if TYPE_CHECKING:
    from dndfnet.evaluation.score_rows import Request
    from dndfnet.runtime.distributed import Ranks

log = logging.getLogger(__name__)


@contextmanager
def counted_in(folder: Path, gpus: int, ranks: "Ranks") -> Iterator[None]:
    """Add the hours to a journal, as training does to its own."""
    with Journal(folder, gpus) as journal:
        ranks.on_first(journal.begin)
        yield


@dataclass
class Packing(Work):
    folder: Path
    config: Config
    gpus: int

    @property
    def pack(self) -> Path:
        return self.folder / "pack"

    def planned(self) -> list[Planned]:
        return [Planned(self.config)]

    def wanted(self, part: slice = WHOLE) -> list[Config]:
        return [] if self.has_ended() else [self.config]

    def has_a_pack(self) -> bool:
        return is_pack(self.pack) and Pack.read(self.pack).is_finished

    def has_ended(self) -> bool:
        """Data that is decoded already needs no pack."""
        root, builtin = Path(self.config.data.root or ""), self.config.data.builtin
        is_built_in = builtin and (builtin != "digits" or not self.config.data.root)
        return bool(is_built_in) or root.suffix == ".npz" or is_pack(root) or self.has_a_pack()

    def check(self) -> None:
        from dndfnet.data.packs.writing import require_same_pack

        if is_pack(self.pack) and not is_pack(Path(self.config.data.root or "")):
            require_same_pack(self.config.data, self.pack)

    def perform(self, config: Config, ranks: "Ranks", stop: Event) -> bool:
        from dndfnet.data.checks.survey import describe, in_both
        from dndfnet.data.packs.writing import write_pack
        from dndfnet.data.splits import open_everything

        def check_and_pack() -> bool:
            data = config.data.model_copy(update={"stage_dir": None})
            splits = open_everything(data)
            for split, images in splits.items():
                log.info("\n".join(describe(split, images)))
            if {"train", "val"} <= splits.keys() and (
                copies := in_both(splits["train"], splits["val"], data.cache_dir)
            ):
                log.warning(f"{len(copies):,} validation images are also training images.")
            pack = write_pack(data, self.pack, stop)
            if count := sum(len(record.unreadable) for record in pack.manifest.parts.values()):
                log.warning(f"{counted(count, 'image')} cannot be read. See `dndfnet-data check`.")
            return pack.is_finished

        with counted_in(self.folder, min(self.gpus, ranks.size), ranks):
            return ranks.on_first(check_and_pack)


@dataclass
class Scoring(Work):
    """It is out of date as soon as one of its runs is."""

    folder: Path
    models: list[Grid]
    settings: EvalConfig
    as_ensemble: bool
    follows_its_data: bool = True  # False if the command names other samples than the study's

    def on(self, data: Mapping[str, Any]) -> "Scoring":
        """With those of eval.py's data.* settings that were given."""
        given = {key: value for key, value in data.items() if value is not None}
        if "root" in given:
            given.setdefault("val_root", None)
        settings = self.settings.model_copy(update={"data": self.settings.data | given})
        return replace(self, settings=settings, follows_its_data="val_root" not in given)

    @property
    def _mark(self) -> Path:
        return self.folder / "job-0.done"

    def planned(self) -> list[Planned]:
        """Each run once, though two of its stages may share one."""
        by_folder = {config.run_dir: config for grid in self.models for config in grid.configs}
        return [*map(Planned, by_folder.values())]

    def wanted(self, part: slice = WHOLE) -> list[Config]:
        return [] if self.has_ended() else [self.models[0].configs[0]]

    def has_ended(self) -> bool:
        """A mark that does not say what it was made from counts for any runs."""
        if not (self._mark.exists() and all(grid.has_ended() for grid in self.models)):
            return False
        return read_bytes(self._mark).decode() in ("", self._made_from())

    def checkpoints(self) -> list[Checkpoint]:
        by_path = {found.path: found for grid in self.models for found in grid.checkpoints()}
        return [*by_path.values()]

    def request(self, ranks: "Ranks") -> "Request":
        from dndfnet.evaluation.score_rows import Request
        from dndfnet.launch.evaluating import open_run

        if not (checkpoints := ranks.on_first(self.checkpoints)):
            raise UserError("None of its runs has learnt.")
        runs = [open_run(each.path, None, self.settings, ranks) for each in checkpoints]
        runs = [replace(run, follows_its_data=self.follows_its_data) for run in runs]
        return Request(runs, self.settings, self.as_ensemble)

    def score(self, ranks: "Ranks") -> None:
        from dndfnet.evaluation.score_rows import score_rows

        score_rows([self.request(ranks)], ranks, paired=True)

    def perform(self, config: Config, ranks: "Ranks", stop: Event) -> bool:
        with counted_in(self.folder, ranks.size, ranks):
            self.score(ranks)
        ranks.on_first(lambda: write_text(self._mark, self._made_from()))
        return True

    def _made_from(self) -> str:
        how = self.settings.model_dump(include={"crops", "paths", "temperature", "split", "among"})
        digests = {run: digest for grid in self.models for run, digest in grid.digests().items()}
        return repr(([*digests.values()], how, self.as_ensemble))
