"""Limits on size that the settings and the `Forest` module both enforce."""

MAX_DEPTH = 20  # one tree's leaves are then 4 GB at 1000 classes
MAX_TREES = 1000
FEWEST_TO_STANDARDIZE = 3  # with fewer, a step could have one sample, whose features would be zero
