"""Songs on disk, and the examples made from them."""
