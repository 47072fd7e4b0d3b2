"""A run's directory: what lies where, and who may write there."""

import logging
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import yaml
from pydantic import Field

from dndfnet import outages
from dndfnet.config.data import DataConfig
from dndfnet.config.run import Config
from dndfnet.errors import Outage, RunIsBusy, UserError
from dndfnet.files import locked, read_bytes, write_text
from dndfnet.formats import read_stored, stamp, upgraded, with_given_keys, write_stored

log = logging.getLogger(__name__)


class OverriddenConfig(Config):
    """Settings that know which of them a command gave, and so which came from the presets."""

    overridden: tuple[str, ...] = Field(exclude=True)


def places_of(data: DataConfig) -> dict[str, str | None]:
    return {"root": data.root, "val_root": data.val_root}


def runs_in(folder: Path) -> list[Path]:
    """The runs of a sweep's folder; none if it is a run itself."""
    if RunDir(folder).config_file.exists() or RunDir(folder).checkpoints.exists():
        return []
    return sorted(config.parent for config in folder.glob("*/config.yaml"))


@lru_cache(maxsize=2048)
def _parsed(content: bytes) -> Any:
    """YAML is slow to read, and a sweep asks for each run's settings again and again."""
    return yaml.safe_load(content)


def _inside(name: str) -> "cached_property[Path]":
    """Joined when it is first needed, since a study opens thousands of folders for one file."""
    return cached_property(lambda run: run.path / name)


class RunDir:
    config_file = _inside("config.yaml")
    provenance_file = _inside("provenance.json")
    identity_file = _inside("identity.json")
    origin_file = _inside("origin.npz")
    metrics_file = _inside("metrics.jsonl")
    outcome_file = _inside("trial.json")
    checkpoints = _inside("checkpoints")
    eval = _inside("eval")
    results = _inside("eval/results")
    records = _inside("eval/records")

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    def has_trained(self) -> bool:
        """Until then, a command with other settings may take the folder over."""
        logged = self.metrics_file.is_file() and self.metrics_file.stat().st_size > 0
        return logged or any(self.checkpoints.glob("step-*.npz"))

    def read_config(self) -> Config:
        try:
            stored = _parsed(read_bytes(self.config_file))
            return Config.from_stored(upgraded("run", stored, self.config_file))
        except (yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"{self.config_file} is not the config of a dndfnet run. "
                "Choose another run_dir, or move that file away."
            ) from error

    def read_provenance(self) -> dict[str, Any]:
        def parse(stored: dict[str, Any]) -> dict[str, Any]:
            return stored | {"id": str(stored["id"]), "starts": list(stored["starts"])}

        found = read_stored("run", self.provenance_file, parse, "Restore or remove it.")
        return found or {"id": uuid.uuid4().hex[:12], "starts": []}

    def own_id(self) -> str:
        """A run that is moved keeps its id, and a copy gets another."""
        stored = self.read_provenance()["id"]
        with suppress(OSError, UserError):
            last = RunDir(self.read_config().run_dir)
            if not last.path.samefile(self.path) and last.read_provenance()["id"] == stored:
                return uuid.uuid5(uuid.NAMESPACE_URL, f"{stored} {self.path.resolve()}").hex[:12]
        return stored

    def starts(self) -> list[dict[str, Any]]:
        """What each command recorded, since the run last began at step 0."""
        starts: list[dict[str, Any]] = []
        for start in self.read_provenance()["starts"]:
            if not start["step"]:
                starts.clear()
            starts.append(with_given_keys(start))
        return starts

    def lengths(self) -> list[int]:
        """Each train.epochs that the run has been given, from the one that it began with."""
        earlier = [start["settings"]["train.epochs"] for start in self.starts()]
        return [*earlier, self.read_config().train.epochs]

    def record_start(self, config: Config, start: Mapping[str, Any]) -> None:
        provenance = self.read_provenance()
        provenance["id"] = self.own_id()
        provenance["starts"].append({**start, "given": getattr(config, "overridden", ())})
        write_stored("run", self.provenance_file, provenance)
        self._write_config(config)

    def record_places(self, data: DataConfig) -> None:
        """For a run that needs no more training, so that it is scored on the data named last."""
        if not self.config_file.exists():
            return
        stored = self.read_config()
        if (now := stored.data.model_copy(update=places_of(data))) != stored.data:
            self._write_config(stored.model_copy(update={"data": now}))

    def _write_config(self, config: Config) -> None:
        stored = stamp("run") | config.model_dump(mode="json")
        write_text(self.config_file, yaml.safe_dump(stored, sort_keys=False, allow_unicode=True))

    @contextmanager
    def locked(self) -> Iterator[None]:
        with ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                has_locks = stack.enter_context(locked(self.path / ".lock", seconds=0))
            except BlockingIOError as error:
                raise RunIsBusy(
                    f"Another job is training in {self.path}. "
                    "Wait for it to end, or choose another run_dir."
                ) from error
            except OSError as error:
                raise (Outage if outages.may_pass(error) else UserError)(
                    f"Cannot write to run_dir={self.path}: {error.strerror}. Choose another."
                ) from error
            outages.remember(self.path)
            if not has_locks:
                log.warning(
                    f"The file system of {self.path} has no locks, so nothing keeps a second job "
                    "out of this run."
                )
            yield
