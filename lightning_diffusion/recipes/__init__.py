"""One folder per recipe. Recipes never import each other."""
