"""Processes, threads, devices and sharded tensors."""
