"""The callbacks that run between optimizer steps."""
