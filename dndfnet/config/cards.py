"""GPUs by their data sheets, so that a run can be planned without one."""

from dataclasses import dataclass

from dndfnet.errors import UserError

# The shares of the peak that a run is assumed to reach. Small convolutions idle tensor cores.
_SHARE_OF_PEAK = {"float32": (0.15, 0.5), "tf32": (0.05, 0.25), "bfloat16": (0.04, 0.2)}
_SHARE_OF_BANDWIDTH = (0.5, 1.0)


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    gib: float  # a little under the nominal size, as CUDA reports it
    bandwidth: float  # of its memory, in GB a second
    float32: float  # peak TFLOPS, without sparsity
    tf32: float | None = None
    bfloat16: float | None = None

    def seconds(self, flops: float, moved_bytes: float, precision: str) -> tuple[float, float]:
        """The least and the most for some work, which its arithmetic or its memory holds back."""
        if getattr(self, precision) is None:
            raise UserError(f"The {self.name} has no {precision}. Give precision=float32.")

        def at(end: int) -> float:
            kinds = precision, "float32"
            speed = max(getattr(self, kind) * _SHARE_OF_PEAK[kind][end] for kind in kinds)
            bandwidth = self.bandwidth * _SHARE_OF_BANDWIDTH[end]
            return max(flops / (1e12 * speed), moved_bytes / (1e9 * bandwidth))

        return at(1), at(0)


CARDS = {
    "k40": Card("Tesla K40", (3, 5), 11.17, 288, 4.29),
    "m40": Card("Tesla M40", (5, 2), 11.17, 288, 6.8),
    "p100-12gb": Card("Tesla P100 12 GB", (6, 0), 11.8, 549, 9.3),
    "p100": Card("Tesla P100", (6, 0), 15.8, 732, 9.3),
    "1080ti": Card("GeForce GTX 1080 Ti", (6, 1), 10.9, 484, 11.3),
    "v100": Card("Tesla V100", (7, 0), 15.7, 900, 14.0),
    "t4": Card("Tesla T4", (7, 5), 14.5, 320, 8.1),
    "rtx3090": Card("GeForce RTX 3090", (8, 6), 23.5, 936, 35.6, 35.6, 71.0),
    "rtx4090": Card("GeForce RTX 4090", (8, 9), 23.5, 1008, 82.6, 82.6, 165.2),
    "l40s": Card("L40S", (8, 9), 44.3, 864, 91.6, 183.0, 362.0),
    "a100": Card("A100 40 GB", (8, 0), 39.3, 1555, 19.5, 156.0, 312.0),
    "a100-80gb": Card("A100 80 GB", (8, 0), 79.1, 2039, 19.5, 156.0, 312.0),
    "h100": Card("H100 SXM", (9, 0), 79.1, 3350, 67.0, 494.0, 989.0),
    "h200": Card("H200 SXM", (9, 0), 139.0, 4800, 67.0, 494.0, 989.0),
    "b200": Card("B200", (10, 0), 178.0, 8000, 75.0, 1125.0, 2250.0),
    "b300": Card("B300", (10, 3), 267.0, 8000, 75.0, 1125.0, 2250.0),
    "rtx5090": Card("GeForce RTX 5090", (12, 0), 31.3, 1792, 104.8, 104.8, 209.5),
    "rtxpro6000": Card("RTX PRO 6000 Blackwell", (12, 0), 94.9, 1792, 126.0, 251.9, 503.8),
}


def known_card(name: str) -> str:
    if name.lower() not in CARDS:
        raise ValueError(f"should be one of {', '.join(CARDS)}")
    return name.lower()
