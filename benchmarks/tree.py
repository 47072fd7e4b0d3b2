"""Time one depth-15 tree, forward and backward, against the linear layer that it contains."""

import statistics
import time
from collections.abc import Callable

import torch
from torch import nn

from dndfnet import Forest

BATCH, INPUTS, CLASSES, DEPTH, ROUNDS = 256, 500, 1000, 15, 21


def interleaved_medians(cases: dict[str, Callable[[], None]]) -> dict[str, float]:
    """Take turns, so that a change in the machine's speed falls on all cases alike."""
    seconds: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(ROUNDS + 1):
        for name, case in cases.items():
            start = time.perf_counter()
            case()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def main() -> None:
    torch.manual_seed(0)
    features = torch.randn(BATCH, INPUTS, requires_grad=True)
    labels = torch.randint(CLASSES, (BATCH,))
    linear = nn.Linear(INPUTS, 2**DEPTH)
    # Handed over ready-made, so that the floor pays for its matrix products and nothing else.
    upstream = torch.randn(BATCH, 2**DEPTH)

    def linear_step() -> None:
        linear.zero_grad()
        linear(features).backward(upstream)

    def tree_step(**options: object) -> Callable[[], None]:
        forest = Forest(INPUTS, CLASSES, 1, DEPTH, INPUTS, **options)  # type: ignore[arg-type]

        def step() -> None:
            forest.zero_grad()
            forest(features, labels).backward()

        return step

    floor = f"nn.Linear({INPUTS}, {2**DEPTH})"
    medians = interleaved_medians(
        {
            floor: linear_step,
            "Forest": tree_step(),
            "Forest, saturated splits": tree_step(init_scale=30.0),
            'Forest, kernel="torch"': tree_step(kernel="torch"),
        }
    )
    print(f"batch {BATCH}, float32, {torch.get_num_threads()} threads, median of {ROUNDS}")
    for name, seconds in medians.items():
        print(f"{name:<28}{1000 * seconds:7.0f} ms {seconds / medians[floor]:6.2f}×")


if __name__ == "__main__":
    main()
