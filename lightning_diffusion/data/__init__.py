"""Datasets, and the stream of examples that a run draws from them."""
