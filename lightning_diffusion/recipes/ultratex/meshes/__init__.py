"""Reading, rendering and texturing meshes on the CPU. Coordinates are glTF's, with y up."""

from importlib.util import find_spec

from lightning_diffusion.errors import missing_extra


def require_mesh_libraries() -> None:
    if not all(map(find_spec, ("trimesh", "embreex", "xatlas"))):
        raise missing_extra("Working with meshes", "ultratex")
