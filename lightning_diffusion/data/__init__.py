"""Reading examples, and the order in which they are seen."""
