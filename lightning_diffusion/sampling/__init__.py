"""The files that `sample` writes."""
