"""Reading, rendering and texturing meshes on the CPU. Coordinates are glTF's, with y up."""

from lightning_diffusion.errors import require_extra


def require_mesh_libraries() -> None:
    require_extra("Working with meshes", "ultratex", "trimesh", "embreex", "xatlas")
