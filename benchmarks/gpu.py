"""Everything that needs a GPU: the tests, a paper-size step under a 12 GB cap, and the timings.

The outcome goes into one Markdown file, which is rewritten after each part.
"""

import argparse
import shlex
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks.runs import REPOSITORY
from dndfnet.errors import UserError
from dndfnet.files import write_text
from dndfnet.runtime.device import choose_device, describe

LINES_KEPT = 15
# The other races hold several whole networks at once, which a 12 GB card cannot.
ONE_TREE = ["tree", "tree-saturated", "walk", "leaves"]


def parts(page: Path) -> dict[str, list[str]]:
    """Titles, and the arguments of `python -m`."""
    cuda = ["--device", "cuda"]
    return {
        "Tests, with NCCL and DALI": ["pytest", "-q", "-m", "gpu"],
        "A rank's share of a published step, in 12 GB": ["benchmarks.memory", "share", *cuda],
        "Timings": ["benchmarks.speed", *cuda, "--page", str(page), "--only", *ONE_TREE],
    }


def check(page: Path, machine: str, commands: dict[str, list[str]]) -> bool:
    """Run every command, even after one fails. True if none did."""
    write_text(page, f"## On {machine}\n")
    statuses = []
    for title, arguments in commands.items():
        print(f"{title}...", flush=True)
        ended = subprocess.run(
            [sys.executable, "-m", *arguments],
            cwd=REPOSITORY,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        print(ended.stdout, flush=True)
        statuses.append(ended.returncode)
        heading = f"### {title}" + (": **failed**" if ended.returncode else "")
        console = [f"$ python -m {shlex.join(arguments)}", *ended.stdout.splitlines()[-LINES_KEPT:]]
        section = "\n".join([heading, "", "```console", *console, "```"])
        write_text(page, f"{page.read_text()}\n{section}\n")
    return not any(statuses)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--page", type=Path, default="runs/gpu.md", help="default: runs/gpu.md")
    page = parser.parse_args().page.absolute()
    if page.suffix != ".md":
        parser.error("give --page a .md file")
    if not torch.cuda.is_available():
        sys.exit(
            f"error: torch {torch.__version__} sees no GPU here. Run this on a node that has one. "
            "For this machine's CPU, see `python -m benchmarks.speed --help`."
        )
    try:
        machine = f"{describe(choose_device('cuda'))}, with torch {torch.__version__}"
        page.parent.mkdir(parents=True, exist_ok=True)
        passed = check(page, machine, parts(page))
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    print(f"Wrote {page}")
    sys.exit(0 if passed else "error: A part failed. The page says which.")


if __name__ == "__main__":
    main()
