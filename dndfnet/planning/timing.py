"""How long a step takes on a GPU that is not here: arithmetic, memory, launches and sending.

Only the rates of loading were measured; docs/performance.md has them. The rest are allowances.
"""

import math

from dndfnet.config.cards import Card
from dndfnet.config.data import DataConfig
from dndfnet.planning.shapes import Shapes

IMAGENET_FILE_BYTES = 110_000  # on average

_SECONDS_A_LAUNCH = (8e-6, 20e-6)  # from Python
_SECONDS_A_STEP = (1e-3, 3e-3)  # the update, the host's wait and the log
_LAUNCHES_A_HEAD = 80  # for a micro-batch, with its dropout and its loss
# What a rank sends in a second: over NVLink or PCIe, and over a network of 200 or 25 gigabits.
_SENT_WITHIN_A_NODE, _SENT_BETWEEN_NODES = (200e9, 10e9), (25e9, 3e9)
_DECODED_A_SECOND, _PACKED_A_SECOND = 390, 47_000  # by one worker
_MOST_GAIN_FROM_SMALL_FILES = 10


def step_seconds(shapes: Shapes, card: Card, gpus_a_node: int = 1) -> tuple[float, float]:
    """The least, if launches hide behind the card's work or the reverse, and the most, if not."""
    # A forward pass alone moves about a third as much as one forward and back.
    moved = shapes.share * shapes.moved_by_an_image * (1 + shapes.second_passes / 3)
    work = card.seconds(shapes.flops() / shapes.ranks, moved, shapes.config.precision)
    launches = fixed_seconds(shapes)
    rates = _SENT_WITHIN_A_NODE if shapes.ranks <= gpus_a_node else _SENT_BETWEEN_NODES
    sending = [shapes.traffic() / rate for rate in rates]
    return max(work[0], launches[0]) + sending[0], work[1] + launches[1] + sending[1]


def scoring_seconds(shapes: Shapes, card: Card, samples: int) -> tuple[float, float]:
    """The least and the most for all ranks to score so many samples together."""
    share = math.ceil(samples / shapes.ranks)
    moved = share * shapes.moved_by_an_image / 3
    return card.seconds(share * shapes.flops_to_score(), moved, shapes.config.precision)


def fixed_seconds(shapes: Shapes) -> tuple[float, float]:
    """What the host needs for a step, however fast the card is."""
    network = shapes.network
    forward = shapes.launches_of_a_forward_pass
    passes = 1 + 2 * bool(network.shared_parameters()) + shapes.second_passes
    heads = _LAUNCHES_A_HEAD * len(network.heads) * shapes.active_in_a_forest
    launches = -(-shapes.share // shapes.micro_batch) * (passes * forward + heads)
    least, most = (launches * _SECONDS_A_LAUNCH[n] + _SECONDS_A_STEP[n] for n in (0, 1))
    return least, most


def loading_rate(data: DataConfig, file_bytes: float | None) -> float:
    """Images a second on one rank, from files of this mean size, or with None from a pack."""
    if file_bytes is None:
        return max(1, data.workers) * _PACKED_A_SECOND
    gain = min(IMAGENET_FILE_BYTES / max(file_bytes, 1), _MOST_GAIN_FROM_SMALL_FILES)
    return max(1, data.workers) * _DECODED_A_SECOND * gain
