"""A study with a file: from that, its command and the stages that have ended, each stage's work."""

import itertools
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from dndfnet.config.cards import CARDS
from dndfnet.config.data import DataConfig
from dndfnet.config.evaluation import EvalConfig
from dndfnet.config.overrides import parse
from dndfnet.config.precedence import Layer, Layers, Source, begun_with
from dndfnet.config.run import PATH_KEYS, Config, flatten, is_operational
from dndfnet.config.study import ONE_VALUE, Stage, StudyConfig, StudyFile
from dndfnet.config.validation import checked
from dndfnet.data.packs.reading import Pack, is_pack
from dndfnet.errors import Outage, UserError
from dndfnet.evaluation.published import leaves_the_paper
from dndfnet.files import locked, write_text
from dndfnet.formats import read_stored, with_former_presets, write_stored
from dndfnet.launch.run_names import folder_name, label
from dndfnet.launch.settings import STUDY_FILE, eval_config, group_settings, run_config, scoring_of
from dndfnet.runtime.identity import Identity
from dndfnet.runtime.run_dir import RunDir
from dndfnet.studies.fair import FairSweep
from dndfnet.studies.grid import Grid
from dndfnet.studies.steps import Packing, Scoring
from dndfnet.studies.study import Study, Work
from dndfnet.studies.study_file import (
    aim_of,
    by_key,
    find_study_file,
    read_study_file,
    with_aimed_fields,
)

T = TypeVar("T")

# They say which samples and which hardware, so they reach even a published recipe.
_FOR_EVERY_STAGE = {*ONE_VALUE, "data.train_per_class", "seed", "cluster", "precision"}
_NOT_BEGUN: dict[str, Any] = {
    "bases": {},  # its copies of our study files
    "presets": {},  # each experiment, as it was
    "former_overrides": {},  # those that an earlier release ranked below a pilot's winners
    "tf32": None,
    "estimates": {},
}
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
        path = find_study_file(name, given.get("config_dir"))
        overrides = parse([f"{key}={value}" for key, value in _shaping(given).items()], PATH_KEYS)
        place = Path(folder or f"runs/{folder_name([path.stem, *sorted(map(label, overrides))])}")
        stored = _read(place) or deepcopy(_NOT_BEGUN)
        bases = stored["bases"] if stored.get("name") == path.stem else {}
        file = read_study_file(path, given.get("config_dir"), bases).model_dump(mode="json")
        stored |= {"name": path.stem, "file": file, "bases": bases, "overrides": given}
        return cls._made(place, stored)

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
            if stage.kind == "pack":
                return Packing(folder, self._plain(name), stage.gpus)
            arguments = "sweep=fair", *self._arguments(name), f"run_dir={folder}"
            return self._once(FairSweep.of, arguments, self._begun_with(name))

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
            winner = {}
            if stage.tuned_by:
                winners = self.pilot(stage.tuned_by).winners()
                winner = by_key(winners.get(self.variant(name), []))
            arguments, presets = self._arguments(name, winner), self._begun_with(name)
            places = [[f"run_dir={folder}"]]
            if stage.seeds:
                places = [[f"seed={n}", f"run_dir={folder}/{n}"] for n in self._seeds_of(name)]
            return [self._once(_run_config, [*arguments, *place], presets) for place in places]

    def _seeds_of(self, name: str) -> list[int]:
        first = self._plain(name).seed
        return [first + offset for offset in self.file.stages[name].seeds or [0]]

    @cached_property
    def _twins(self) -> dict[str, list[str]]:
        """For each stage that trains, the others that may want some of the same runs."""
        stages, plain, seeds = self.file.stages, {}, {}
        for name in (name for name, stage in stages.items() if stage.kind == "train"):
            with of_stage(name):
                plain[name] = Identity(self._plain(name))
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
        pilot, config = str(self.file.stages[name].tuned_by), self._plain(name)
        settings = flatten(config.model_dump(mode="json"))
        suiting = {
            variant: len(values)
            for variant, values in self.pilot(pilot).variants.values.items()
            if all(settings.get(key) == value for key, value in values.items())
        }
        if not suiting:
            raise UserError(
                f"It has head={config.head}, which {pilot} does not tune. Add it there, as in "
                f"head=forest,softmax,{config.head}."
            )
        return max(suiting, key=suiting.__getitem__)

    def scoring(self, name: str) -> Scoring:
        """Of a stage that trains or scores. It is on the validation samples, unless told not."""
        stage = self.file.stages[name]
        models = [self._grid(trained) for trained in stage.models or [name]]
        given = (
            [f"{key}={value}" for key, value in self._given(name).items()] if stage.models else []
        )
        with of_stage(name):
            first = self.configs((stage.models or [name])[0])[0]
            settings = scoring_of(first, "split=val", *shlex.split(self.file.scoring), *given)
        scoring = Scoring(
            self.folder / name, models, settings, bool(stage.models) and stage.ensemble
        )
        if settings.crops > 1 and (moved := self._moved_files((stage.models or [name])[0])):
            return replace(scoring.on({"val_root": moved}), follows_its_data=True)
        return scoring

    def _moved_files(self, name: str) -> str | None:
        """Where the command has the validation images, if its pack no longer leads to them."""
        given, root = self._given(name), Path(self.configs(name)[0].data.root or "")
        part = Pack.read(root).manifest.parts.get("val") if is_pack(root) else None
        if part is None or not part.origin or Path(part.origin).exists():
            return None
        places = (given.get(key) for key in ("data.val_root", "data.root"))
        found = (Path(place) for place in places if place and Path(place).exists())
        return next((str(place) for place in found if not is_pack(place)), None)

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
        if all(map(self.has_ended, sources)) and super().has_ended(name):
            return True
        # A pack may be deleted once nothing is left to read it.
        readers = self._readers_of(name)
        return bool(readers) and all(map(self.has_ended, readers))

    def _readers_of(self, pack: str) -> list[str]:
        stages = self.file.stages
        return [
            name
            for name, stage in stages.items()
            if any(stages[reader].reads == pack for reader in (name, *stage.models))
        ]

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
        for name, stage in self.file.stages.items():
            if stage.kind != "score":
                presets = self._presets_today(name) | self._begun_with(name)
                self.stored["presets"][self._given(name)["experiment"]] = presets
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

    def require_begun(self) -> None:
        if not (self.folder / STUDY_FILE).exists():
            raise UserError(
                f"No study has begun in {self.folder}. Give the command without --stage first. "
                "You can stop it once it trains."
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
        for typed in self.overrides:
            target, key = aim_of(typed)
            if target:
                stages = self.file.stages if self._is_former(typed) else self._declared_stages
                is_for_it = target == name or stages[name].is_more_seeds_of(stages[target])
                if is_for_it and key not in Stage.model_fields:
                    aimed.append(typed)
            elif not (key.startswith("study.") or stage.models or self._keeps(stage, key)):
                is_for_every_stage = key in _FOR_EVERY_STAGE or is_operational(key)
                if is_for_every_stage or not stage.published:
                    plain.append(typed)
        return plain + sorted(aimed, key=lambda typed: aim_of(typed)[0] == name)

    def _is_former(self, typed: str) -> bool:
        """Whether the study began with this override under an earlier release's rules."""
        return self.stored["former_overrides"].get(typed) == self.overrides[typed]

    @cached_property
    def _declared_stages(self) -> dict[str, Stage]:
        """As the file has them, before the command changes their seeds or their jobs."""
        return checked(StudyFile, self.stored["file"]).stages

    def _keeps(self, stage: Stage, key: str) -> bool:
        """A stage cannot keep more classes than the study has."""
        if key == "data.first_classes" and key in stage.keeps:
            kept, given = by_key(shlex.split(stage.settings)).get(key, ""), self.overrides[key]
            return not (kept.isdecimal() and given.isdecimal() and int(given) < int(kept))
        return key in stage.keeps

    def shaping_overrides(self) -> dict[str, str]:
        return {k: v for k, v in _shaping(self.overrides).items() if k != "data.root"}

    def changes(self, name: str) -> list[str]:
        """The command's overrides that make a stage's models other than the paper's."""
        shaping, changes = self.shaping_overrides(), []
        for trained in self.file.stages[name].models or [name]:
            for typed in filter(shaping.__contains__, self.keys_reaching(trained)):
                key = aim_of(typed)[1]
                config = self.configs(trained)[0]
                if leaves_the_paper(config, key) and key not in config.idle_keys():
                    changes.append(f"{typed}={self.overrides[typed]}")
        return changes

    def reads_a_pack(self, name: str) -> bool:
        """A stage that wants other pixels than its pack has reads the original files."""
        if not (pack := self.file.stages[name].reads):
            return False
        wanted, packed = self._data_of(name), self._data_of(pack)
        return all(getattr(wanted, key) == getattr(packed, key) for key in _OF_THE_PIXELS)

    def _data_of(self, name: str) -> DataConfig:
        """Before a pack takes the place of its files."""
        of_the_data = "experiment", "data", "config_dir"
        given = self._given(name).items()
        arguments = [f"{key}={value}" for key, value in given if key.startswith(of_the_data)]
        return self._unplaced(arguments, self._begun_with(name)).data

    def _once(
        self,
        compose: Callable[[Sequence[str], dict[str, Any]], T],
        arguments: Sequence[str],
        presets: dict[str, Any],
    ) -> T:
        key = *arguments, repr(presets)
        if key not in self._composed:
            self._composed[key] = compose(arguments, presets)
        return self._composed[key]

    def _plain(self, name: str) -> Config:
        """The stage's settings, without a winner's or a seed of its list."""
        return self._unplaced(self._arguments(name), self._begun_with(name))

    def _unplaced(self, arguments: Sequence[str], presets: dict[str, Any]) -> Config:
        """In a folder where no run can lend it settings."""
        return self._once(_run_config, [*arguments, f"run_dir={self.folder / '.none'}"], presets)

    def _presets_today(self, name: str) -> dict[str, Any]:
        """What the stage's experiment is now."""
        given = self._given(name)
        choices = [f"{key}={given[key]}" for key in ("experiment", "config_dir") if key in given]
        return self._once(self._values_of_presets, choices, {})

    def _values_of_presets(self, choices: Sequence[str], presets: dict[str, Any]) -> dict[str, Any]:
        settings = flatten(self._unplaced(choices, presets).model_dump(mode="json"))
        return {key: settings[key] for key in settings if not is_operational(key)}

    def _begun_with(self, name: str) -> dict[str, Any]:
        """The values that the stage's experiment had when the study began, and has no longer."""
        today = self._presets_today(name)
        stored = self.stored["presets"].get(self._given(name)["experiment"], {})
        then = {key: value for key, value in with_former_presets(stored).items() if key in today}
        return begun_with(then, today)

    def _layers(self, name: str, winner: Mapping[str, str]) -> Layers:
        """All that is written for a stage, above its presets."""
        key = Layers, name, *winner.items()
        if key not in self._composed:
            self._composed[key] = self._read_layers(name, winner)
        return self._composed[key]

    def _read_layers(self, name: str, winner: Mapping[str, str]) -> Layers:
        stage, typed_keys = self.file.stages[name], self.keys_reaching(name)
        of_all_stages = "" if stage.kind == "score" else f"experiment=demo {self.file.settings}"
        of_the_file = by_key(shlex.split(f"{of_all_stages} {stage.settings}"))
        if "data.classes" in self.reaching(name):  # the two cannot be combined
            of_the_file.pop("data.first_classes", None)
        layers = [Layer(Source.STUDY_FILE, of_the_file), Layer(Source.WINNER, winner)]
        of_the_pilot = self._layers(stage.tuned_by, {}) if stage.tuned_by and winner else None
        for typed in typed_keys:
            target, key = aim_of(typed)
            source = Source.AIMED if target else Source.COMMAND
            if of_the_pilot and key in winner:
                was_searched_from = not target and of_the_pilot.source_of(key) == Source.COMMAND
                if was_searched_from or self._is_former(typed):
                    source = Source.SEARCHED_FROM
            layers.append(Layer(source, {key: self.overrides[typed]}))
        return Layers(layers)

    def _given(self, name: str, winner: Mapping[str, str] = {}) -> dict[str, str]:
        """The override that wins for each key."""
        given = self._layers(name, winner).values()
        if (folder := given.get("config_dir")) and _has_only_studies(Path(folder)):
            del given["config_dir"]
        if self.file.stages[name].kind == "tune":
            return given
        return {key: value for key, value in given.items() if not key.startswith("sweep.")}

    def _arguments(self, name: str, winner: Mapping[str, str] = {}) -> list[str]:
        """Those overrides, with the study's precision and its pack."""
        stage, given = self.file.stages[name], self._given(name, winner)
        presets = self._presets_today(name) | self._begun_with(name)
        if presets["precision"] == "float32" and "cluster" not in given and self._uses_tf32(given):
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


def _run_config(arguments: Sequence[str], presets: dict[str, Any]) -> Config:
    return run_config(arguments, Layer(Source.BEGUN_WITH, presets))


def _has_only_studies(config_dir: Path) -> bool:
    return {*config_dir.glob("*/*.yaml")} == {*config_dir.glob("study/*.yaml")}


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
        return {key: stored[key] for key in ("name", "file", "overrides", *_NOT_BEGUN)}

    remedy = "Restore it, or choose another run_dir."
    return read_stored("study", folder / STUDY_FILE, parse_stored, remedy)
