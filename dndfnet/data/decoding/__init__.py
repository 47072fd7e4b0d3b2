"""Turning stored images into batches of pixels."""
