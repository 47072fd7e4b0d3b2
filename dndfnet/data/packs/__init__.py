"""Storing images that are decoded once."""
