"""`sweep=fair`: equally many trials of each variant on a hold-out, and then the winners' seeds."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from dndfnet.config.run import Config, as_typed
from dndfnet.errors import UserError, counted
from dndfnet.evaluation.published import benchmark_of
from dndfnet.files import locked
from dndfnet.runtime.run_dir import RunDir
from dndfnet.studies.grid import require_as_wanted
from dndfnet.studies.search import Plan, Search, Trial
from dndfnet.studies.study import WHOLE, Planned, Work
from dndfnet.studies.trials import Trials, as_planned, ended_runs, one_more_each, trials_of
from dndfnet.studies.variants import Variants

log = logging.getLogger(__name__)


@dataclass
class FairSweep(Work):
    folder: Path
    command: Variants | None  # None if only the folder is known, which is enough to read it
    _trials: Trials = field(default_factory=dict)
    _announced: bool = False

    @classmethod
    def of(cls, arguments: Sequence[str]) -> "FairSweep":
        variants = Variants.of(arguments)
        return cls(Path(variants.config.run_dir), variants)

    @property
    def variants(self) -> Variants:
        assert self.command
        return self.command

    def search(self) -> Search | None:
        return Search.open(self.folder)

    def planned(self) -> list[Planned]:
        """Until a winner is known, its variant's first trial stands for its further seeds."""
        search, command = self.search(), self.command
        if command and not (search and search.plan.variants == command.values):
            grids = [[each.config for each in grid] for grid in command.grids.values()]
            sure = [each for grid in grids for each in grid + grid[:1] * (len(command.seeds) - 1)]
            growth = [
                Planned(grid[0], is_certain=False) for grid in grids
            ] * command.settings.growth
            return [*map(Planned, sure), *growth]
        assert search
        found = []
        for name, trials in search.plan.trials.items():
            folders: list[Path | None] = [self.folder / each.name for each in trials]
            if search.has_winners():
                folders += [run.path for run, _ in search.seeds(name).values()][1:]
            else:
                folders += [None] * (len(search.plan.seeds) - 1)
            if like := self._like(name, trials):
                found += [Planned(like[n % len(like)], each) for n, each in enumerate(folders)]
                room = 0 if search.has_winners() else search.plan.growth - search.grown
                found += [Planned(like[0], is_certain=False)] * room
        return found

    def _like(self, variant: str, trials: Sequence[Trial]) -> list[Config]:
        """Settings that cost what its runs do."""
        if self.command:
            return [each.config for each in self.command.grids[variant]]
        runs = (RunDir(self.folder / each.name) for each in trials)
        return [run.read_config() for run in runs if run.config_file.exists()]

    def has_ended(self) -> bool:
        search = self.search()
        return bool(search and (search.dead_variants() or search.is_finished()))

    def failures(self) -> list[str]:
        search = self.search()
        return [
            f"No trial of {search.subject(each)} learnt; trial.json in each one's folder says why. "
            "Check the data, and try a lower train.lr or lr_multiplier."
            for each in (search.dead_variants() if search else ())
            if search
        ]

    def has_failed(self) -> bool:
        return bool(self.failures())

    def listed(self) -> list[Config]:
        """The trials that are known, for --cfg. The data may be out of this node's reach."""
        holdout = {}
        with suppress(UserError):
            holdout = self._holdout()
        return [config for own in trials_of(self.variants, holdout).values() for config in own]

    def check(self) -> None:
        self._plan()

    def reopens(self) -> bool:
        """Whether the command adds trials to a search that has ended."""
        earlier = self.search()
        if not (earlier and self.has_ended()):
            return False
        search = self._plan()
        grows = search.needs_to_grow() and one_more_each(self.variants, self._trials, search)
        return bool(grows or search.outcomes.keys() - earlier.outcomes.keys())

    def begin(self) -> None:
        search = self._plan()
        self.folder.mkdir(parents=True, exist_ok=True)
        with locked(self.folder / ".lock"):
            if (now := self.search()) and now.grown > search.grown:  # by another job, meanwhile
                search = self._plan()
            search.save()
        data = next(iter(self._trials.values()))[0].data
        for name in ended_runs(self.folder):
            RunDir(self.folder / name).record_places(data)
        if not (self._announced or search.is_finished()):
            plan, self._announced = search.plan, True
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
        trials = [trial for own in search.plan.trials.values() for trial in own]
        own = [each for each in trials if not each.is_grown][part] + [
            t for t in trials if t.is_grown
        ]
        found = [configs[each.name] for each in own if not search.outcomes[each.name]]
        if search.has_winners():
            found += [config for config, has_ended in self._seeds_of(search) if not has_ended]
        return found

    def winners(self) -> dict[str, list[str]]:
        """Once it has ended, the overrides that were chosen for each variant that learnt."""
        search = self.search()
        if not (search and self.has_ended()):
            return {}
        return {
            name: [
                f"{key}={as_typed(value)}" for key, value in search.winner(name).settings.items()
            ]
            for name in search.plan.trials
            if search.scored(name)
        }

    def _configs(self, search: Search) -> dict[str, Config]:
        """By their folders' names, with any that another job has added."""
        for _ in range(2):
            found = {Path(c.run_dir).name: c for own in self._trials.values() for c in own}
            if found.keys() >= search.outcomes.keys():
                return found
            self._plan()
        raise UserError(f"Another command has changed the sweep in {self.folder}. Try again.")

    def _grown(self) -> Search:
        search = self.search()
        assert search
        if search.needs_to_grow():
            self._configs(search)
            if trials := one_more_each(self.variants, self._trials, search):
                log.info("A winner lies at the edge of its grid, so each side gets one more trial.")
                grown = {t.name for own in search.plan.trials.values() for t in own if t.is_grown}
                grown |= {Path(own[-1].run_dir).name for own in trials.values()}
                search.plan.trials = {name: as_planned(own, grown) for name, own in trials.items()}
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
        sizes, share = sizes[sizes > 0], data.holdout_share or settings.holdout_share
        count = max(1, int(min(sizes.max() * share, settings.holdout_most / len(sizes))))
        if np.median(sizes) * share < 1:  # most classes would give nothing
            share = 0.5
        return {"data.holdout_per_class": count, "data.holdout_share": share}

    def _plan(self) -> Search:
        """It checks what would otherwise fail after hours of trials."""
        from dndfnet.data.contents import contents, differ
        from dndfnet.data.splits import open_dataset

        variants, earlier = self.variants, self.search()
        trials = trials_of(variants, self._holdout())
        data = next(iter(trials.values()))[0].data
        samples = open_dataset(data, "train")
        trials = {name: [c.for_vectors(samples.width) for c in own] for name, own in trials.items()}
        open_dataset(data, "val", samples.classes)
        holdout = open_dataset(data, "holdout", samples.classes)
        digests = contents(holdout, data.cache_dir)
        was = earlier.plan if earlier else None
        if was and (
            was.fingerprint != samples.fingerprint
            or was.holdout_fingerprint not in (None, holdout.fingerprint)
            or (
                (known := was.holdout_contents)
                and differ(np.frombuffer(bytes.fromhex(known), np.uint64), digests)
            )
        ):
            raise UserError(
                f"The trials in {self.folder} were trained on other samples than these, or had "
                "another hold-out. Give their data, or choose another run_dir."
            )
        require_as_wanted([config for own in trials.values() for config in own], as_recorded=True)
        # With a new side, the grids may grow anew, so that its edges are searched too.
        kept = was.trials.values() if was and was.variants == variants.values else ()
        grown = {trial.name for own in kept for trial in own if trial.is_grown}
        growth = variants.settings.growth if variants.sets_growth or not was else was.growth
        plan = Plan(
            k=benchmark_of(variants.config).deciding_k(len(samples.classes)),
            seeds=variants.seeds,
            growth=growth,
            is_cut_short=bool(variants.config.train.max_steps),
            variants=variants.values,
            are_named=variants.are_named,
            trials={name: as_planned(own, grown) for name, own in trials.items()},
            fingerprint=samples.fingerprint,
            holdout_per_class=data.holdout_per_class,
            holdout_sizes=np.bincount(holdout.labels).tolist(),
            holdout_fingerprint=holdout.fingerprint,
            holdout_contents=digests.tobytes().hex(),
        )
        self._trials, search = trials, Search(self.folder, plan)
        if search.has_winners():
            require_as_wanted([config for config, _ in self._seeds_of(search)], as_recorded=True)
        return search

    def _seeds_of(self, search: Search) -> Iterator[tuple[Config, bool]]:
        """The winners' runs, and whether each has ended."""
        configs = self._configs(search)
        for name in search.plan.trials:
            winner = configs[search.winner(name).name]
            for seed, (run, outcome) in search.seeds(name).items():
                yield (
                    winner.model_copy(update={"seed": seed, "run_dir": str(run.path)}),
                    bool(outcome),
                )
