"""Predictions, errors and reports."""
