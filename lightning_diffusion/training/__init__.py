"""The base classes of a recipe, and how Lightning trains them."""
