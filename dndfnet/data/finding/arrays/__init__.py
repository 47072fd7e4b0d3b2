"""Data sets that come as arrays, and not as image files."""
