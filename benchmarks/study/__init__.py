"""The training runs behind docs/results.md."""
