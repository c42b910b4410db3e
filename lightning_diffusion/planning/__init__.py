"""Estimating a run's memory, time and disk needs, by running its real code on tensors with shapes but no values."""
