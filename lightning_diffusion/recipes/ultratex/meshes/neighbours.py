"""Finding the files that a mesh file refers to, such as textures and material libraries."""

import re
from pathlib import Path

from lightning_diffusion.files.folders import find_ignoring_case


def find_neighbour(name: str, *folders: Path) -> Path | None:
    """Returns the file `name` within `folders`, in any letter case, or None.

    Leading folders of `name` are dropped until it matches, as exporters often write paths of the author's machine.
    """
    parts = [part for part in re.split(r"[\\/]", name.strip().strip('"')) if part not in ("", ".")]
    found = (find_ignoring_case(folder, parts[start:]) for start in range(len(parts)) for folder in folders)
    return next(filter(None, found), None)
