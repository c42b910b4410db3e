"""How many of a folder's meshes are read, and how many of those have the triangles that Assimp or trimesh finds."""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import trimesh

from lightning_diffusion.errors import UserError
from lightning_diffusion.recipes.ultratex.meshes.conversion import run_assimp
from lightning_diffusion.recipes.ultratex.meshes.reading import MESH_SUFFIXES, read_scene


def measures(triangles: np.ndarray) -> np.ndarray:
    """Returns the sides of the bounding box, and the root of the area."""
    area = np.linalg.norm(np.cross(*np.diff(triangles, axis=1).swapaxes(0, 1)), axis=1).sum() / 2
    return np.array([*np.ptp(triangles.reshape(-1, 3), axis=0), area**0.5])


def second_opinion(path: Path) -> np.ndarray:
    """Returns the triangles by another route than ours: trimesh's for OBJ and STL, and Assimp's STL for the rest."""
    if path.suffix.lower() in (".obj", ".stl"):
        return trimesh.load_mesh(path, process=False, skip_materials=True).triangles
    with tempfile.TemporaryDirectory() as folder:
        run_assimp(path, "export", path, stl := Path(folder, "a.stl"), "-fstlb", "-tri")
        return trimesh.load_mesh(stl, process=False).triangles


def verdict(path: Path) -> tuple[str, str]:
    try:
        mesh = read_scene(path, colours=False).mesh
    except UserError as error:
        return "refused", str(error).replace(str(path), "it")
    try:
        ours, theirs = measures(mesh.vertices[mesh.faces]), measures(second_opinion(path))
    except Exception as error:
        return "read, without a second opinion", repr(error)[:80]
    return ("agrees", "") if np.allclose(ours, theirs, atol=0.01 * ours.max()) else ("differs", f"{ours} {theirs}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--without", nargs="*", default=[], help="parts of the paths to leave out")
    options, counts = parser.parse_args(), Counter[str]()
    np.set_printoptions(precision=3)
    for path in sorted(options.folder.rglob("*")):
        name = path.relative_to(options.folder).as_posix()
        if path.suffix.lower() in MESH_SUFFIXES and not any(part in name.lower() for part in options.without):
            kind, detail = verdict(path)
            counts[kind] += 1
            if detail:
                print(f"{name}: {kind}: {detail}")
    print(dict(counts))


if __name__ == "__main__":
    main()
