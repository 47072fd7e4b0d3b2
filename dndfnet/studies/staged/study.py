"""A study's folder, and from its file and its command, the settings of each stage."""

import json
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from dndfnet.config.base import Settings
from dndfnet.config.evaluation import EvalConfig
from dndfnet.config.overrides import composed, parse
from dndfnet.config.run import ADJUSTABLE, PATH_KEYS, Config, is_operational
from dndfnet.config.study import Stage, StudyConfig, StudyFile
from dndfnet.config.validation import checked
from dndfnet.data.packs.reading import Pack, is_pack
from dndfnet.errors import Outage, UserError
from dndfnet.files import write_json
from dndfnet.launch.run_names import folder_name, label
from dndfnet.launch.settings import eval_config, run_config
from dndfnet.planning.cards import known_card
from dndfnet.runtime.journal import JOURNAL, read_journal
from dndfnet.runtime.status import state_in
from dndfnet.studies.fair import FairSweep, is_fair
from dndfnet.studies.grid import WHOLE
from dndfnet.studies.staged.file import read_study_file

FORMAT_VERSION = 1  # of both files
STUDY_FILE, PILOT_FILE = "study.json", "pilot.json"

T = TypeVar("T")


class _Own(Settings):
    study: StudyConfig


def is_staged(arguments: Sequence[str]) -> bool:
    given = dict(str(each).lstrip("+").partition("=")[::2] for each in arguments)
    if any(key.partition(".")[0] == "study" for key in given):
        return True
    return "run_dir" in given and Path(given["run_dir"], STUDY_FILE).expanduser().is_file()


@dataclass(frozen=True)
class StagedStudy:
    folder: Path
    name: str
    file: StudyFile
    overrides: dict[str, str]  # the command's, by key
    samples: str | None = None  # a digest, once it has begun
    # By their arguments. Composing is slow, and a plan or a report asks often.
    _composed: dict[tuple[str, ...], Any] = field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, arguments: Sequence[str]) -> "StagedStudy":
        """A command that names no study goes on with the file and the overrides that it had."""
        given = _by_key(arguments)
        name, folder = given.pop("study", None), given.pop("run_dir", None)
        if of_stages := given.keys() & {"experiment", "head", "sweep"}:
            raise UserError(
                f"Each stage of a study has its own {min(of_stages)}. Leave it out, or change the "
                "study's file. Under Slurm, a study is submitted by slurm/reproduce.sh."
            )
        if name:
            file, name = read_study_file(name, given.get("config_dir")), Path(name).stem
            overrides = parse([f"{k}={v}" for k, v in _shaping(given).items()], PATH_KEYS)
            folder = folder or f"runs/{folder_name([name, *sorted(map(label, overrides))])}"
            study = cls(Path(folder).absolute(), name, file, given)
        elif folder and (stored := cls.open(Path(folder))):
            study = cls(stored.folder, stored.name, stored.file, stored.overrides | given)
        else:
            raise UserError("Name the study, as in study=table2, or give its run_dir.")
        study.settings  # noqa: B018  (which refuses a bad one)
        return study

    @classmethod
    def open(cls, folder: Path) -> "StagedStudy | None":
        """None if the folder holds no study."""
        if (stored := _read(folder / STUDY_FILE)) is None:
            return None
        file = checked(StudyFile, stored["file"])
        return cls(folder.absolute(), stored["name"], file, stored["overrides"], stored["samples"])

    def save(self, samples: str) -> None:
        """Refuses whatever would leave the stages that have begun with other settings or data."""
        if earlier := self.open(self.folder):
            for name in filter(lambda name: (self.folder / name).exists(), self.file.stages):
                was = earlier._identity(name) if name in earlier.file.stages else {}
                if changed := dict(was.items() ^ self._identity(name).items()):
                    raise UserError(
                        f"{self.folder / name} was begun with another {min(changed)}. Give the "
                        "same settings, move that folder away, or choose another run_dir."
                    )
                if samples != earlier.samples:
                    raise UserError(
                        f"{self.folder} was begun on other samples. Give its data.root, or choose "
                        "another run_dir."
                    )
        elif self.folder.is_file() or any(self.folder.glob("[!.]*")):
            raise UserError(f"{self.folder} is in use and is not a study. Choose another run_dir.")
        stored = {"name": self.name, "file": self.file.model_dump(mode="json"), "samples": samples}
        _write(self.folder / STUDY_FILE, stored | {"overrides": self.overrides})

    @cached_property
    def settings(self) -> StudyConfig:
        own = [f"{k}={v}" for k, v in self.overrides.items() if k.startswith("study.")]
        settings = checked(_Own, composed(_Own, parse(own, ()))).study
        try:
            return settings.model_copy(update={"card": settings.card and known_card(settings.card)})
        except ValueError as error:
            raise UserError(f"card={settings.card} is not possible: {error}.") from error

    @cached_property
    def config(self) -> Config:
        """Of the first stage, which says where the data is and what the device."""
        return self.configs(self.file.in_order()[0])[0]

    def gpus(self, name: str) -> int:
        """Of one job, whose nodes all need the same number."""
        own, a_node = self.file.stages[name].gpus, self.settings.gpus_per_node
        own = min(own, self.settings.gpus or own)
        return own - own % a_node if own > a_node else own

    def configs(self, name: str) -> list[Config]:
        """A stage's runs: for a pilot its trials, and for a score stage those that it scores."""
        stage, folder = self.file.stages[name], self.folder / name
        if stage.kind == "score":
            return [config for each in stage.models for config in self.configs(each)]
        if stage.kind == "tune":
            return [each.config for grid in self.sweep(name).grids.values() for each in grid]
        with of_stage(name):
            arguments = self._arguments(name)
            # For its head and its seed, in a folder where no run can lend it settings.
            plain = self._once(run_config, *arguments, f"run_dir={folder / '.none'}")
            if stage.tuned_by and (pilot := self.pilot(stage.tuned_by)):
                arguments += pilot["winners"].get(plain.head, [])
            seeds = [plain.seed + each for each in stage.seeds]
            own = [[f"seed={n}", f"run_dir={folder}/{n}"] for n in seeds] or [[f"run_dir={folder}"]]
            return [self._once(run_config, *arguments, *each) for each in own]

    def sweep(self, name: str, part: slice = WHOLE) -> FairSweep:
        with of_stage(name):
            own = ["sweep=fair", *self._arguments(name), f"run_dir={self.folder / name}"]
            return replace(self._once(FairSweep.of, *own), part=part)

    def scoring(self, name: str) -> EvalConfig:
        """On the validation samples, where they are now."""
        stage, configs = self.file.stages[name], self.configs(name)
        with of_stage(name):
            own = shlex.split(stage.settings) if stage.kind == "score" else []
            settings = self._once(eval_config, "split=val", *own)
        here = {key: getattr(configs[0].data, key) for key in settings.data} | {
            key: value for key, value in settings.data.items() if value is not None
        }
        runs = tuple(config.run_dir for config in configs)
        return settings.model_copy(update={"run": runs, "data": here})

    def check(self) -> None:
        """Compose every stage, so that no mistake waits for its turn."""
        for name in self.file.in_order():
            stage, config = self.file.stages[name], self.configs(name)[0]
            if stage.kind == "score":
                self.scoring(name)
            if stage.tuned_by and config.head not in self.sweep(stage.tuned_by).grids:
                raise UserError(
                    f"The stage {name} has head={config.head}, which {stage.tuned_by} does not "
                    f"tune. Add it there, as in head=forest,softmax,{config.head}."
                )
            packed = self.configs(stage.reads)[0].data if stage.reads else config.data
            for key in ("image_size", "train_crop", "eval_crop"):
                if getattr(config.data, key) != getattr(packed, key):
                    raise UserError(
                        f"The stage {name} reads {stage.reads}, which has another data.{key}. "
                        "Make them agree, or leave reads out."
                    )

    def pack(self, name: str) -> Path:
        return self.folder / name / "pack"

    def mark(self, name: str, job: int) -> Path:
        """It exists once that job of the stage has done its part."""
        return self.folder / name / f"job-{job}.done"

    def note(self, name: str) -> Path:
        """It says why the stage last failed, or was not started."""
        return self.folder / "logs" / f"{name}.txt"

    def jobs_left(self, name: str) -> list[int]:
        stage = self.file.stages[name]
        left = [job for job in range(stage.jobs) if not self.mark(name, job).exists()]
        if stage.kind == "tune":  # any of its jobs may be the one that names the winners
            return [] if self.pilot(name) else left or [*range(stage.jobs)]
        return left

    def state(self, name: str) -> str:
        """waiting, running, stopped, finished, or halted for the reason in its note."""
        if not self.jobs_left(name):
            return "finished"
        states = {*map(state_in, self._journals(name))}
        if "running" in states:
            return "running"
        return "halted" if self.note(name).exists() else "stopped" if states else "waiting"

    def spent(self, *names: str) -> float:
        """GPU-hours, of these stages or of all that the folder has."""
        return sum(each["gpu_hours"] for name in names or ["*"] for each in self._journals(name))

    def changes(self) -> str:
        """The command's overrides that shape the result."""
        return " ".join(f"{k}={v}" for k, v in _shaping(self.overrides).items() if k != "data.root")

    def pilot(self, name: str) -> dict[str, Any] | None:
        """Once it is over: each head's `winners`, their `errors`, an `objection` and `warnings`."""
        return _read(self.folder / name / PILOT_FILE)

    def record_pilot(self, name: str, outcome: dict[str, Any]) -> None:
        _write(self.folder / name / PILOT_FILE, outcome)

    def closed_gate(self, name: str) -> str | None:
        """Why nothing may follow this stage."""
        if (pilot := self.pilot(name)) and pilot["objection"] and not self.settings.ignore_gate:
            return (
                f"The study stops after its stage {name}: {pilot['objection']} "
                "docs/reproducing.md says what to try; study.ignore_gate=true goes on regardless."
            )
        return None

    def _once(self, compose: Callable[[Sequence[str]], T], *arguments: str) -> T:
        if arguments not in self._composed:
            self._composed[arguments] = compose(arguments)
        return self._composed[arguments]

    def _journals(self, name: str) -> list[dict[str, Any]]:
        files = (file for at in (name, f"{name}/*") for file in self.folder.glob(f"{at}/{JOURNAL}"))
        return [*filter(None, (read_journal(file.parent) for file in files))]

    def _given(self, stage: Stage) -> dict[str, str]:
        """The file's overrides, then the stage's, and then the command's."""
        if stage.kind == "score":
            return _by_key(shlex.split(stage.settings))
        given = _by_key(shlex.split(f"{self.file.settings} {stage.settings}"))
        if "data.classes" in self.overrides:  # the two cannot be combined
            given.pop("data.first_classes", None)
        for key, value in self.overrides.items():
            if key not in stage.keeps and not key.startswith("study."):
                given[key] = value
        if (folder := given.get("config_dir")) and {*Path(folder).glob("*/*.yaml")} == {
            *Path(folder).glob("study/*.yaml")
        }:
            del given["config_dir"]  # it has nothing for a run
        return {k: v for k, v in given.items() if stage.kind == "tune" or not is_fair([k])}

    def _arguments(self, name: str) -> list[str]:
        stage = self.file.stages[name]
        given = self._given(stage)
        root = Path(given.get("data.root", ""))
        has_a_pack = any(each.kind == "pack" for each in self.file.stages.values())
        if stage.reads and not self.jobs_left(stage.reads) and is_pack(self.pack(stage.reads)):
            given |= {"data.root": str(self.pack(stage.reads)), "data.val_root": "null"}
        elif has_a_pack and not (stage.reads or stage.kind == "pack") and is_pack(root):
            # The user's own pack stands for the study's, and this stage wants the original files.
            origins = {part: each.origin for part, each in Pack.read(root).manifest.parts.items()}
            given["data.root"] = origins.get("train") or str(root)
            if (val := origins.get("val")) and val != given["data.root"]:
                given.setdefault("data.val_root", val)
        return [f"{key}={value}" for key, value in given.items()]

    def _identity(self, name: str) -> dict[str, Any]:
        """What a stage's result follows from. The presets are left to each run to keep."""
        stage = self.file.stages[name]
        found: dict[str, Any] = stage.model_dump(include={"kind", "reads", "tuned_by", "models"})
        free = {"data.root", *ADJUSTABLE} - {"train.epochs"}
        found |= {k: v for k, v in _shaping(self._given(stage)).items() if k not in free}
        if stage.kind == "pack":  # which another forest can use as it is
            found = {k: v for k, v in found.items() if k.startswith(("kind", "experiment", "data"))}
        for each in filter(None, [stage.tuned_by, *stage.models]):
            found |= {f"{key} in {each}": value for key, value in self._identity(each).items()}
        return found | {"list of seeds": stage.seeds}


def _by_key(arguments: Sequence[str]) -> dict[str, str]:
    """Each value as it was typed, but a path in full, since jobs may start elsewhere."""
    given, paths = {}, {*PATH_KEYS, "study"}
    for override in parse(arguments, paths):
        key, typed = override.key_or_group, str(override.input_line).partition("=")[2]
        if (key in paths or key == "data.classes") and isinstance(override.value(), str):
            typed = str(override.value())
            typed = typed if key == "study" else str(Path(typed).expanduser().absolute())
        given["study.card" if key == "card" else key] = typed
    return given


def _shaping(given: dict[str, str]) -> dict[str, str]:
    return {
        key: value
        for key, value in given.items()
        if key == "data.root" or not (is_operational(key) or key.startswith("study."))
    }


@contextmanager
def of_stage(name: str) -> Iterator[None]:
    try:
        yield
    except Outage:
        raise
    except UserError as error:
        raise UserError(f"In the stage {name}: {error}") from error


def _write(path: Path, content: dict[str, Any]) -> None:
    write_json(path, {"format_version": FORMAT_VERSION} | content)


def _read(path: Path) -> dict[str, Any] | None:
    if not path.is_file():
        return None
    try:
        stored = json.loads(path.read_bytes())
        is_newer = stored["format_version"] > FORMAT_VERSION
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is damaged. Restore it, or choose another run_dir.") from error
    if is_newer:
        raise UserError(f"{path} was written by a newer dndfnet. Upgrade dndfnet.")
    return stored
