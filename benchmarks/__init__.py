"""Timings of our training path beside plain PyTorch. `make bench` runs them."""
