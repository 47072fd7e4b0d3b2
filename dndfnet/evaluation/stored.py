"""A run's stored results: where one is kept, and which of them were made in the wanted way."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from dndfnet.config.data import DataConfig
from dndfnet.config.run import Config
from dndfnet.data.packs.reading import Pack, is_pack
from dndfnet.errors import UserError
from dndfnet.evaluation.results import Result
from dndfnet.evaluation.rows import Run
from dndfnet.formats import FORMER_SETTINGS
from dndfnet.inference.sources import short_hash
from dndfnet.runtime.identity import Identity, edited_plugins


@dataclass(frozen=True)
class Stored:
    path: Path
    result: Result


@dataclass(frozen=True)
class Shelf:
    """The results of one checkpoint on one split, with so many crops and paths."""

    run: Run
    split: str
    crops: int

    @property
    def path(self) -> Path:
        """Of a new result. Each place of the samples has its own."""
        return self._path_for(self.run.config)

    @property
    def recipe(self) -> str:
        """A digest of all that decides a result, but for the samples and the plug-ins' code."""
        config = self.run.config
        data = _data_settings(config)
        if self.split == "val":
            data.pop("data.holdout_per_class", None)
        return short_hash(self.run.digest, config.precision, data, self._prefix, length=24)

    @property
    def places(self) -> list[str]:
        """Where the samples are, and if that is a pack, where its files were."""
        return [place_of(self.run.config.data, self.split), *filter(None, [self.pack_origin])]

    @property
    def pack_origin(self) -> str | None:
        folder = Path(place_of(self.run.config.data, self.split))
        if not is_pack(folder):
            return None
        parts = Pack.read(folder).manifest.parts
        part = parts.get("val" if self.split == "val" else "train") or next(iter(parts.values()))
        return part.origin

    def results(self) -> list[Stored]:
        """The one at `path`, and then the newest first. An edit of a plug-in rules one out.

        Those from before results had a recipe and places get them here, if their names show them.
        """
        run, found = self.run, []
        code_now = Identity.of(run.config).code
        named = {self._path_for(config): config for config in (run.trained_with, run.config)}
        for path in sorted(run.directory.results.glob(f"{self._prefix}_{'?' * 10}.npz")):
            result = Result.read(path)
            if result is None or edited_plugins(result.code or run.identity.code, code_now):
                continue
            if not result.recipe and path in named:
                then = replace(self, run=replace(run, config=named[path]))
                result = replace(result, recipe=then.recipe, places=then.places)
            found.append(Stored(path, result))
        found.sort(key=lambda stored: stored.result.provenance["time"], reverse=True)
        return sorted(found, key=lambda stored: stored.path != self.path)

    def is_of_this_place(self, result: Result) -> bool:
        places = {*self.places}
        if self.run.follows_its_data:
            places.add(place_of(self.run.trained_with.data, self.split))
        return not places.isdisjoint(result.places)

    @property
    def _prefix(self) -> str:
        run = self.run
        step = f"step-{run.step:08d}" if run.saved else "pretrained"
        paths = f"_{run.paths}paths" if run.paths else ""
        return f"{step}_{self.split}_{self.crops}crop{paths}"

    def _path_for(self, config: Config) -> Path:
        places = config.data.root, config.data.val_root
        key = short_hash(self.run.digest, config.precision, _data_settings(config), places)
        return self.run.directory.results / f"{self._prefix}_{key}.npz"


def _data_settings(config: Config) -> dict[str, object]:
    """Settings that were added later must not rename the results from before."""
    settings = config.result_settings()
    keys = settings.keys() - FORMER_SETTINGS
    return {key: settings[key] for key in keys if key.startswith("data.")}


def place_of(data: DataConfig, split: str) -> str:
    if split == "val" and data.val_root:
        return data.val_root
    return data.root or data.builtin or ""


def is_gone(place: str) -> bool:
    """A purge of old files may leave their folders, and a pack's small files."""
    path = Path(place)
    if is_pack(path):
        return not any(path.glob("*.npy"))
    return not (path.is_file() or any(file.is_file() for file in path.rglob("*")))


def keep_up_to_date(path: Path, now: Result) -> None:
    """Adds what is known only while the samples are there."""
    facts = "recipe", "places", "pack_origin", "blocks", "assumptions"
    on_disk = Result.read(path)
    if on_disk and any(getattr(on_disk, fact) != getattr(now, fact) for fact in facts):
        with suppress(OSError, UserError):  # it may be someone else's run
            now.save(path)
