"""A study with a file: from that, its command and the stages that have ended, each stage's work."""

import itertools
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from dndfnet.config.cards import CARDS
from dndfnet.config.evaluation import EvalConfig
from dndfnet.config.overrides import CONF, parse
from dndfnet.config.run import ADJUSTABLE, PATH_KEYS, Config, as_typed, flatten, is_operational
from dndfnet.config.study import ONE_VALUE, Stage, StudyConfig, StudyFile
from dndfnet.config.validation import checked
from dndfnet.data.packs.reading import Pack, is_pack
from dndfnet.errors import Outage, UserError
from dndfnet.files import locked, write_text
from dndfnet.formats import read_stored, write_stored
from dndfnet.launch.run_names import folder_name, label
from dndfnet.launch.settings import STUDY_FILE, eval_config, group_settings, run_config, scoring_of
from dndfnet.runtime.identity import Identity
from dndfnet.runtime.run_dir import RunDir
from dndfnet.studies.fair import FairSweep
from dndfnet.studies.grid import Grid
from dndfnet.studies.steps import Packing, Scoring
from dndfnet.studies.study import Study, Work
from dndfnet.studies.study_file import aim_of, by_key, read_study_file, with_aimed_fields

T = TypeVar("T")

# They say which samples and which hardware, so they reach even a published recipe.
_FOR_EVERY_STAGE = {*ONE_VALUE, "data.train_per_class", "seed", "cluster", "precision"}
_OF_THE_PIXELS = "image_size", "train_crop", "eval_crop", "interpolation", "crop_fraction"


@dataclass(frozen=True)
class StagedStudy(Study):
    name: str
    overrides: dict[str, str]  # the command's, by key
    stored: dict[str, Any]  # the rest of study.json
    # By their arguments. Composing is slow, and a plan or a report asks often.
    _composed: dict[tuple[Any, ...], Any] = field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, arguments: Sequence[str]) -> "StagedStudy":
        """A command that names no study goes on with the file and the overrides that it had."""
        given = by_key(arguments)
        name, folder = given.pop("study", None), given.pop("run_dir", None)
        if of_stages := given.keys() & {"experiment", "head", "sweep"}:
            raise UserError(
                f"Each stage of a study has its own {min(of_stages)}. Leave it out, or change the "
                "study's file. Under Slurm, a study is submitted by slurm/reproduce.sh."
            )
        if not name:
            if not (folder and (stored := _read(Path(folder)))):
                raise UserError("Name the study, as in study=table2, or give its run_dir.")
            return cls._made(Path(folder), stored | {"overrides": stored["overrides"] | given})
        path, file = read_study_file(name, given.get("config_dir"))
        overrides = parse([f"{k}={v}" for k, v in _shaping(given).items()], PATH_KEYS)
        place = Path(folder or f"runs/{folder_name([path.stem, *sorted(map(label, overrides))])}")
        stored = _read(place) or {"presets": {}, "tf32": None, "estimates": {}}
        # As a run keeps its settings when a preset changes, a study keeps its copy of our file.
        if not (path.parent == CONF / "study" and stored.get("name") == path.stem):
            stored |= {"file": file.model_dump(mode="json")}
        return cls._made(place, stored | {"name": path.stem, "overrides": given})

    @classmethod
    def open(cls, folder: Path) -> "StagedStudy | None":
        """None if the folder holds no study."""
        return cls._made(folder, stored) if (stored := _read(folder)) else None

    @classmethod
    def _made(cls, folder: Path, stored: dict[str, Any]) -> "StagedStudy":
        overrides = stored["overrides"]
        settings, *_ = group_settings(
            StudyConfig, "study", [f"{k}={v}" for k, v in overrides.items()]
        )
        file = checked(StudyFile, with_aimed_fields(stored["file"], overrides))
        return cls(folder.absolute(), file, settings, stored["name"], overrides, stored)

    def with_overrides(self, arguments: Sequence[str], folder: Path) -> "StagedStudy":
        return self._made(folder, self.stored | {"overrides": self.overrides | by_key(arguments)})

    def work(self, name: str) -> Work:
        stage, folder = self.file.stages[name], self.folder / name
        if stage.kind == "score":
            return self.scoring(name)
        if stage.kind == "train":
            return self._grid(name)
        with of_stage(name):
            arguments = self._arguments(name)
            if stage.kind == "tune":
                return self._once(FairSweep.of, "sweep=fair", *arguments, f"run_dir={folder}")
            return Packing(folder, self._plain(arguments), stage.gpus)

    def _grid(self, name: str) -> Grid:
        """A run that several stages want is trained once, by the first of them."""
        order = self.file.in_order()
        of_twins = {twin: self._runs_of(twin) for twin in self._twins[name]}
        configs, shared = [], []
        for config in self._runs_of(name):
            same = {name: config} | {
                twin: other
                for twin, others in of_twins.items()
                for other in others
                if _is_one_run(config, other)
            }
            first = min(same, key=order.index)
            begun = (run for run in same.values() if of_twins and RunDir(run.run_dir).has_trained())
            configs.append(next(begun, same[first]))
            if first != name:
                shared.append(configs[-1].run_dir)
        return Grid(self.folder / name, configs, is_recorded=True, shared=shared)

    def _runs_of(self, name: str) -> list[Config]:
        """Of a stage that trains, each in the stage's own folder."""
        stage, folder = self.file.stages[name], self.folder / name
        with of_stage(name):
            arguments = self._arguments(name)
            seeds = self._seeds_of(name)
            if stage.tuned_by:
                winners = self.pilot(stage.tuned_by).winners()
                arguments += winners.get(self.variant(name), [])
            if not stage.seeds:
                return [self._once(run_config, *arguments, f"run_dir={folder}")]
            return [
                self._once(run_config, *arguments, f"seed={seed}", f"run_dir={folder}/{seed}")
                for seed in seeds
            ]

    def _seeds_of(self, name: str) -> list[int]:
        first = self._plain(self._arguments(name)).seed
        return [first + offset for offset in self.file.stages[name].seeds or [0]]

    @cached_property
    def _twins(self) -> dict[str, list[str]]:
        """For each stage that trains, the others that may want some of the same runs."""
        stages, plain, seeds = self.file.stages, {}, {}
        for name in (name for name, stage in stages.items() if stage.kind == "train"):
            with of_stage(name):
                plain[name] = Identity(self._plain(self._arguments(name)))
                seeds[name] = {*self._seeds_of(name)}
        twins: dict[str, list[str]] = {name: [] for name in plain}
        for one, other in itertools.combinations(plain, 2):
            sources = {(stages[name].tuned_by, stages[name].reads) for name in (one, other)}
            may_overlap = len(sources) == 1 and seeds[one] & seeds[other]
            if may_overlap and plain[one].is_same_run(plain[other], apart_from={"seed"}):
                twins[one].append(other)
                twins[other].append(one)
        return twins

    def needs(self, name: str) -> list[str]:
        """With the earlier stages that train some of its runs."""
        order = self.file.in_order()
        earlier = [twin for twin in self._twins.get(name, ()) if twin in order[: order.index(name)]]
        return [*dict.fromkeys([*super().needs(name), *earlier])]

    def pilot(self, name: str) -> FairSweep:
        work = self.work(name)
        assert isinstance(work, FairSweep)
        return work

    def variant(self, name: str) -> str:
        """Of the stage's pilot, whose winner it takes: the first whose settings it has."""
        pilot, own = str(self.file.stages[name].tuned_by), self._plain(self._arguments(name))
        settings = flatten(own.model_dump(mode="json"))
        suiting = {
            variant: len(values)
            for variant, values in self.pilot(pilot).variants.values.items()
            if all(settings.get(key) == value for key, value in values.items())
        }
        if not suiting:
            raise UserError(
                f"It has head={own.head}, which {pilot} does not tune. Add it there, as in "
                f"head=forest,softmax,{own.head}."
            )
        return max(suiting, key=suiting.__getitem__)

    def scoring(self, name: str) -> Scoring:
        """Of a stage that trains or scores. It is on the validation samples, unless told not."""
        stage = self.file.stages[name]
        grids = [self.work(each) for each in stage.models or [name]]
        own = [f"{k}={v}" for k, v in self._given(name).items()] if stage.models else []
        with of_stage(name):
            first = self.configs((stage.models or [name])[0])[0]
            settings = scoring_of(first, "split=val", *shlex.split(self.file.scoring), *own)
        models = [each for each in grids if isinstance(each, Grid)]
        return Scoring(self.folder / name, models, settings, bool(stage.models) and stage.ensemble)

    def scoring_of_a_run(self, name: str, config: Config) -> Scoring | None:
        is_a_row = any(row.stage == name for row in self.file.rows.values())
        if not is_a_row or self.file.stages[name].kind != "train":
            return None
        alone = Grid(self.folder / name, [config], is_recorded=True)
        return None if alone.has_failed() else replace(self.scoring(name), models=[alone])

    def report_settings(self, has_failures: bool) -> EvalConfig:
        """It reports as far as its rows are known."""
        return eval_config([])

    @property
    def is_planned(self) -> bool:
        return True

    @property
    def estimates(self) -> dict[str, Any]:
        return self.stored["estimates"]

    def heading(self, name: str) -> str:
        return f"\nStage {name}"

    def leave_note(self, name: str, text: str) -> None:
        write_text(self.note(name), f"{text}\n")

    def is_done_with(self, name: str) -> bool:
        return self.has_ended(name)

    def has_ended(self, name: str) -> bool:
        """Whatever was made from a stage is out of date as long as that stage is."""
        stage = self.file.stages[name]
        sources = filter(None, [stage.tuned_by, *stage.models])
        return all(map(self.has_ended, sources)) and super().has_ended(name)

    def obstacle(self, name: str) -> str | None:
        if self.file.stages[name].kind != "tune" or not self.has_ended(name):
            return None
        if self.is_cut_short(name):
            return (
                f"train.max_steps has cut the stage {name} short, so it names no winners. The "
                "command without it goes on."
            )
        if not self.settings.ignore_gate and (objection := self.objection(name)):
            return (
                f"The study stops after its stage {name}: {objection} docs/reproducing.md says "
                "what to try; study.ignore_gate=true goes on regardless."
            )
        return None

    def is_cut_short(self, name: str) -> bool:
        return self.reaching(name).get("train.max_steps", "null") not in ("null", "None")

    def objection(self, name: str) -> str | None:
        """Of a pilot's gate."""
        gate = self.file.stages[name].gate
        search = self.pilot(name).search() if gate and self.has_ended(name) else None
        return search.objection(gate) if gate and search else None

    def check(self) -> None:
        """Compose every stage, so that no mistake waits for its turn."""
        for name in self.file.in_order():
            self.work(name)
            if self.file.stages[name].tuned_by:
                with of_stage(name):
                    self.variant(name)

    def begin(self, estimates: dict[str, Any]) -> None:
        from dndfnet.planning.preflight import open_samples

        self.check()
        if not (self.folder / STUDY_FILE).exists() and (
            self.folder.is_file() or any(self.folder.glob("[!.]*"))
        ):
            raise UserError(f"{self.folder} is in use and is not a study. Choose another run_dir.")
        open_samples(self.config.data, staged=False)
        for name in self.file.in_order():
            tuned_by, data = self.file.stages[name].tuned_by, self.configs(name)[0].data
            with of_stage(name):
                if data.holdout_per_class:  # which may be too large
                    open_samples(data, staged=False)
                # Without its pilot's winner, it is not known which runs a stage wants.
                if (self.folder / name).exists() and not (
                    tuned_by and not self.has_ended(tuned_by)
                ):
                    self.work(name).check()
        self._keep_the_winners()
        presets = self.stored["presets"]
        for name, stage in self.file.stages.items():
            if stage.kind != "score":
                given = self._given(name)
                presets[given["experiment"]] = self._preset(given) | presets.get(
                    given["experiment"], {}
                )
        write_stored("study", self.folder / STUDY_FILE, self.stored | {"estimates": estimates})
        for name, stage in self.file.stages.items():
            self.note(name).unlink(missing_ok=True)  # each gets another try
            if stage.kind == "tune" and self.pilot(name).search():
                self.work(name).begin()  # its plan is what says whether it has ended
            self.work(name).complete()

    def _keep_the_winners(self) -> None:
        """Another winner would put the costly runs that rest on this one out of date."""
        users = defaultdict(list)
        for name, stage in self.file.stages.items():
            if stage.tuned_by and any(RunDir(c.run_dir).has_trained() for c in self.configs(name)):
                users[stage.tuned_by].append(name)
        for pilot, names in users.items():
            if self.pilot(pilot).reopens():
                raise UserError(
                    f"This command would give the stage {pilot} more trials, but its winners have "
                    f"already been trained in {', '.join(names)}. Nothing was changed. To search "
                    "further, move those stages' folders away, or choose another run_dir."
                )

    def assume_precision(self, has_tf32: bool) -> None:
        if self.stored["tf32"] is None:
            self.stored["tf32"] = has_tf32

    def settle_precision(self, has_tf32: bool) -> None:
        """The first job that trains decides for all, since only it knows the card."""
        with locked(self.folder / ".lock"):
            stored = _read(self.folder)
            assert stored, "it has begun"
            if stored["tf32"] is None:
                stored["tf32"] = has_tf32
                write_stored("study", self.folder / STUDY_FILE, stored)
            self.stored["tf32"] = stored["tf32"]

    def reaching(self, name: str) -> dict[str, str]:
        """The command's overrides that reach a stage, by the key that they set."""
        return {aim_of(key)[1]: self.overrides[key] for key in self.keys_reaching(name)}

    def keys_reaching(self, name: str) -> list[str]:
        """As they were typed. One that is aimed at the stage comes last, and so wins."""
        stage, plain, aimed = self.file.stages[name], [], []
        declared = self._declared_stages
        for typed in self.overrides:
            target, key = aim_of(typed)
            if target:
                is_its = target == name or declared[name].is_more_seeds_of(declared[target])
                aimed += [typed] if is_its and key not in Stage.model_fields else []
            elif not (key.startswith("study.") or stage.models or self._keeps(stage, key)):
                is_for_all = key in _FOR_EVERY_STAGE or is_operational(key)
                plain += [typed] if is_for_all or not stage.published else []
        return plain + sorted(aimed, key=lambda typed: aim_of(typed)[0] == name)

    @cached_property
    def _declared_stages(self) -> dict[str, Stage]:
        """As the file has them, before the command changes their seeds or their jobs."""
        return checked(StudyFile, self.stored["file"]).stages

    def _keeps(self, stage: Stage, key: str) -> bool:
        """A stage cannot keep more classes than the study has."""
        if key == "data.first_classes" and key in stage.keeps:
            own, given = by_key(shlex.split(stage.settings)).get(key, ""), self.overrides[key]
            return not (own.isdecimal() and given.isdecimal() and int(given) < int(own))
        return key in stage.keeps

    def shaping_overrides(self) -> dict[str, str]:
        return {k: v for k, v in _shaping(self.overrides).items() if k != "data.root"}

    def changes(self, name: str) -> list[str]:
        """The command's overrides that make a stage's models other than the file's."""
        return [
            f"{typed}={self.overrides[typed]}"
            for each in self.file.stages[name].models or [name]
            for typed in self.keys_reaching(each)
            if typed in self.shaping_overrides()
            and (key := aim_of(typed)[1]) not in {"seed", "cluster", *ADJUSTABLE} - {"train.epochs"}
            and not key.startswith("sweep.")
            and key not in self.configs(each)[0].idle_keys()
        ]

    def reads_a_pack(self, name: str) -> bool:
        """A stage that wants other pixels than its pack has reads the original files."""
        if not (pack := self.file.stages[name].reads):
            return False
        own, packed = (
            self._plain(
                [
                    f"{k}={v}"
                    for k, v in self._given(each).items()
                    if k.startswith(("experiment", "data", "config_dir"))
                ]
            ).data
            for each in (name, pack)
        )
        return all(getattr(own, key) == getattr(packed, key) for key in _OF_THE_PIXELS)

    def _once(self, compose: Callable[[Sequence[str]], T], *arguments: str) -> T:
        if arguments not in self._composed:
            self._composed[arguments] = compose(arguments)
        return self._composed[arguments]

    def _plain(self, arguments: Sequence[str]) -> Config:
        """In a folder where no run can lend it settings."""
        return self._once(run_config, *arguments, f"run_dir={self.folder / '.none'}")

    def _preset(self, given: dict[str, str]) -> dict[str, Any]:
        """What the stage's experiment is now."""
        own = [f"{key}={given[key]}" for key in ("experiment", "config_dir") if key in given]
        settings = flatten(self._plain(own).model_dump(mode="json"))
        return {key: settings[key] for key in settings if not is_operational(key)}

    def _given(self, name: str) -> dict[str, str]:
        """The file's overrides, then the stage's, and then the command's."""
        stage, command = self.file.stages[name], self.reaching(name)
        if stage.kind == "score":
            return by_key(shlex.split(stage.settings)) | command
        given = by_key(shlex.split(f"experiment=demo {self.file.settings} {stage.settings}"))
        if "data.classes" in command:  # the two cannot be combined
            given.pop("data.first_classes", None)
        given |= command
        if (folder := given.get("config_dir")) and {*Path(folder).glob("*/*.yaml")} == {
            *Path(folder).glob("study/*.yaml")
        }:
            del given["config_dir"]  # it has nothing for a run
        return {
            k: v for k, v in given.items() if stage.kind == "tune" or not k.startswith("sweep.")
        }

    def _arguments(self, name: str) -> list[str]:
        stage, given = self.file.stages[name], self._given(name)
        today, stored = self._preset(given), self.stored["presets"].get(given["experiment"], {})
        given = {k: as_typed(v) for k, v in stored.items() if today.get(k, v) != v} | given
        if today["precision"] == "float32" and "cluster" not in given and self._uses_tf32(given):
            given.setdefault("precision", "tf32")
        root = Path(given.get("data.root", ""))
        has_a_pack = any(each.kind == "pack" for each in self.file.stages.values())
        if stage.reads and self.reads_a_pack(name):
            if isinstance(packing := self.work(stage.reads), Packing) and packing.has_a_pack():
                given |= {"data.root": str(packing.pack), "data.val_root": "null"}
        elif has_a_pack and stage.kind != "pack" and is_pack(root):
            # The user's own pack stands for the study's, and this stage wants the original files.
            origins = {part: each.origin for part, each in Pack.read(root).manifest.parts.items()}
            given["data.root"] = origins.get("train") or str(root)
            if (val := origins.get("val")) and val != given["data.root"]:
                given.setdefault("data.val_root", val)
        return [f"{key}={value}" for key, value in given.items()]

    def _uses_tf32(self, given: dict[str, str]) -> bool:
        if self.stored["tf32"] is not None:
            return self.stored["tf32"]
        return given.get("device") != "cpu" and bool(CARDS[self.settings.card or "a100"].tf32)


def _is_one_run(first: Config, second: Config) -> bool:
    is_scored_alike = first.data.val_root == second.data.val_root
    ends_alike = first.train.max_steps == second.train.max_steps
    if first.seed != second.seed or not (is_scored_alike and ends_alike):
        return False
    return Identity(first).is_same_run(Identity(second))


def _shaping(given: dict[str, str]) -> dict[str, str]:
    def shapes(key: str) -> bool:
        is_of_jobs = key.startswith("study.") or key in ("gpus", "tasks", "sbatch", "seeds")
        return key == "data.root" or not (is_operational(key) or is_of_jobs)

    return {key: value for key, value in given.items() if shapes(aim_of(key)[1])}


@contextmanager
def of_stage(name: str) -> Iterator[None]:
    try:
        yield
    except Outage:
        raise
    except UserError as error:
        if str(error).startswith("In the stage "):
            raise
        raise UserError(f"In the stage {name}: {error}") from error


def _read(folder: Path) -> dict[str, Any] | None:
    def parse_stored(stored: dict[str, Any]) -> dict[str, Any]:
        return {k: stored[k] for k in ("name", "file", "overrides", "presets", "tf32", "estimates")}

    remedy = "Restore it, or choose another run_dir."
    return read_stored("study", folder / STUDY_FILE, parse_stored, remedy)
