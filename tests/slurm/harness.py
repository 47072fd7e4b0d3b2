"""Submitting the job scripts from a fresh clone, and watching what becomes of the jobs."""

import json
import re
import shutil
import subprocess
import time
from dataclasses import dataclass, field
from pathlib import Path

from tests.helpers import REPOSITORY

HERE = Path(__file__).parent
STAND_IN = str(HERE / "stand_in.sh")
PATIENCE_SECONDS = 600
ENDED = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "PREEMPTED"}


def fresh_clone(parent):
    """The files that a job needs, under a name that unquoted shell would trip over."""
    clone = parent / "my clone"
    shutil.copytree(REPOSITORY / "slurm", clone / "slurm", ignore=shutil.ignore_patterns("site.sh"))
    for name in ("train.py", "eval.py"):
        shutil.copy(REPOSITORY / name, clone)
    return clone


@dataclass
class Cluster:
    relay: subprocess.Popen
    submitted: list[str] = field(default_factory=list)

    def run(self, *command, folder="/", **environment):
        request = [list(map(str, command)), str(folder), environment]
        print(json.dumps(request), file=self.relay.stdin, flush=True)
        status, output, errors = json.loads(self.relay.stdout.readline())
        assert status == 0, f"{command}: {errors}"
        return output

    def submit(self, folder, *command, **environment):
        """sbatch, with the stand-in for Python unless DNDFNET_PYTHON says otherwise."""
        if "DNDFNET_PYTHON" in environment:  # the nodes claim more cores than this machine has
            environment.setdefault("OMP_NUM_THREADS", "1")
        environment = {"DNDFNET_PYTHON": STAND_IN, "DNDFNET_DATA": "/imagenet"} | environment
        number = self.run("sbatch", "--parsable", *command, folder=folder, **environment)
        self.submitted.append(number.strip())
        return Job(self, number.strip(), folder)


@dataclass
class Job:
    cluster: Cluster
    number: str
    folder: Path

    def field(self, name):
        """From scontrol: one value, or one for each task of an array."""
        shown = self.cluster.run("scontrol", "show", "job", self.number)
        return re.findall(rf"\s{name}=(\S*)", shown)

    def log(self):
        logs = self.folder.glob(f"slurm-{self.number}[._]*out")
        return "".join(log.read_text() for log in sorted(logs))

    def wait_for(self, condition):
        deadline, pause = time.monotonic() + PATIENCE_SECONDS, 0.1
        while True:
            states = self.field("JobState")
            if condition():
                return
            assert not ENDED.issuperset(states), f"Ended as {states}:\n{self.log()}"
            assert time.monotonic() < deadline, f"Still {states}:\n{self.log()}"
            time.sleep(pause := min(1.3 * pause, 1))

    def wait_for_ranks(self, count=1):
        self.wait_for(lambda: self.log().count("stand-in start") >= count)

    def ends(self, state, restarts=0):
        self.wait_for(lambda: ENDED.issuperset(self.field("JobState")))
        assert set(self.field("JobState")) == {state}, self.log()
        assert sum(map(int, self.field("Restarts"))) == restarts, self.log()
        return self

    def records(self, kind):
        """The stand-in's files of one kind, in order of array task, start and rank."""
        return sorted(self.folder.glob(f"{self.number}[._]*.{kind}"))

    def arguments(self):
        return [file.read_text().split("\0")[:-1] for file in self.records("arguments")]

    def variable(self, name):
        listings = (file.read_text().split("\0")[:-1] for file in self.records("environment"))
        return [dict(entry.split("=", 1) for entry in listing).get(name) for listing in listings]
