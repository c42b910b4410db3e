"""Converting other trainers' configurations to job files."""
