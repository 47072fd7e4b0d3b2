"""The mathematics of a neural decision forest."""
