"""Speed beside its rivals. `python -m benchmarks.speed --help` says how to run it."""

from dndfnet.cli.command import tune_torch

tune_torch()  # as every command does, and for the rivals alike
