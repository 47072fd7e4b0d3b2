"""Time dndfnet against its rivals, and write the tables and the plot into a Markdown page.

On two CPU cores it takes 20 GB, and each race up to five minutes. Keep the machine otherwise idle.
The timings and the plot go beside the page, as PAGE.json and PAGE.png. A whole run replaces them;
--only updates some, on the machine that measured the rest.
"""

import argparse
import gc
import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from benchmarks.runs import REPOSITORY
from benchmarks.speed.page import missed_targets, write_page
from benchmarks.speed.suite import RACES
from benchmarks.speed.timing import Bench, Measured
from dndfnet.errors import UserError
from dndfnet.files import write_text
from dndfnet.runtime.device import choose_device, describe, prepare

MANUAL = REPOSITORY / "docs/performance.md"


def measure(bench: Bench, names: list[str], page: Path) -> None:
    """Timings are kept beside the page, so that some races can be run again on the same machine."""
    prepare(bench.device, "float32")
    machine = f"{describe(bench.device)}, with torch {torch.__version__}"
    if bench != Bench(bench.device):
        machine += ", at toy sizes and not those named below"
    kept = page.with_suffix(".json")
    timings = _earlier_timings(kept, machine, replace=set(names) == set(RACES))
    for name in names:
        print(name, end=": ", flush=True)
        race = RACES[name](bench)
        times = (f"{way} {1000 * each.median:,.1f} ms" for way, each in race.items())
        print(", ".join(times) or "not on this device")
        timings[name] = {way: asdict(each) for way, each in race.items()}
        write_text(kept, json.dumps({"machine": machine, "races": timings}) + "\n")
        gc.collect()
    races = {
        n: {way: Measured(**each) for way, each in race.items()} for n, race in timings.items()
    }
    on_gpu = bench.device.type == "cuda"
    write_page(page, machine, on_gpu, races)
    print(*missed_targets(races, on_gpu), f"Wrote {page}", sep="\n")


def _earlier_timings(kept: Path, machine: str, replace: bool) -> dict[str, Any]:
    if not kept.exists():
        return {}
    try:
        stored = json.loads(kept.read_text())
        measured_on, timings = stored["machine"], dict(stored["races"])
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{kept} does not hold timings. Give another --page.") from error
    if measured_on != machine and not replace:
        raise UserError(
            f"{kept} was measured on {measured_on}; this is {machine}. "
            "Give a --page of your own, or leave out --only to replace it all."
        )
    return timings if measured_on == machine else {}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", nargs="+", choices=RACES, metavar="RACE", help=", ".join(RACES))
    parser.add_argument("--page", type=Path, default=MANUAL, help="default: docs/performance.md")
    parser.add_argument(
        "--toy", action="store_true", help="tiny sizes, to try the benchmark itself"
    )
    arguments = parser.parse_args()
    if arguments.page.suffix != ".md" or (arguments.toy and arguments.page.resolve() == MANUAL):
        parser.error("give --page a .md file, and with --toy one of your own")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU here; give --device cpu")
    try:
        device = choose_device(arguments.device)
        bench = Bench.toy(device) if arguments.toy else Bench(device)
        measure(bench, arguments.only or list(RACES), arguments.page)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
