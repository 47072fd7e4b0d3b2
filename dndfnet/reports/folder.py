"""A report's folder: the newest report is at its top, and those of other things are in earlier/.

A report is replaced only by one that knows all that it did.
"""

import base64
import hashlib
import json
import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dndfnet.errors import UserError
from dndfnet.outputs import Output
from dndfnet.reports.summary import Report

log = logging.getLogger(__name__)

_PAGES = ("tables.json", "report.md", "report.html", "report.json")  # the last marks it as whole


class ReportFolder:
    def __init__(self, path: Path, overwrite: bool = False) -> None:
        self.path = path
        self._output = Output(path / "report.json", overwrite)

    def require_free(self) -> None:
        """Refuses if a file that every report has is the user's. It needs no scoring."""
        if not self._output.receipt.exists():
            self._adopt()
        self._output.require_free(*(self.path / name for name in _PAGES))

    def write(self, files: Mapping[str, bytes], missing: Sequence[str] = ()) -> None:
        """`missing` has the faults, if any, for which the new report lacks some figures."""
        self.require_free()
        new = {self.path / name: content for name, content in files.items()}
        self._output.require_free(*new)
        present = [*self.path.glob("tables/*"), *self.path.glob("figures/*")]
        present += [self.path / name for name in _PAGES]
        ours = [path for path in present if self._output.owns(path)]
        if self._output.path in ours:
            old, report = map(json.loads, (self._output.path.read_bytes(), files["report.json"]))
            if name := self._name_to_keep(old, report, missing):
                kept = ReportFolder(self.path / "earlier" / name, self._output.overwrite)
                kept.write({str(path.relative_to(self.path)): path.read_bytes() for path in ours})
                log.info(f"The report that was there is now in {kept.path}")
        self._output.write(new)
        for path in set(ours) - set(new):
            path.unlink(missing_ok=True)

    def _name_to_keep(self, old: Report, new: Report, missing: Sequence[str]) -> str | None:
        """The old report's folder in earlier/, or None if the new one has all that it knew."""
        subject, then, now = _subject(old), _scored(old), _scored(new)
        is_of_the_same = subject == _subject(new)
        if is_of_the_same and missing and then.keys() - now.keys() and not self._output.overwrite:
            raise UserError(
                f"The report in {self.path} stays, as a new one would know less. Give out=DIR to "
                "write that elsewhere, or overwrite=true to move this one to earlier/.\n"
                + "\n".join(missing)
            )
        if not is_of_the_same:
            return subject
        if all(run in now and now[run].supersedes(scored) for run, scored in then.items()):
            return None
        return f"{subject}_{hashlib.sha256(repr(then).encode()).hexdigest()[:6]}"

    def _adopt(self) -> None:
        """Takes over a report without a receipt: the tables it lists and the images it embeds."""
        with suppress(OSError, KeyError, TypeError, ValueError):  # it is not one of ours
            if not {"format_version", "verdict"} <= set(json.loads(self._output.path.read_bytes())):
                return
            tables = json.loads((self.path / "tables.json").read_bytes())["tables"]
            names = list(_PAGES)
            for name in tables:
                names += [f"tables/{name}.csv", f"tables/{name}.tex"]
            page = self.path / "report.html"
            html = page.read_bytes() if page.exists() else b""
            for png in self.path.glob("figures/*.png"):
                if b'base64,%s"' % base64.b64encode(png.read_bytes()) in html:
                    names += [f"figures/{png.name}", f"figures/{png.stem}.pdf"]
            self._output.adopt(self.path / name for name in names)


class _Scored(NamedTuple):
    step: int
    samples: tuple[int, str | None]  # how many, and from where

    def supersedes(self, other: "_Scored") -> bool:
        return self.step >= other.step and self.samples == other.samples


def _scored(report: Report) -> dict[str, _Scored]:
    """Each run that has figures. A study's or a search's go by their place, as winners change."""
    found = {}
    for row in report.get("rows", ()):
        side = row.get("stage") or row.get("variant")
        for number, run in enumerate(row.get("runs", ())):
            step = (run.get("training") or {}).get("step", 0)
            # Other kinds of report have their samples in their subject.
            place = run.get("scored", {}).get("data") if "study" in report else None
            name = f"{side} {number}" if side else run["name"]
            found[name] = _Scored(step, (run.get("images", 0), place))
    return found


def _subject(report: Report) -> str:
    """A name for what was scored, against what and how. A later step has the same."""
    if "study" in report:  # whose rows are scored as its file says
        return "study"
    sides = [_runs_of(side) for side in (report, report.get("baseline")) if side]
    how = [report.get(key) for key in ("split", "fingerprint", "crops", "paths", "among")]
    if temperature := report.get("temperature"):
        how.append(temperature)
    first_names = "_against_".join(runs[0][0] for runs in sides)
    name = re.sub(r"[^\w.+-]+", "-", first_names, flags=re.ASCII)
    digest = hashlib.sha256(repr([sides, how]).encode()).hexdigest()
    return f"{name[:120]}_{digest[:6]}"


def _runs_of(side: Report) -> list[tuple[str, ...]]:
    """Each run's name and folder. A grid's baseline has only names, and a sweep has no runs."""
    return [
        (run["name"], run["config"]["run_dir"]) if isinstance(run, dict) else (run,)
        for run in side.get("runs", ["sweep"])
    ]
