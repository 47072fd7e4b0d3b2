"""The ways a data set lies on disk."""
