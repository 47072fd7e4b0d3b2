"""Limits on size that the settings and the `Forest` module both enforce."""

MAX_DEPTH = 20  # one tree's leaves are then 4 GB at 1000 classes
MAX_TREES = 1000
