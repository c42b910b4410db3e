"""Texture coordinates that give each point of the surface a texel of its own."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from lightning_diffusion.recipes.ultratex.meshes.mesh import Mesh, Points, face_normals
from lightning_diffusion.recipes.ultratex.meshes.rendering import cast, ray_caster

_PROBES = 512  # rays along each side of the UV square, in the overlap test


def uv_problem(mesh: Mesh) -> str | None:
    """Returns why the mesh's UVs cannot hold a baked texture, or None if they can."""
    if not mesh.uv.any():
        return "are missing"
    if mesh.uv.min() < -1e-3 or mesh.uv.max() > 1 + 1e-3:
        return "tile"
    area = np.linalg.norm(face_normals(mesh.points, mesh.faces), axis=1)
    texels = np.abs(face_normals(np.pad(mesh.uv, ((0, 0), (0, 1))), mesh.faces)[:, 2]) / 2
    if texels.sum() < 0.05 or area[texels / texels.sum() < 0.01 * area / area.sum()].sum() > 0.01 * area.sum():
        return "give part of the surface almost no texels"

    # With each triangle at a height of its own, rays from above and below meet different ones where two overlap.
    heights = np.repeat(np.linspace(0, 1, len(mesh.faces)), 3)
    corners = np.column_stack([mesh.uv[mesh.faces].reshape(-1, 2), heights])
    scene = ray_caster(corners, np.arange(len(corners)).reshape(-1, 3))
    grid = (np.indices((_PROBES, _PROBES)).reshape(2, -1).T + np.array([0.37, 0.71])) / _PROBES  # off any diagonal
    above, below = (
        scene.run(
            np.column_stack([grid, np.full(len(grid), 0.5 - way)]).astype(np.float32),
            np.tile(np.array([0, 0, way], np.float32), (len(grid), 1)),
        )
        for way in (-1, 1)
    )
    return "overlap" if (above != below).sum() > 0.001 * (above >= 0).sum() else None


def unwrapped(mesh: Mesh, size: int) -> Mesh:
    """Returns the mesh with the same faces and new UVs from xatlas, for a texture of `size` pixels a side."""
    import xatlas

    atlas, packing = xatlas.Atlas(), xatlas.PackOptions()
    packing.resolution, packing.padding = min(size, 1024), 2
    atlas.add_mesh(mesh.points * 100, mesh.faces.astype(np.uint32))  # Scaled up, as xatlas skips tiny faces.
    atlas.generate(pack_options=packing)
    origins, faces, uv = atlas[0]
    kept = {name: getattr(mesh, name)[origins] for name in ("vertices", "normals", "colours")}
    return replace(mesh, faces=faces.astype(np.int64), uv=uv, uv_sets=tuple(s[origins] for s in mesh.uv_sets), **kept)


def texel_rows(mesh: Mesh, size: int) -> Iterator[tuple[np.ndarray, Points]]:
    """Yields, for a few texture rows at a time, the mask of texels that lie on the mesh, and their surface points."""
    scene, centres = ray_caster(np.pad(mesh.uv, ((0, 0), (0, 1))), mesh.faces), (np.arange(size) + 0.5) / size
    for rows in np.array_split(centres, -(-(size**2) // 2**20)):
        origins = np.stack(np.broadcast_arrays(centres, 1 - rows[:, None], 1), -1).reshape(-1, 3)
        hit, faces, weights = cast(scene, origins, np.tile([0, 0, -1], (len(origins), 1)))
        yield hit, Points(mesh, faces, weights)
