"""Reading and writing files of each kind, safely."""
