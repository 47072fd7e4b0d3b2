"""Everything that needs a GPU: its tests, and the published step at full size in each precision.

It needs only what training needs, and pytest. It prints as it goes, and rewrites one Markdown file
after each part. A part that fails or runs out of time costs only itself.
"""

import argparse
import shlex
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE, STDOUT
from typing import NamedTuple

import torch

from benchmarks.runs import REPOSITORY
from dndfnet.errors import UserError
from dndfnet.files import write_text
from dndfnet.runtime.device import choose_device, describe, has_tf32

LINES_KEPT = 40
SMALL_CARD = "cluster.memory_gib=11.17"  # what a 12 GB card has


class Part(NamedTuple):
    arguments: list[str]  # of `python -m`
    seconds: int = 60  # after which it is stopped. Together they have eight minutes


def parts(precisions: list[str]) -> dict[str, Part]:
    """By title, the most telling first. `precisions` are the card's, and a study's comes first."""

    def step(precision: str, *rest: str) -> list[str]:
        return ["benchmarks.published_step", "device=cuda", f"precision={precision}", *rest]

    usual, *others = precisions
    eager = "--only", "late", "early", "textbook"
    found = {
        "The GPU's tests": Part(["pytest", "-q", "--tb=short", "-m", "gpu"], 130),
        f"The step in {usual}, with all the memory": Part(step(usual), 170),
        f"The step in {usual}, within 12 GB": Part(step(usual, SMALL_CARD, *eager), 80),
    }
    for other in others:
        found[f"The step in {other}"] = Part(step(other, "--only", "late", "textbook"), 50)
    return found


def run(part: Part, patience: float) -> tuple[str | None, list[str]]:
    """Returns what went wrong, if anything, and the part's output."""
    seconds = round(patience * part.seconds)
    # After SIGINT, pytest still explains the failures that it has met.
    limited = ["timeout", "--signal=INT", "--kill-after=5", str(seconds)]
    command = [*limited, sys.executable, "-um", *part.arguments]
    output = ""
    with subprocess.Popen(command, cwd=REPOSITORY, stdout=PIPE, stderr=STDOUT, text=True) as child:
        assert child.stdout
        while character := child.stdout.read(1):  # pytest's dots come without a line's end
            print(character, end="", flush=True)
            output += character
    faults = {0: None, 124: f"stopped after {seconds} s"}
    return faults.get(child.returncode, "failed"), output.splitlines()


def check(page: Path, machine: str, wanted: dict[str, Part], patience: float = 1) -> bool:
    """Runs every part, even after one fails. True if none did."""
    write_text(page, f"## On {machine}\n")
    faults = []
    for title, part in wanted.items():
        print(f"\n{title}", flush=True)
        fault, lines = run(part, patience)
        faults.append(fault)
        heading = f"### {title}: **{fault}**" if fault else f"### {title}"
        console = [f"$ python -m {shlex.join(part.arguments)}", *lines[-LINES_KEPT:]]
        section = "\n".join([heading, "", "```console", *console, "```"])
        write_text(page, f"{page.read_text()}\n{section}\n")
    return not any(faults)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--page", type=Path, default="runs/gpu.md", help="default: runs/gpu.md")
    parser.add_argument("--patience", type=float, default=1, help="a factor on each part's time")
    arguments = parser.parse_args()
    page = arguments.page.absolute()
    if arguments.patience < 1:
        parser.error("give --patience at least 1")
    if page.suffix != ".md":
        parser.error("give --page a .md file")
    if not torch.cuda.is_available():
        sys.exit(
            f"error: torch {torch.__version__} sees no GPU here. Run this on a node that has one. "
            "For this machine's CPU, see `python -m benchmarks.speed --help`."
        )
    try:
        device = choose_device("cuda")
        machine = f"{describe(device)}, with torch {torch.__version__}"
        precisions = ["tf32", "bfloat16", "float32"]
        if not has_tf32(device):
            precisions = ["float32"]
            machine += ", without TF32 and bfloat16, which it lacks"
        page.parent.mkdir(parents=True, exist_ok=True)
        passed = check(page, machine, parts(precisions), arguments.patience)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    print(f"Wrote {page}")
    if not passed:
        sys.exit(
            "error: A part failed or was stopped, and the page says which. For a slow card, run "
            "`python -m benchmarks.gpu --patience 5`."
        )


if __name__ == "__main__":
    main()
