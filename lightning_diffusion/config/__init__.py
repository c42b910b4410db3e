"""From command-line words to checked, plain Python values."""
