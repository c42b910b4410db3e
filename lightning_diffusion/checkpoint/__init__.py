"""The checkpoint formats, their migration, and the folders that hold them."""
