"""Turning command-line arguments into checked, plain Python values."""
