"""`sweep=fair`: equally many trials of each variant on a hold-out, and then the winners' seeds."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dndfnet.config.data import DataConfig
from dndfnet.config.evaluation import EvalConfig
from dndfnet.config.run import Config, as_typed
from dndfnet.errors import UserError, counted
from dndfnet.evaluation.published import benchmark_of
from dndfnet.files import locked
from dndfnet.launch.settings import scoring_of
from dndfnet.runtime.run_dir import RunDir, runs_in
from dndfnet.studies.grid import require_as_wanted
from dndfnet.studies.presets import KeptPresets
from dndfnet.studies.search import Plan, Search, Trial, stem_of
from dndfnet.studies.study import WHOLE, Planned, Work
from dndfnet.studies.trials import Trials, ended_runs, one_more_each, trials_of
from dndfnet.studies.variants import Variants

if TYPE_CHECKING:
    from dndfnet.data.dataset import Dataset

log = logging.getLogger(__name__)


@dataclass
class FairSweep(Work):
    folder: Path
    command: Variants | None  # None if only the folder is known, which is enough to read it
    _trials: Trials = field(default_factory=dict)
    _announced: bool = False

    @classmethod
    def of(cls, arguments: Sequence[str], presets: Mapping[str, Any] | None = None) -> "FairSweep":
        """A study gives the `presets` that it began with, where those have changed since."""
        variants = Variants.of(arguments, KeptPresets(presets))
        return cls(Path(variants.config.run_dir), variants)

    @property
    def variants(self) -> Variants:
        assert self.command
        return self.command

    def search(self) -> Search | None:
        return Search.open(self.folder)

    def planned(self) -> list[Planned]:
        """Until a winner is known, its variant's first trial stands for its further seeds."""
        search = self.search()
        if self.command and not (search and search.plan.variants == self.command.values):
            return self._planned_by_the_command()
        if search is None:
            return []
        has_winners, found = search.has_winners(), []
        room_to_grow = 0 if has_winners else search.plan.growth - search.grown
        for name, trials in search.plan.trials.items():
            folders: list[Path | None] = [self.folder / trial.name for trial in trials]
            if has_winners:
                folders += [run.path for run, _ in search.seeds(name).values()][1:]
            else:
                folders += [None] * (len(search.plan.seeds) - 1)
            if like := self._like(name, trials):
                found += [Planned(like[n % len(like)], path) for n, path in enumerate(folders)]
                found += [Planned(like[0], is_certain=False)] * room_to_grow
        return found

    def _planned_by_the_command(self) -> list[Planned]:
        variants, sure, growth = self.variants, [], []
        for grid in variants.grids.values():
            sure += [Planned(trial.config) for trial in grid]
            sure += [Planned(grid[0].config)] * (len(variants.seeds) - 1)
            growth.append(Planned(grid[0].config, is_certain=False))
        return sure + growth * variants.settings.growth

    def _like(self, variant: str, trials: Sequence[Trial]) -> list[Config]:
        """Settings that cost what its runs do."""
        if self.command:
            return [trial.config for trial in self.command.grids[variant]]
        runs = [RunDir(self.folder / trial.name) for trial in trials]
        begun = [run for run in runs if run.config_file.exists()]
        # Until one of its own has begun, another variant's is the best guess.
        return [run.read_config() for run in begun or map(RunDir, runs_in(self.folder)[:1])]

    def progress(self) -> str:
        search = self.search()
        if search is None:
            return ""
        done = sum(map(bool, search.outcomes.values()))
        words = f"{done} of {counted(len(search.outcomes), 'trial')}"
        seeds_done = 0
        if search.has_winners():
            for name in search.plan.trials:
                seeds_done += sum(bool(outcome) for _, outcome in search.seeds(name).values()) - 1
        if seeds := len(search.plan.trials) * (len(search.plan.seeds) - 1):
            words += f", {seeds_done} of {counted(seeds, 'further seed')}"
        return words

    def has_ended(self) -> bool:
        search = self.search()
        return bool(search and search.has_ended())

    def failures(self) -> list[str]:
        if not (search := self.search()):
            return []
        return [
            f"No trial of {search.subject(dead)} learnt; trial.json in each one's folder says why. "
            "Check the data, and try a lower train.lr or lr_multiplier."
            for dead in search.dead_variants()
        ]

    def has_failed(self) -> bool:
        return bool(self.failures())

    def listed(self) -> list[Config]:
        """The trials that are known, for --cfg. The data may be out of this node's reach."""
        holdout = {}
        with suppress(UserError):
            holdout = self._holdout()
        return _configs_in(trials_of(self.variants, holdout))

    def report_settings(self) -> EvalConfig | None:
        config = self.variants.config
        is_owed = config.evaluate and self.has_ended() and not self.has_failed()
        return scoring_of(config) if is_owed else None

    def check(self) -> None:
        self._plan()

    def check_before(self, config: Config) -> None:
        """A trial's identity does not cover the hold-out that scores it."""
        if search := self.search():
            self._require_same_samples(search.plan, config.data)

    def reopens(self) -> bool:
        """Whether the command adds trials to a search that has ended."""
        earlier = self.search()
        if not (earlier and self.has_ended()):
            return False
        search = self._plan()
        grows = search.needs_to_grow() and one_more_each(self._trials, search)
        return bool(grows or search.outcomes.keys() - earlier.outcomes.keys())

    def begin(self) -> None:
        search = self._plan()
        self.folder.mkdir(parents=True, exist_ok=True)
        with locked(self.folder / ".lock"):
            if (now := self.search()) and now.grown > search.grown:  # by another job, meanwhile
                search = self._plan()
            search.save()
        data = _configs_in(self._trials)[0].data
        for name in ended_runs(self.folder):
            RunDir(self.folder / name).record_places(data)
        if not (self._announced or search.is_finished()):
            self._announced = True
            plan = search.plan
            trials = counted(len(next(iter(plan.trials.values()))), "trial")
            log.info(
                f"A fair sweep in {self.folder}: {trials} of each side on a hold-out of up to "
                f"{plan.holdout_per_class} a class, then {len(plan.seeds)} seeds of each winner."
            )

    def wanted(self, part: slice = WHOLE) -> list[Config]:
        """A first trial belongs to one job. Whatever follows from those is for any job."""
        search = self.search()
        assert search, "it has begun"
        if search.needs_to_grow():
            with locked(self.folder / ".lock"):
                search = self._grown()
        configs = self._configs(search)
        first = [trial for trial in search.plan.all_trials if not trial.is_grown]
        grown = [trial for trial in search.plan.all_trials if trial.is_grown]
        found = [
            configs[trial.name] for trial in first[part] + grown if not search.outcomes[trial.name]
        ]
        if search.has_winners():
            seeds = [config for config, has_ended in self._seeds_of(search) if not has_ended]
            found += sorted(seeds, key=lambda config: search.plan.seeds.index(config.seed))
        return found

    def winners(self) -> dict[str, list[str]]:
        """Once it has ended, the overrides that were chosen for each variant that learnt."""
        search = self.search()
        if not (search and search.has_ended()):
            return {}
        winners = {}
        for name in filter(search.scored, search.plan.trials):
            settings = search.winner(name).settings
            winners[name] = [f"{key}={as_typed(value)}" for key, value in settings.items()]
        return winners

    def errors_of_winners(self) -> dict[str, dict[int, float]]:
        search = self.search()
        return {name: search.mean_errors(name) for name in self.winners()} if search else {}

    def _configs(self, search: Search) -> dict[str, Config]:
        """By their folders' names, with any that another job has added."""
        for _ in range(2):
            found = {Path(config.run_dir).name: config for config in _configs_in(self._trials)}
            if found.keys() >= search.outcomes.keys():
                return found
            self._plan()
        raise UserError(f"Another command has changed the sweep in {self.folder}. Try again.")

    def _grown(self) -> Search:
        search = self.search()
        assert search
        if search.needs_to_grow():
            self._configs(search)
            if trials := one_more_each(self._trials, search):
                log.info("A winner lies at the edge of its grid, so each side gets one more trial.")
                added = {stem_of(of_a_side.folders[-1]) for of_a_side in trials.values()}
                search.plan.trials = _as_planned(trials, _grown_in(search.plan) | added)
                self._trials = trials
            else:
                search.plan.growth = search.grown
            search.save()
        return Search(self.folder, search.plan)

    def _holdout(self) -> dict[str, Any]:
        """The settings of its hold-out, unless one was given. Reads the data's index."""
        from dndfnet.data.splits import open_dataset

        data, settings = self.variants.config.data, self.variants.settings
        if data.holdout_per_class:
            return {}
        sizes = np.bincount(open_dataset(data, "train").labels)
        sizes = sizes[sizes > 0]
        share = data.holdout_share or settings.holdout_share
        count = max(1, int(min(sizes.max() * share, settings.holdout_most / len(sizes))))
        if np.median(sizes) * share < 1:  # most classes would give nothing
            share = 0.5
        return {"data.holdout_per_class": count, "data.holdout_share": share}

    def _plan(self) -> Search:
        """Works out the trials, and checks what would otherwise fail after hours of them."""
        from dndfnet.data.splits import open_dataset

        variants, earlier = self.variants, self.search()
        trials = trials_of(variants, self._holdout())
        data = _configs_in(trials)[0].data
        samples, holdout, digests = _open_samples(data)
        open_dataset(data, "val", samples.classes)
        for name, of_a_side in trials.items():
            configs = [config.for_vectors(samples.width) for config in of_a_side.configs]
            trials[name] = replace(of_a_side, configs=configs)

        growth, grown = variants.settings.growth, set()
        if earlier and earlier.plan.variants == variants.values:
            grown = _grown_in(earlier.plan)
        else:  # the grids may grow anew, so that a new side's edges are searched too
            variants.require_different(samples.width)
        if earlier:
            self._require_same_samples(earlier.plan, data)
            if not variants.sets_growth:
                growth = earlier.plan.growth
        require_as_wanted(_configs_in(trials), as_recorded=True)
        plan = Plan(
            k=benchmark_of(variants.config).deciding_k(len(samples.classes)),
            seeds=variants.seeds,
            growth=growth,
            max_steps=variants.config.train.max_steps,
            variants=variants.values,
            are_named=variants.are_named,
            trials=_as_planned(trials, grown),
            fingerprint=samples.fingerprint,
            holdout_per_class=data.holdout_per_class,
            holdout_sizes=np.bincount(holdout.labels).tolist(),
            holdout_fingerprint=holdout.fingerprint,
            holdout_contents=digests.tobytes().hex(),
        )
        self._trials = trials
        search = Search(self.folder, plan)
        if search.has_winners():
            require_as_wanted([config for config, _ in self._seeds_of(search)], as_recorded=True)
        return search

    def _require_same_samples(self, plan: Plan, data: DataConfig) -> None:
        from dndfnet.data.contents import differ

        samples, holdout, digests = _open_samples(data)
        known = np.frombuffer(bytes.fromhex(plan.holdout_contents or ""), np.uint64)
        if (
            plan.fingerprint != samples.fingerprint
            or plan.holdout_fingerprint not in (None, holdout.fingerprint)
            or (len(known) and differ(known, digests))
        ):
            raise UserError(
                f"The trials in {self.folder} were trained on other samples than these, or had "
                "another hold-out. Give their data, or choose another run_dir."
            )

    def _seeds_of(self, search: Search) -> Iterator[tuple[Config, bool]]:
        """The winners' runs, and whether each has ended."""
        configs = self._configs(search)
        for name in search.plan.trials:
            winner = configs[search.winner(name).name]
            for seed, (run, outcome) in search.seeds(name).items():
                config = winner.model_copy(update={"seed": seed, "run_dir": str(run.path)})
                yield config, bool(outcome)


def _open_samples(data: DataConfig) -> tuple["Dataset", "Dataset", np.ndarray]:
    """The training samples, the hold-out, and a digest of each sample of the hold-out."""
    from dndfnet.data.contents import contents
    from dndfnet.data.splits import open_dataset

    samples = open_dataset(data, "train")
    holdout = open_dataset(data, "holdout", samples.classes)
    return samples, holdout, contents(holdout, data.cache_dir)


def _configs_in(trials: Trials) -> list[Config]:
    return [config for of_a_side in trials.values() for config in of_a_side.configs]


def _as_planned(trials: Trials, grown: set[str]) -> dict[str, list[Trial]]:
    return {name: of_a_side.as_planned(grown) for name, of_a_side in trials.items()}


def _grown_in(plan: Plan) -> set[str]:
    return {stem_of(trial.name) for trial in plan.all_trials if trial.is_grown}
