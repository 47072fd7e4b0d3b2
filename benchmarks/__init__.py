"""Measurements that the docs quote. Run each from the repository's root with `python -m`."""
